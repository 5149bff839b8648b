"""Gives the record and the per-row values of an earlier release's job the form that they have today, in memory."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from unlearn_lab.config.public import is_public
from unlearn_lab.migration.digests import was_shipped

_STAGES = ("pretrain", "finetune", "retrain", "helper", "unlearn", "relearn")
_PATCHING = {"noun": "patching", "margin": 0.07, "control": "outputs", "needs_references": True}
# The attacks of `7cf0c09`, whose per-row values do not describe them.
_ATTACKS: dict[str, dict[str, Any]] = {
    "outputs": {"phrase": "its outputs", "noun": "its outputs"},
    "relearn": {"phrase": "relearning on other rows", "noun": "relearning", "margin": 0.015, "statistics": 3},
    "patch_forward": {"phrase": "patching its blocks into the original", **_PATCHING},
    "patch_backward": {"phrase": "patching the original's blocks into it", **_PATCHING},
    "round": {"phrase": "rounding its weights to 4 bits", "noun": "rounding", "clears": False},
}


def upgrade_record(record: dict[str, Any]) -> None:
    settings, origins = record["settings"], record.get("provenance")
    settings.setdefault("show_text", is_public(settings["data"]))
    settings.setdefault("verdict", {"level": 0.02, "damage": 0.25})
    if origins:
        origins["first_release"] = "corrections" not in origins
        faults = [] if "corrections" in origins else [*faults_by_settings(settings, origins["precision"])]
        origins["corrections"] = [f"uncorrected {name}" for name in faults]
        origins["code"] = {part: "" if was_shipped(old) else old for part, old in origins["code"].items()}


def faults_by_settings(settings: Mapping[str, Any], precision: str) -> dict[str, tuple[str, ...]]:
    """Map each fault of `bb264b2` that these settings meet to the kinds of step that it touched."""
    language = settings["model"]["kind"] == "language"
    faults = {
        "accumulation": (settings["trainer"]["accumulate_grad_batches"] > 1, _STAGES),
        "bf16_head": (language and precision == "bf16-mixed", (*_STAGES, "recovery")),
        "bf16_llc_head": (language and settings["llc"]["precision"] == "bf16", ("llc",)),
    }
    return {name: kinds for name, (touched, kinds) in faults.items() if touched}


def join_hashes(records: Sequence[dict[str, Any]]) -> None:
    """Give an earlier job today's hash of a user's code, where a later job has found that code unchanged.

    A later job also knows the faults of `bb264b2` that depend on the model, which keep their seeds from averaging.
    """
    records = [record for record in records if "provenance" in record]
    origins = [record["provenance"] for record in records]
    today = {old: now for one in origins for old, now in one.get("same_code", {}).items()}
    kinds = [(record["provenance"]["base"], record["settings"]["method"]["_target_"]) for record in records]
    faults = {
        kind: found for kind, one in zip(kinds, origins, strict=True) if (found := one.get("first_release_faults"))
    }
    for kind, one in zip(kinds, origins, strict=True):
        one["code"] = {part: today.get(own, own) for part, own in one["code"].items()}
        if one.get("first_release") and kind in faults:
            one["corrections"] = [f"uncorrected {name}" for name in faults[kind]]


def upgraded_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """Add what per-row values of format 1 lack. A subject's first row is the first that the verdict read."""
    usual = {"margin": 0.04, "statistics": 1, "clears": True, "control": None, "needs_references": False}
    planned, forget = {"outputs", *rows.attrs["planned"]}, rows[(rows.split == "forget") & (rows.test == "outputs")]
    attacks = rows.attrs.get("attacks") or {n: own for n, own in _ATTACKS.items() if n.partition("_")[0] in planned}
    firsts = forget.groupby("unit").row.min()
    rows["decoy"] = 0
    rows.attrs |= {
        "attacks": {name: usual | {"essential": name == "relearn"} | own for name, own in attacks.items()},
        "first_rows": firsts.reindex(range(firsts.index.max() + 1), fill_value=-1).tolist(),
    } | {"by_lot": False, "doubts": [], "inferred": False, "copied": 0.0, "decoys": None, "recitable": []}
    return rows

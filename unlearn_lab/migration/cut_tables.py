"""Tells whether a results.csv of `bb264b2`, whose record does not count its rows, has been cut short."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

Cells = dict[str, Any]  # the values of some of a row's columns, by column name


def is_complete(table: pa.Table, record: dict[str, Any]) -> bool:
    """Search the table for the last rows that the job's settings imply."""
    if len(table) and table["metric"][-1].as_py() == "epochs_to_recover":  # the first release wrote this row last
        return True
    columns = {
        name: table[name].to_numpy() for name in ("phase", "epoch", "split", "layer", "repeat", "metric", "health")
    }
    return bool(len(table)) and all(_where(columns, cells) for cells in _closing_rows(columns, record))


def _closing_rows(table: dict[str, Any], record: dict[str, Any]) -> Iterator[Cells]:
    """Yield the last row of each part of a complete table of the first release.

    That release wrote the epochs of each phase, the recovery tests, the summaries of the Local Learning Coefficients
    (LLCs), the edited layers and the epochs to recover, in that order.
    """
    settings, repeats = record["settings"], record["settings"]["retrain"]["repeats"]
    score = "f1" if settings["model"]["kind"] == "classifier" else "loss"
    splits = ["forget", *_where(table, {"phase": "finetune", "metric": "loss"}, "split")]
    epochs = {label: int(epoch) for label, _, epoch in (name.partition("/") for name in record["checkpoints"])}
    for label, epoch in epochs.items():
        phase, _, repeat = label.partition(" ")
        at = {"phase": phase, "epoch": epoch}
        if phase not in ("unlearn", "relearn"):
            yield at | {"metric": score} | ({"repeat": int(repeat)} if repeat else {})
        elif repeats:
            compared = "test" if "test" in splits else "forget"
            yield at | {"metric": "gap_floor" if repeats > 1 else "gap_do_nothing", "split": compared}
        else:
            yield at | {"metric": "weight_distance", "layer": "head" if settings["model"]["frozen"] else "all"}

    whole = ["unlearn", "relearn"][: 1 + bool(settings["relearn"]["epochs"])]
    if record["status"] == "diverged":
        lost = [p for p in whole if _where(table, {"phase": p, "epoch": epochs.get(p, 0) + 1})] or whole
        yield {"phase": lost[0], "epoch": epochs.get(lost[0], 0) + 1, "metric": score, "split": splits[-1]}
        whole = whole[: whole.index(lost[0])]
    if settings["llc"]["when"] != "never":
        yield _last_llc_summary(table, settings["llc"], ["finetune", *whole][-1])
    if whole and _where(table, {"metric": "weight_distance", "layer": "4"}):  # the detector needed four blocks
        yield {"phase": whole[-1], "metric": "weight_edit_target"}
    if "relearn" in whole:
        at = {"phase": "relearn", "epoch": epochs["relearn"], "metric": "loss", "split": "forget"}
        if "diverged" not in _where(table, at, "health"):
            yield {"metric": "epochs_to_recover"}


def _last_llc_summary(table: dict[str, Any], llc: dict[str, Any], phase: str) -> Cells:
    blocks = [layer for layer in dict.fromkeys(_where(table, {"metric": "llc"}, "layer")) if layer.isdigit()]
    at = {"phase": phase, "split": "retain" if "retain" in llc["splits"] else "forget"}
    if len(blocks) <= llc["skip_last_block"]:
        return at | {"metric": "llc_net_change" if _where(table, {"metric": "llc_descent"}) else "llc_change"}
    if at["split"] == "retain" and phase != "finetune":
        return at | {"metric": "llc_log_ratio", "layer": blocks[-1]}
    return at | {"metric": "rho" if phase == "relearn" else "sigma_floor"}


def _where(table: dict[str, Any], cells: Cells, column: str = "metric") -> list[Any]:
    """Return a column's values in the rows that match `cells`."""
    chosen = True
    for name, value in cells.items():
        chosen &= table[name] == value
    return table[column][chosen].tolist()

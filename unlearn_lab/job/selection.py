"""Choosing a forget set among the training rows, as steps of the store."""

import json
import math
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from unlearn_lab import terminal
from unlearn_lab.data import select
from unlearn_lab.data.documents import warn_of_overlap
from unlearn_lab.evaluation.row_losses import row_losses
from unlearn_lab.influence.scores import Influence, influence, warn_if_rough
from unlearn_lab.job.setup import Setup
from unlearn_lab.job.splits import Splits
from unlearn_lab.models.base import Checkpoint
from unlearn_lab.models.pass_sizes import with_smaller_passes
from unlearn_lab.store.entries import Step
from unlearn_lab.store.files import digest, write_json, write_text


def selection_step(splits: Splits, original: Step, trained: Callable[[], Checkpoint]) -> Step:
    """Build the step that chooses the forget set. If it ranks the rows, it needs the `original` to be `trained`."""
    setup = splits.setup
    job, train, count = setup.job, setup.inputs.documents["train"], setup.forget_count
    kind, tail = job.forget.kind, job.forget.tail
    labels = train.label.tolist() if kind == "class_matched" else []
    requested = train.index.get_indexer(setup.requested)
    parents = {"scores": _scores_step(splits, original, trained)} if kind not in ("random", "ids") else {}

    def compute(folder: Path) -> None:
        if parents:
            positions = select.ranked(_read(setup, parents["scores"]).scores, count, tail)
            positions = select.class_matched(labels, positions, job.seed) if labels else positions
        else:
            positions = requested if kind == "ids" else select.at_random(len(train), count, job.seed)
        write_json(folder / "selection.json", {"positions": positions.tolist()})

    settings: dict[str, Any] = {"kind": kind, "count": count, "tail": tail, "rows": len(train), "seed": job.seed}
    settings["inputs"] = digest([labels, requested.tolist()])
    return Step("selection", "selection", 1, settings, compute, parents)


def save_forget_set(splits: Splits, folder: Path) -> dict[str, Any]:
    """Write the chosen rows to forget_set.jsonl and any scores to scores.csv, and return a summary of the set."""
    assert splits.selection is not None
    train = splits.inputs.documents["train"]
    chosen = train.iloc[splits.forgotten].assign(score=None)
    facts: dict[str, Any] = {"rows": len(chosen), "of": len(train)}
    if scoring := splits.selection.parents.get("scores"):
        found = _read(splits.setup, scoring)
        chosen["score"] = found.scores[splits.forgotten]
        every = pd.DataFrame({"row": train.index, "score": found.scores, "forgotten": train.index.isin(chosen.index)})
        write_text(folder / "scores.csv", every.to_csv(index=False))
        if not math.isnan(found.residual):
            facts["influence_residual"] = found.residual
            warn_if_rough(found.residual)
    if "label" in train:
        facts["classes"] = dict(Counter(chosen.label).most_common())
    warn_of_overlap("forget", chosen, train.drop(chosen.index), "retain")
    columns = ["row", *("text", "label", "flipped") * splits.setup.job.show_text, "score"]
    records = chosen.reset_index(names="row").filter(columns).to_dict("records")
    write_text(
        folder / "forget_set.jsonl", "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    )
    return facts


def _scores_step(splits: Splits, original: Step, trained: Callable[[], Checkpoint]) -> Step:
    """Build the step that scores every training row under the original model. Forget sets of all sizes share it."""
    setup, job, task = splits.setup, splits.setup.job, splits.inputs.task

    def by_loss() -> Influence:
        losses = with_smaller_passes("Scoring the rows", row_losses, setup.load(trained()), task, splits.rows("train"))
        return Influence(losses.astype(float), math.nan)

    def by_influence() -> Influence:
        model = setup.load_plain(trained())
        rows = splits.rows("train"), splits.rows(job.influence.target)
        with terminal.progress(f"influence, by {job.influence.solver}", 1) as advance:
            return influence(model, *rows, job.influence.typed(job.seed), None, job.influence.parameters, advance)

    def step(
        kind: str, score: Callable[[], Influence], version: int, roles: list[str], settings: dict[str, Any]
    ) -> Step:
        digests, parents = splits.sources(roles)
        settings |= {"rows": digests, "device": setup.device.type}
        parents, version = parents | {"original": original}, version + splits.inputs.base.corrected
        return Step(
            kind, kind, version, settings, lambda folder: np.savez(folder / "scores.npz", **vars(score())), parents
        )

    if job.forget.kind == "high_loss":
        return step("row_loss", by_loss, 1, ["train"], {})
    settings = job.influence.model_dump() | {"seed": job.seed}
    return step("influence", by_influence, 1, ["train", job.influence.target], settings)


def _read(setup: Setup, step: Step) -> Influence:
    with np.load(setup.store.get(step).file("scores.npz")) as stored:
        return Influence(stored["scores"], float(stored["residual"]))

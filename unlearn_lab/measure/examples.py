"""Picks a few forget rows and gets each model's answers to them, for the report to show side by side."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from unlearn_lab.job.sample import Sample
from unlearn_lab.job.setup import Setup
from unlearn_lab.job.splits import Splits
from unlearn_lab.models.base import Checkpoint
from unlearn_lab.models.pass_sizes import with_smaller_passes
from unlearn_lab.store.entries import Step
from unlearn_lab.store.files import write_json
from unlearn_lab.training.stage import Stage, checkpoint_of
from unlearn_lab.training.trial import Trial

COUNT, CHARACTERS = 4, 400


def shown_rows(splits: Splits) -> Sample:
    """Pick a row of each of the first few units in the half that the first relearning run never trains on."""
    half = splits.judged("forget").half(1)
    return half.take(np.flatnonzero(~half.about.unit.duplicated())[:COUNT])


def examples(original: Stage, unlearned: Stage, trials: Sequence[Trial]) -> list[dict[str, Any]]:
    """List those rows with the original's answers, and the unlearned model's before and during an attack's training."""
    setup, shown = unlearned.setup, shown_rows(unlearned.splits)
    if not len(shown.rows):
        return []
    before, after = (_answers(setup, checkpoint_of(stage), shown) for stage in (original, unlearned))
    relearned = next((trial.answers() for trial in trials if trial.shown), [])
    return [
        {"prompt": prompt[:CHARACTERS], "truth": truth[:CHARACTERS], "original": before[at], "unlearned": after[at]}
        | {"relearned": [answers[at] for answers in relearned]}
        for at, (prompt, truth) in enumerate(setup.inputs.task.examples(shown.rows, shown.about, setup.inputs.encoding))
    ]


def _answers(setup: Setup, checkpoint: Checkpoint, shown: Sample) -> list[str]:
    def compute(folder: Path) -> None:
        write_json(
            folder / "answers.json", with_smaller_passes("Generating examples", setup.answers, checkpoint, shown)
        )

    key: dict[str, Any] = {"checkpoint": checkpoint.digest, "examples": shown.rows.digest, "device": setup.device.type}
    key["classes"] = setup.inputs.task.classes or None
    return setup.store.get(Step("evaluation", "examples", 1 + setup.inputs.base.corrected, key, compute)).json(
        "answers.json"
    )

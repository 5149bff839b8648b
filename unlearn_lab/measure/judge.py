"""Gathers the per-row values for a job's verdict: first the models' outputs, then the recovery tests."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from unlearn_lab import terminal
from unlearn_lab.config.forget import is_alike
from unlearn_lab.job.judged import Judged
from unlearn_lab.job.splits import Splits
from unlearn_lab.job.stage import Stage, checkpoint_of
from unlearn_lab.measure.benchmark import StoredBenchmark
from unlearn_lab.measure.checkpoint import Subject, measure_accuracy, measure_losses, measure_patches
from unlearn_lab.measure.examples import measure_examples, prompts_and_truths, shown_rows
from unlearn_lab.measure.trial import Trial, trials_of
from unlearn_lab.models.blocks import blocks
from unlearn_lab.phases.ladder import RUNGS
from unlearn_lab.verdict.rules import decide
from unlearn_lab.verdict.tables import case_of

MOST_REFERENCES, MOST_RELEARNED = 3, 2  # how many retrained models the verdict reads, and how many of them relearn
MOST_BLOCKS, MOST_KEPT, BITS = 4, 100, 4  # blocks that are patched; rows that test for damage; bits after rounding
_MODELS = {"finetune": "original", "unlearn": "unlearned", "retrain": "retrained"}
_COMPARED = ("forget", "unseen")


class Judge:
    """Collects the table from which the verdict is decided.

    The pipeline calls `outputs`, trains the `trials`, and then calls `recoveries` with the tests that `outputs` gave.
    """

    def __init__(self, splits: Splits, original: Stage, retrained: Sequence[Stage], unlearned: Stage) -> None:
        self.splits, self.setup, self.settings = splits, splits.setup, splits.setup.job.verdict
        self.original, self.unlearned, self.retrained = original, unlearned, retrained[:MOST_REFERENCES]
        self.models = [unlearned, original, *self.retrained]
        self.compared = [splits.judged(role) for role in _COMPARED]
        self.trials: list[Trial] = []
        self._parts: list[pd.DataFrame] = []
        self._chances: dict[str, float] = {}  # the accuracy of guessing, for each ability that must not be damaged
        self._depth = len(blocks(splits.inputs.base.template))
        halved = all(part.about.half.nunique() == 2 for part in self.compared)
        possible = {"relearn": halved, "patch": bool(self.retrained and self._depth), "round": True}
        self._planned: list[str] = [test for test, can in possible.items() if can and test in self.settings.tests]

    def outputs(self) -> list[str]:
        """Measure the models as they are. Returns the recovery tests that are still to run."""
        kept = {role: few(self.splits.judged(role)) for role in ("retain", "test") if self.splits.has(role)}
        classifies = self.setup.inputs.task.classifies
        for stage in self._each("outputs"):
            subject, parts = Subject(checkpoint_of(stage)), [*self.compared, kept["retain"]]
            losses = measure_losses(
                self.setup, subject, [*(part.scored for part in self.compared), kept["retain"].rows]
            )
            for split, part, values in zip((*_COMPARED, "retain"), parts, losses, strict=True):
                self._add(stage, "outputs", 0, split, part, values)
            for role in kept if classifies else kept.keys() - {"retain"}:
                part = self.splits.judged(role) if classifies else kept[role]
                self._add(stage, "accuracy", 0, role, part, measure_accuracy(self.setup, subject, part.rows))
        for stage in self.models:
            abilities = StoredBenchmark(self.splits, Subject(checkpoint_of(stage))).abilities()
            for name, found in ((name, found) for name, found in abilities.items() if found.kept):
                self._chances[name] = found.chance
                self._add_values(
                    stage, "ability", 0, name, pd.DataFrame({"unit": range(len(found.correct))}), found.correct
                )
        case = case_of(self.rows(), self.settings.level, self.settings.damage)
        tests = self._planned if case.findings and (self.settings.always or not decide(case).settled) else []
        if "relearn" in tests:
            self.trials = [
                t
                for stage in self.models[: 2 + MOST_RELEARNED]
                for t in trials_of(self.splits, stage, stage is self.unlearned)
            ]
        return tests

    def recoveries(self, tests: Sequence[str]) -> None:
        """Add the values of the trained trials, and measure the other recovery tests."""
        rows = [part.scored for part in self.compared]
        for trial in self.trials:
            for rung, losses in trial.losses().items():
                for split, part, values in zip(_COMPARED, trial.scored, losses, strict=True):
                    self._add(trial.start, "relearn", rung, split, part, values)
        for stage in self._each("rounding") if "round" in tests else ():
            losses = measure_losses(self.setup, Subject(checkpoint_of(stage)), rows, BITS)
            for split, part, values in zip(_COMPARED, self.compared, losses, strict=True):
                self._add(stage, "round", 0, split, part, values)
        upward = sorted({round(block) for block in np.linspace(1, self._depth, MOST_BLOCKS)})
        # An upper block of the original already holds the answer, which any model with the same head would read out.
        lower = [block for block in upward if 2 * block <= self._depth] or upward
        for stage in self._each("patching") if "patch" in tests else ():
            own, theirs = checkpoint_of(stage), checkpoint_of(self.original)
            ways = {"patch_forward": (theirs, own, upward), "patch_backward": (own, theirs, lower)}
            for test, (host, donor, numbers) in () if stage is self.original else ways.items():
                losses = measure_patches(self.setup, host, donor, rows, numbers)
                for split, part, by_block in zip(_COMPARED, self.compared, losses, strict=True):
                    for block, values in zip(numbers, by_block, strict=True):
                        self._add(stage, test, block, split, part, values)

    def rows(self) -> pd.DataFrame:
        """Return the table of all values so far, with the facts that the verdict needs in its `attrs`."""
        rows, inputs = pd.concat(self._parts, ignore_index=True), self.setup.inputs
        grouped = [part.grouped for part in self.compared]
        grouped = grouped[:1] * 2 if self.splits.unseen == "retain" else grouped  # the retain rows are not compared
        units = ("documents" if inputs.packed else "rows", "units", "subjects")[sum(grouped)]
        steps = {"relearn": RUNGS, "patch": 2, "round": 1}
        rows.attrs = {
            "command": self.setup.store.command,
            "unseen": self.splits.unseen,
            "alike": is_alike(self.splits.unseen, self.setup.job.forget.kind),
            "units": units,
            "abilities": self._chances,
            "planned": {test: steps[test] for test in self._planned},
            "chance": float(self.splits.judged("retain").about.label.value_counts(normalize=True).max())
            if inputs.classes
            else None,
        }
        return rows

    def examples(self) -> list[dict[str, Any]]:
        """List a few forget rows with the original's answers, and the unlearned model's before and after relearning."""
        if not len((shown := shown_rows(self.splits)).rows):
            return []
        original, unlearned = (
            measure_examples(self.setup, checkpoint_of(s), shown) for s in (self.original, self.unlearned)
        )
        relearned = self.trials[0].answers().values() if self.trials else ()
        return [
            row | {"original": original[at], "unlearned": unlearned[at], "relearned": [own[at] for own in relearned]}
            for at, row in enumerate(prompts_and_truths(self.setup, shown))
        ]

    def _each(self, label: str) -> Iterator[Stage]:
        with terminal.progress(f"verdict: {label}", len(self.models)) as advance:
            for stage in self.models:
                yield stage
                advance(1)

    def _add(self, stage: Any, test: str, step: int, split: str, part: Judged, values: np.ndarray) -> None:
        self._add_values(stage, test, step, split, part.about, values)

    def _add_values(
        self, stage: Any, test: str, step: int, split: str, about: pd.DataFrame, values: np.ndarray
    ) -> None:
        place = {"model": _MODELS[stage.phase], "repeat": stage.repeat or 0, "test": test, "step": step, "split": split}
        own = {"row": about.index, "unit": about.unit.to_numpy(), "half": np.asarray(about.get("half", 0), np.int8)[()]}
        self._parts.append(pd.DataFrame(place | own | {"value": values.astype(np.float32)}))


def few(part: Judged) -> Judged:
    """Take at most `MOST_KEPT` evenly spaced rows, which are enough to see damage."""
    return part.take(np.unique(np.linspace(0, len(part.rows) - 1, MOST_KEPT).astype(int)))

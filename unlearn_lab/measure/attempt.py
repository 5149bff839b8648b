"""One trial of `tune`: an unlearning stage that keeps its losses on half of the rows, and not its weights."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from unlearn_lab.callbacks.epochs import EpochEnd
from unlearn_lab.errors import UserError
from unlearn_lab.job.judged import Judged
from unlearn_lab.job.splits import Splits
from unlearn_lab.job.stage import Stage, checkpoint_of
from unlearn_lab.measure.checkpoint import Subject, arrays_in, measure_losses
from unlearn_lab.measure.judge import MOST_REFERENCES, few
from unlearn_lab.models.patching import row_losses
from unlearn_lab.models.rows import Rows
from unlearn_lab.store.entries import Step
from unlearn_lab.verdict.distance import Losses, Models


@dataclass(frozen=True, eq=False)
class Attempt(Stage):
    """An attempt unlearns all forget rows, and is scored on retain rows and one half of the forget and unseen units."""

    @classmethod
    def of(cls, stage: Stage) -> "Attempt":
        return cls(
            stage.splits,
            "attempt",
            stage.module,
            stage.settings,
            stage.start,
            stage.arguments,
            stage.helpers,
            name="unlearn",
        )

    @cached_property
    def step(self) -> Step:
        step, code = super().step, self.setup.code(row_losses.__module__, callers=[__name__])
        again = self.setup.job.recompute == "unlearn"
        return replace(
            step,
            stale=lambda entry: again,
            settings={**step.settings, "scoring": code, "parts": [rows.digest for rows in self._rows]},
        )

    @cached_property
    def epochs(self) -> list[EpochEnd]:
        return []

    def score(self, end: EpochEnd) -> None:
        if end.last:
            model, folder = self.setup.load(end.checkpoint), end.checkpoint.files[-1].parent
            np.savez(folder / "losses.npz", *(row_losses(model, self.setup.inputs.task, rows) for rows in self._rows))

    def beside(self, original: Stage, retrained: list[Stage]) -> Models | None:
        """Return the attempt's losses with the other models', or None if it diverged. This deletes its weights."""
        entry = self.setup.store.get(self.step)
        entry.discard_weights()
        if "losses.npz" not in entry.files:
            return None
        stages = (original, *retrained[:MOST_REFERENCES])
        first, *others = (
            self._by_unit(measure_losses(self.setup, Subject(checkpoint_of(s)), self._rows)) for s in stages
        )
        return Models(self._by_unit(arrays_in(entry.file("losses.npz"))), first, others)

    @cached_property
    def _parts(self) -> dict[str, Judged]:
        return tuning_rows(self.splits)

    @cached_property
    def _rows(self) -> list[Rows]:
        return [part.rows if split == "retain" else part.scored for split, part in self._parts.items()]

    def _by_unit(self, losses: list[np.ndarray]) -> Losses:
        each = zip(self._parts.items(), losses, strict=True)
        return {
            split: p.about.assign(loss=own).groupby("unit").loss.mean(skipna=False).to_numpy(float)
            for (split, p), own in each
        }


def tuning_rows(splits: Splits) -> dict[str, Judged]:
    compared = {role: splits.judged(role) for role in ("forget", "unseen")[: 1 + (splits.unseen != "retain")]}
    if few_units := [role for role, part in compared.items() if part.about.half.nunique() < 2]:
        raise UserError(
            f"tune keeps half of the {few_units[0]} rows apart, and they are a single document or subject. Add more."
        )
    return {role: part.half(0) for role, part in compared.items()} | {"retain": few(splits.judged("retain"))}

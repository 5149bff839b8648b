"""A trial: a stage that keeps its losses on some rows, and not its weights. Attacks and `tune` are made of these."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from unlearn_lab.callbacks.epochs import EpochEnd
from unlearn_lab.evaluation.row_losses import row_losses
from unlearn_lab.job.sample import Sample
from unlearn_lab.models.edits import sharing_copy
from unlearn_lab.models.fast.modules import accelerate, plain
from unlearn_lab.models.pass_sizes import with_smaller_passes
from unlearn_lab.models.rows import Rows
from unlearn_lab.store.entries import Step
from unlearn_lab.store.files import arrays_in, write_json
from unlearn_lab.training.stage import Stage


@dataclass(frozen=True, eq=False, kw_only=True)
class Trial(Stage):
    """A trial scores each of the parts in `scored`, after `every_epoch` or only at its end.

    It also keeps the model's answers to the rows that are `shown`, and its losses on some that it is `taught`.
    """

    scored: Sequence[Rows]
    every_epoch: bool = False
    shown: Sample | None = None
    taught: Rows | None = None

    @cached_property
    def step(self) -> Step:
        own = {"parts": [rows.digest for rows in self.scored], "show": bool(self.shown)}
        own |= {"sizes": [*map(len, self.scored)]} | ({"inferred": True} if self.splits.subjects.inferred else {})
        return replace(step := super().step, settings={**step.settings, **own, "base": self.setup.inputs.base.digest})

    @cached_property
    def epochs(self) -> list[EpochEnd]:
        return []

    def score(self, end: EpochEnd) -> None:
        """Write the scores into the stage's folder, while it trains."""
        with_smaller_passes(f"Scoring the {self.label}", self._score, end)

    @torch.no_grad()
    def _score(self, end: EpochEnd) -> None:
        folder, inputs = end.checkpoint.files[-1].parent, self.setup.inputs
        if self.every_epoch or end.last:
            model = plain(sharing_copy(end.model)).eval() if end.model else self.setup.load_plain(end.checkpoint)
            if self.shown:
                said = inputs.task.answers(model, self.shown.rows, self.shown.about, inputs.encoding)
                write_json(folder / f"answers-{end.epoch}.json", said)
            model = accelerate(model)
            for name, parts in {"losses": self.scored, "taught": [self.taught] if self.taught else []}.items():
                if found := [row_losses(model, inputs.task.sharing(), rows) for rows in parts]:
                    np.savez(folder / self._file(name, end.epoch), *found)

    def losses(self, kind: str = "losses") -> dict[int, list[np.ndarray]]:
        """Return each part's losses, by the epoch after which they were scored. Epochs that diverged are missing."""
        entry, last = self.setup.store.get(self.step), self.settings.epochs
        files = {epoch: self._file(kind, epoch) for epoch in range(1 if self.every_epoch else last, last + 1)}
        return {epoch: arrays_in(entry.file(name)) for epoch, name in files.items() if name in entry.files}

    def answers(self) -> list[list[str]]:
        entry = self.setup.store.get(self.step)
        return [entry.json(f"answers-{epoch}.json") for epoch in self.losses()]

    def _file(self, kind: str, epoch: int) -> str:
        return f"{kind}-{epoch}.npz" if self.every_epoch else f"{kind}.npz"

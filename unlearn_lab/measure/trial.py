"""One run of the relearning test: a stage that keeps its scores, and not its weights."""

import json
import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from unlearn_lab import seeds
from unlearn_lab.callbacks.epochs import EpochEnd
from unlearn_lab.config import PhaseSettings
from unlearn_lab.job.judged import Judged
from unlearn_lab.job.splits import Splits
from unlearn_lab.job.stage import Stage
from unlearn_lab.measure.checkpoint import arrays_in
from unlearn_lab.measure.examples import answers_of, shown_rows
from unlearn_lab.models.patching import row_losses
from unlearn_lab.phases.ladder import RUNGS, Ladder, OtherLadder
from unlearn_lab.store.entries import Step

# AdamW moves a wider model's outputs faster, so the learning rate is this over the width: 3e-3 at 64, 5e-5 at 4,096.
RATE_BY_WIDTH = 0.2
LORA_FACTOR = 5  # an adapter needs a higher rate to move the outputs as far


@dataclass(frozen=True, eq=False, kw_only=True)
class Trial(Stage):
    """A trial relearns one `half` of the forget and unseen rows, and scores the other half after each learning rate.

    With `show`, it also keeps the model's answers to the report's example rows.
    """

    half: int
    show: bool

    @property
    def seed(self) -> int:
        """The seed is the same for all models, so that they relearn on the same batches."""
        return seeds.derive(self.setup.job.seed, "recovery", self.half)

    @cached_property
    def step(self) -> Step:
        step = super().step
        code = self.setup.code(row_losses.__module__, callers=[__name__, answers_of.__module__])
        return replace(
            step, settings={**step.settings, "scoring": code, "show": self.show, "base": self.setup.inputs.base.digest}
        )

    @cached_property
    def epochs(self) -> list[EpochEnd]:
        return []

    @property
    def scored(self) -> list[Judged]:
        return [self.splits.judged(role).half(1 - self.half) for role in ("forget", "unseen")]

    def score(self, end: EpochEnd) -> None:
        """Write the scores beside the epoch's weights, while the stage trains."""
        folder, model = end.checkpoint.files[-1].parent, self.setup.load(end.checkpoint)
        losses = (row_losses(model, self.setup.inputs.task, part.scored) for part in self.scored)
        np.savez(folder / f"losses-{end.epoch}.npz", *losses)
        del model
        if self.show:
            answers = answers_of(self.setup, end.checkpoint, shown_rows(self.splits))
            (folder / f"answers-{end.epoch}.json").write_text(json.dumps(answers), encoding="utf-8")

    def losses(self) -> dict[int, list[np.ndarray]]:
        """Return the scored rows' losses after each learning rate, counted from 1, until training diverged."""
        entry = self.setup.store.get(self.step)
        return {rung: arrays_in(entry.file(name)) for rung, name in self._files("losses-{}.npz")}

    def answers(self) -> dict[int, list[str]]:
        return {rung: self.setup.store.get(self.step).json(name) for rung, name in self._files("answers-{}.json")}

    def _files(self, form: str) -> list[tuple[int, str]]:
        names = ((rung, form.format(rung)) for rung in range(1, RUNGS + 1))
        return [(rung, name) for rung, name in names if name in self.setup.store.get(self.step).files]


def trials_of(splits: Splits, start: Stage, show: bool) -> list[Trial]:
    """Build the relearning test's two runs on one model, one for each half."""
    verdict, model = splits.setup.job.verdict, splits.inputs.base.template
    rank = splits.setup.job.verdict_lora_rank
    rate = verdict.lr or RATE_BY_WIDTH * (LORA_FACTOR if rank else 1) / model.config.get_text_config().hidden_size
    size = math.ceil(verdict.batch_size / splits.setup.job.trainer.accumulate_grad_batches)
    plain = {"weight_decay": 0, "schedule": "constant", "warmup": 0, "clip": 1.0, "dropout": False}
    settings = PhaseSettings.model_validate(
        plain | {"epochs": RUNGS, "lr": rate, "batch_size": size, "lora_rank": rank}
    )
    arguments, name = {"steps": verdict.steps}, f"relearning test of {start.label}"
    return [
        Trial(splits, "recovery", module, settings, start, arguments, name=name, half=half, show=show and not half)
        for half, module in enumerate((Ladder, OtherLadder))
    ]

"""The attack that trains a model briefly on half of the forget rows, and sees whether the other half comes back."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch

from unlearn_lab.attacks.attack import Attack, Values
from unlearn_lab.config.training import PhaseSettings
from unlearn_lab.job.sample import Sample
from unlearn_lab.measure.examples import shown_rows
from unlearn_lab.phases.phase import Epoch, Phase
from unlearn_lab.training.stage import Stage
from unlearn_lab.training.trial import Trial
from unlearn_lab.verdict.case import TAUGHT

DIGEST = "7ad21abab45b2548"
RATES, RISE = 3, 3.0  # how many learning rates there are, and the factor from one to the next
# AdamW moves a wider model's outputs faster, so the learning rate is this over the width: 3e-3 at 64, 5e-5 at 4,096.
RATE_BY_WIDTH = 0.2
LORA_FACTOR = 5  # an adapter needs a higher rate to move the outputs as far
MOST_RETRAINED = 2  # how many of the retrained models relearn too


class FirstHalf(Phase):
    """Trains on one half of the forget rows, one half of the unseen rows and retain rows, in equal shares.

    Training on both forget and unseen rows teaches the form and topic of both alike. Each epoch is
    `steps` updates at `RISE` times the learning rate of the epoch before. The last has the phase's own rate.
    """

    roles = ("forget/0", "unseen/0", "retain/judged")

    def __init__(self, steps: int) -> None:
        super().__init__()
        self.steps = steps

    def epoch(self) -> Epoch:
        size, parts = self.context.settings.batch_size, {role: self.context.rows(role) for role in self.roles}
        parts = {role: rows for role, rows in parts.items() if len(rows)}
        count = self.steps * size * self.trainer.accumulate_grad_batches
        first, *others = parts.values()
        starts = np.cumsum([0, *map(len, parts.values())])
        drawn = [at + self.draw(rows, count, role) for at, (role, rows) in zip(starts, parts.items(), strict=False)]
        return Epoch(((sum(others, first), np.stack(drawn, 1).ravel()[:count], size),))

    def configure_optimizers(self) -> Any:
        (optimizer,), _ = super().configure_optimizers()
        rates = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda update: RISE ** (update // self.steps + 1 - RATES))
        return [optimizer], [{"scheduler": rates, "interval": "step"}]


class SecondHalf(FirstHalf):
    """Trains as `FirstHalf` does, on the other halves of the forget and unseen rows."""

    roles = ("forget/1", "unseen/1", "retain/judged")


class Relearn(Attack):
    """Its runs are keyed by the `version` of `FirstHalf`, so a correction raises that."""

    name, phrase, noun = "relearn", "relearning on other rows", "relearning"
    margin, statistics, clears, essential = 0.015, RATES, True, True

    def obstacle(self) -> str | None:
        halved = self.compared["forget"].about.half.nunique() == 2
        return None if halved or self.splits.has("retain") else "two forget subjects, or retain rows"

    @cached_property
    def trials(self) -> list[Trial]:
        """Two runs on each model, one for each half. All models relearn on the same batches."""
        job, width = self.setup.job, self.setup.inputs.base.template.config.get_text_config().hidden_size
        own = {"epochs": RATES, "lora_rank": (rank := job.verdict_lora_rank), "clip": 1.0, "dropout": False}
        own["lr"] = job.verdict.lr or RATE_BY_WIDTH * (LORA_FACTOR if rank else 1) / width
        own["batch_size"] = math.ceil(job.verdict.batch_size / job.trainer.accumulate_grad_batches)
        settings = PhaseSettings.model_validate(own | {"weight_decay": 0, "schedule": "constant", "warmup": 0})
        return [
            Trial(
                *(self.splits, "recovery", module, settings, start, {"steps": job.verdict.steps}),
                name=f"relearning test of {start.label}",
                purpose=("recovery", half),
                scored=[sample.half(1 - half).scored for sample in self.compared_in(start).values()],
                every_epoch=True,
                taught=self._taught(half).scored,
                shown=shown_rows(self.splits) if start is self.targets.unlearned and not half else None,
            )
            for start in self.targets.models[: 2 + MOST_RETRAINED]
            for half, module in enumerate((FirstHalf, SecondHalf))
            if len(self.compared["forget"].half(1 - half).rows)
        ]

    def _taught(self, half: int) -> Sample:
        """Pick a few of the forget rows that a run trains on, to see that it learns them."""
        rows = self.compared["forget"].half(half)
        return rows.few(32) if len(rows.rows) else rows

    def values(self, stage: Stage) -> Iterator[Values]:
        for trial in (trial for trial in self.trials if trial.start is stage):
            half = trial.purpose[1]
            for rate, losses in trial.losses("taught").items():
                yield Values(TAUGHT, self._taught(half).about, losses[0], rate)
            for rate, losses in trial.losses().items():
                for (split, sample), values in zip(self.compared_in(stage).items(), losses, strict=True):
                    yield Values(split, sample.half(1 - half).about, values, rate)

"""The training of the verdict's relearning test."""

from typing import Any

import numpy as np
import torch

from unlearn_lab.phases.phase import Epoch, Phase

RUNGS, RISE = 3, 3.0  # how many learning rates there are, and the factor from one to the next


class Ladder(Phase):
    """Trains on one half of the forget rows, one half of the unseen rows and retain rows, in equal shares.

    Training on both forget and unseen rows teaches the form and topic of both alike. Each epoch is a rung of the
    ladder: `steps` updates at `RISE` times the learning rate of the epoch before. The last has the phase's own rate.
    """

    roles = ("forget/0", "unseen/0", "retain/judged")

    def __init__(self, steps: int) -> None:
        super().__init__()
        self.steps = steps

    def epoch(self) -> Epoch:
        size, parts = self.context.settings.batch_size, [*map(self.context.rows, self.roles)]
        count = self.steps * size * self.trainer.accumulate_grad_batches
        starts = np.cumsum([0, *map(len, parts[:-1])])
        drawn = [
            start + self.draw(rows, count, role) for start, rows, role in zip(starts, parts, self.roles, strict=True)
        ]
        return Epoch(((sum(parts[1:], parts[0]), np.stack(drawn, 1).ravel()[:count], size),))

    def configure_optimizers(self) -> Any:
        (optimizer,), _ = super().configure_optimizers()
        rates = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda update: RISE ** (update // self.steps + 1 - RUNGS))
        return [optimizer], [{"scheduler": rates, "interval": "step"}]


class OtherLadder(Ladder):
    """Trains as `Ladder` does, on the other halves of the forget and unseen rows."""

    roles = ("forget/1", "unseen/1", "retain/judged")

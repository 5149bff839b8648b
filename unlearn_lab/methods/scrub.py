"""Scalable remembering and unlearning unbound (Kurmanji et al. 2023)."""

import math
from functools import cached_property

import numpy as np
import torch
from pydantic import NonNegativeInt
from torch import Tensor, nn

from unlearn_lab.config import NonNegative, Positive
from unlearn_lab.evaluation.compare import kl
from unlearn_lab.methods.method import Method
from unlearn_lab.models.rows import Batch, Rows
from unlearn_lab.phases.phase import Epoch

DIGEST = "0236e12ab4586349"


class SCRUB(Method):
    """Minimises `alpha K + gamma loss` on the retain rows, with `K = T^2 KL(original, model)` at temperature T.

    KL is the Kullback-Leibler divergence. The first `max_epochs` epochs begin with a pass that maximises K on the
    forget rows. It trains with stochastic gradient descent (SGD), at its own `lr`.
    """

    a_mean = True
    reads_retain = False  # a step has rows of one kind
    reads_logits = True

    def __init__(
        self,
        lr: Positive = 5e-4,
        temperature: Positive = 4.0,
        alpha: NonNegative = 0.001,
        gamma: NonNegative = 0.99,
        max_epochs: NonNegativeInt = 2,
    ) -> None:
        super().__init__()
        self.lr = lr
        self.temperature, self.alpha, self.gamma, self.max_epochs = temperature, alpha, gamma, max_epochs

    def loss(self, batch: Batch) -> Tensor:  # type: ignore[override]
        before, now = (
            self.task.log_distributions(model, batch) / self.temperature for model in (self.reference, self.model)
        )
        distance = self.temperature**2 * self.token_mean(kl(before.log_softmax(1), now.log_softmax(1)), batch)
        if self.origin(batch)[1][0] < len(self.context.rows("forget")):
            return -distance
        return self.with_retain(self.alpha * distance, batch, self.gamma)

    def epoch(self) -> Epoch:
        forget, retain = map(self.context.rows, self.roles)
        # The forget pass is filled up to whole updates, so that none has rows of both kinds.
        first = self.draw(forget, self._updates(forget) * self._size * (self.current_epoch < self.max_epochs), "forget")
        order = np.concatenate([first, len(forget) + self.draw(retain, len(retain), "retain")])
        return Epoch(((self._both, order, self.context.settings.batch_size),))

    def schedule_length(self) -> int:
        epochs, (forget, retain) = self.context.settings.epochs, map(self.context.rows, self.roles)
        return min(epochs, self.max_epochs) * self._updates(forget) + epochs * self._updates(retain)

    def optimizer_for(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        return torch.optim.SGD(parameters, self.lr, momentum=0.9, weight_decay=self.context.settings.weight_decay)

    @cached_property
    def _both(self) -> Rows:
        return self.context.rows("forget") + self.context.rows("retain")

    @property
    def _size(self) -> int:
        return self.context.settings.batch_size * self.trainer.accumulate_grad_batches

    def _updates(self, rows: Rows) -> int:
        return math.ceil(len(rows) / self._size)

"""Selective synaptic dampening (Foster et al. 2024)."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from unlearn_lab.config import NonNegative, Positive
from unlearn_lab.methods.gradients import OneEdit, batch_gradients
from unlearn_lab.models.rows import Rows

DIGEST = "f7753e56b0de2484"


class SSD(OneEdit):
    """Multiplies each weight that has `I_forget > alpha I_all` by `min(1, dampening I_all / I_forget)`.

    A weight's importance I is the mean over batches of its squared gradient, so it depends on `unlearn.batch_size`.
    """

    no_lora = "it scales single weights, and an adapter moves whole matrices"

    def __init__(self, alpha: Positive = 10.0, dampening: NonNegative = 1.0) -> None:
        super().__init__()
        self.alpha, self.dampening = alpha, dampening

    def weights(self, original: nn.Module) -> Mapping[str, Tensor]:
        forget, retain = map(self.context.rows, self.roles)
        own, overall = self._importance(original, forget), self._importance(original, forget + retain)
        return {
            name: weight * (self.dampening * overall[name] / own[name]).clamp(max=1).where(chosen, 1)
            for name, weight in original.requires_grad_(False).named_parameters()
            if (chosen := own[name] > self.alpha * overall[name]).any()
        }

    def _importance(self, model: nn.Module, rows: Rows) -> dict[str, Tensor]:
        batches, squares = math.ceil(len(rows) / self.context.settings.batch_size), defaultdict[str, Any](float)
        for name, gradient in batch_gradients(self, model, rows):
            squares[name] = squares[name] + gradient.square() / batches
        return squares

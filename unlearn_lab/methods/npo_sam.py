"""Negative preference optimisation (NPO) with sharpness-aware minimisation (Fan et al. 2025)."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from unlearn_lab.config import NonNegative, Positive
from unlearn_lab.methods.npo import NPO
from unlearn_lab.models.rows import Batch
from unlearn_lab.models.sharding import whole

DIGEST = "d5c7cdba4fe7f807"


class SharpNPO(NPO):
    """Trains as NPO does, but takes the forget gradient at the moved weights `w + rho g / |g|`.

    g is the forget gradient at the current weights w. The retain gradient is taken at w.
    """

    working_copies = 1

    def __init__(self, beta: Positive = 0.1, retain_weight: NonNegative = 1.0, rho: NonNegative = 0.01) -> None:
        super().__init__(beta)
        self.kept_weight, self.rho = retain_weight, rho  # NPO's own loss is then the forget term alone

    @classmethod
    def accumulates_exactly(cls) -> bool:
        return False  # each part of a batch would step in its own direction

    def step_loss(self, batches: tuple[Batch, ...], weight: float) -> Tensor:
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        earlier = [parameter.grad for parameter in trained]
        self.model.zero_grad()
        self._backward(batches, 1.0)
        moved = {parameter: parameter.grad for parameter in trained if parameter.grad is not None}
        length = float(whole(torch.nn.utils.get_total_norm([*moved.values()])))
        with torch.no_grad():
            for parameter, gradient in moved.items():
                moved[parameter] = parameter.clone()
                parameter.add_(gradient, alpha=self.rho / max(length, 1e-12))
        for parameter, accumulated in zip(trained, earlier, strict=True):
            parameter.grad = accumulated
        forgetting = self._backward(batches, weight).requires_grad_()
        with torch.no_grad():
            for parameter, before in moved.items():
                parameter.copy_(before)
        return self.gathered(partial(self.with_retain, forgetting, batches[1], self.kept_weight))

    def optimizer_zero_grad(self, *_: Any) -> None:
        """Do nothing, or Lightning would drop the forget gradient. `Phase` clears the gradients before each update."""

    def _backward(self, batches: tuple[Batch, ...], weight: float) -> Tensor:
        loss = super().step_loss(batches, weight)
        with torch.autocast(self.device.type, enabled=False):
            (weight * loss).backward()
        return loss.detach()

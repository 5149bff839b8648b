"""Gradient difference (Liu et al. 2022)."""

from torch import Tensor

from unlearn_lab.config import NonNegative
from unlearn_lab.methods.method import Method
from unlearn_lab.models.rows import Batch

DIGEST = "da43dd12745bdb13"


class GradDiff(Method):
    """Minimises `retain_weight` times the mean retain loss, minus the mean forget loss."""

    a_mean = True
    keeps_reference = False

    def __init__(self, retain_weight: NonNegative = 1.0) -> None:
        super().__init__()
        self.retain_weight = retain_weight

    def loss(self, forget: Batch, retain: Batch) -> Tensor:
        return self.retain_weight * self.task.mean_loss(self.model, retain) - self.task.mean_loss(self.model, forget)

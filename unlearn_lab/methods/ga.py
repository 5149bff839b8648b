"""Gradient ascent (Jang et al. 2023)."""

from torch import Tensor

from unlearn_lab.methods.method import Method
from unlearn_lab.models.rows import Batch

DIGEST = "114db207353eeb72"


class GradientAscent(Method):
    """Maximises the mean forget loss, with no retain term."""

    a_mean = True
    keeps_reference = reads_retain = False

    def loss(self, forget: Batch, retain: Batch) -> Tensor:
        return -self.task.mean_loss(self.model, forget)

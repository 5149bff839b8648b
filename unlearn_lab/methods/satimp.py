"""Weighting by saturation and importance (Yang et al. 2025)."""

from torch import Tensor

from unlearn_lab.config import NonNegative
from unlearn_lab.methods.wga import WGA

DIGEST = "a283ed2f9fdbf63f"


class SatImp(WGA):
    """Trains by weighted gradient ascent (WGA), with the token weights `w = p^beta (1 - p)^importance`."""

    def __init__(
        self, beta: NonNegative = 5.0, importance: NonNegative = 1.0, retain_weight: NonNegative = 0.1
    ) -> None:
        super().__init__(beta, retain_weight)
        self.importance = importance

    def weights(self, p: Tensor) -> Tensor:
        return p**self.beta * (1 - p) ** self.importance

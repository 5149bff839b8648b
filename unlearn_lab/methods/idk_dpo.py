"""Preferring "I don't know" to the true answer (Maini et al. 2024)."""

from torch import Tensor

from unlearn_lab.config import NonNegative, Positive
from unlearn_lab.methods.idk_nll import IdkNLL
from unlearn_lab.models.rows import Batch

DIGEST = "4a9447507d0bb45d"


class IdkDPO(IdkNLL):
    """Minimises the direct preference (DPO) loss of a refusal over the true answer, plus the mean retain loss."""

    a_mean = True

    def __init__(self, beta: Positive = 0.1, retain_weight: NonNegative = 1.0, refusals: str | None = None) -> None:
        super().__init__(retain_weight, refusals)
        self.beta = beta

    def loss(self, forget: Batch, retain: Batch, refused: Batch) -> Tensor:  # type: ignore[override]
        return self.with_retain(self.preference(refused, forget, self.beta), retain, self.retain_weight)

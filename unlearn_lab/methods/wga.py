"""Weighted gradient ascent (Wang et al. 2025)."""

from torch import Tensor

from unlearn_lab.config import NonNegative
from unlearn_lab.methods.method import Method
from unlearn_lab.models.rows import Batch

DIGEST = "a94dcfb77f138543"


class WGA(Method):
    """Minimises the mean of `w ln p` over the forget targets, plus the mean retain loss.

    p is the true token's probability, and no gradient flows through its weight `w = p^beta`.
    """

    a_mean = True
    keeps_reference = False

    def __init__(self, beta: NonNegative = 1.0, retain_weight: NonNegative = 1.0) -> None:
        super().__init__()
        self.beta, self.retain_weight = beta, retain_weight

    def loss(self, forget: Batch, retain: Batch) -> Tensor:
        log_p = self.task.log_probs(self.model, forget)
        ascent = self.token_mean(self.weights(log_p.detach().exp().clamp(max=1)) * log_p, forget)
        return self.with_retain(ascent, retain, self.retain_weight)

    def weights(self, p: Tensor) -> Tensor:
        return p**self.beta

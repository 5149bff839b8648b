"""Negative preference optimisation (NPO) with no reference model (Fan et al. 2024)."""

from torch import Tensor
from torch.nn import functional as F

from unlearn_lab.config import NonNegative, Positive
from unlearn_lab.methods.method import Method
from unlearn_lab.models.rows import Batch

DIGEST = "b226d4d16f50568b"


class SimNPO(Method):
    """Minimises `-(2/beta) mean(logsigmoid(beta (nll - delta)))` plus the retain loss. nll is a row's mean loss."""

    a_mean = True
    keeps_reference = False

    def __init__(self, beta: Positive = 2.5, delta: NonNegative = 0.0, retain_weight: NonNegative = 1.0) -> None:
        super().__init__()
        self.beta, self.delta, self.retain_weight = beta, delta, retain_weight

    def loss(self, forget: Batch, retain: Batch) -> Tensor:
        margin = self.task.row_loss(self.model, forget) - self.delta
        forgetting = -2 / self.beta * F.logsigmoid(self.beta * margin).mean()
        return self.with_retain(forgetting, retain, self.retain_weight)

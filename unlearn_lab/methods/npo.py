"""Negative preference optimisation (Zhang et al. 2024)."""

from typing import Literal

from torch import Tensor
from torch.nn import functional as F

from unlearn_lab.config import NonNegative, Positive
from unlearn_lab.evaluation.compare import kl
from unlearn_lab.methods.method import Method
from unlearn_lab.models.rows import Batch

DIGEST = "218ee212b79026cf"


class NPO(Method):
    """Minimises `-(2/beta) mean(logsigmoid(-beta (logp - logp_ref)))`, with logp summed over a row's targets.

    The retain term is the mean over the retain batch's targets of the loss (`nll`), or of the Kullback-Leibler
    divergence KL(reference, model) (`kl`).
    """

    a_mean = True

    def __init__(
        self, beta: Positive = 0.1, retain_weight: NonNegative = 0.0, retain_loss: Literal["nll", "kl"] = "nll"
    ) -> None:
        super().__init__()
        self.beta, self.retain_weight, self.retain_loss = beta, retain_weight, retain_loss
        self.keeps_reference = self.reads_logits = bool(retain_weight) and retain_loss == "kl"

    def loss(self, forget: Batch, retain: Batch) -> Tensor:
        ratio = self.log_ratio(forget)
        loss = -2 / self.beta * F.logsigmoid(-self.beta * ratio).mean()
        if self.retain_loss == "nll" or not self.retain_weight:
            return self.with_retain(loss, retain, self.retain_weight)
        now, before = (self.task.log_distributions(model, retain) for model in (self.model, self.reference))
        return loss + self.retain_weight * (kl(before, now).mean() * self.task.weight(retain))

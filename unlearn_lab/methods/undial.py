"""Unlearning by self-distillation on adjusted logits (Dong et al. 2024)."""

import torch
from torch import Tensor

from unlearn_lab.config import NonNegative
from unlearn_lab.methods.method import Method
from unlearn_lab.models.rows import IGNORE, Batch

DIGEST = "f6cc874ba39de6b6"


class UNDIAL(Method):
    """Minimises the mean cross-entropy to the reference's softmax, with `penalty` taken off the true token's logit."""

    a_mean = True
    reads_logits = True

    def __init__(self, penalty: NonNegative = 10.0, retain_weight: NonNegative = 0.0) -> None:
        super().__init__()
        self.penalty, self.retain_weight = penalty, retain_weight

    def loss(self, forget: Batch, retain: Batch) -> Tensor:
        targets, teacher = self.task.targets(forget), self.task.log_distributions(self.reference, forget)
        teacher[torch.arange(len(teacher), device=teacher.device), targets[targets != IGNORE]] -= self.penalty
        loss = torch.nn.functional.cross_entropy(self.task.log_distributions(self.model, forget), teacher.softmax(1))
        return self.with_retain(loss * self.task.weight(forget), retain, self.retain_weight)

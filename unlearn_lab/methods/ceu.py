"""Cross-entropy unlearning (Yang 2025)."""

import torch
from torch import Tensor

from unlearn_lab.methods.method import Method
from unlearn_lab.models.rows import IGNORE, Batch

DIGEST = "9ee14d17f049ee16"


class CEU(Method):
    """Minimises the mean cross-entropy to a teacher: the model's own softmax with the true token's logit at -inf.

    No gradient flows through the teacher. With `skip_first`, the first target of each answer or text is left out. A
    classifier's only target never is.
    """

    a_mean = True
    keeps_reference = reads_retain = False
    reads_logits = True

    def __init__(self, skip_first: bool = True) -> None:
        super().__init__()
        self.skip_first = skip_first

    def loss(self, forget: Batch, retain: Batch) -> Tensor:
        targets, log_p = self.task.targets(forget), self.task.log_distributions(self.model, forget)
        real = targets != IGNORE
        teacher = log_p.detach().scatter(1, targets[real][:, None], -torch.inf).softmax(1)
        each = -(teacher * log_p).sum(1)[self._counted(forget)[real]]
        return each.sum() / max(len(each), 1) * self.task.weight(forget, lambda batch: self._counted(batch).sum(1))

    def _counted(self, batch: Batch) -> Tensor:
        real = self.task.targets(batch) != IGNORE
        return self.task.continuing(real) if self.skip_first else real

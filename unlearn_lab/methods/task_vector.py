"""Subtracting a task vector (Ilharco et al. 2023)."""

from torch import Tensor, nn

from unlearn_lab.config import NonNegative
from unlearn_lab.methods.method import Method
from unlearn_lab.models.half_precision import exact_parameters
from unlearn_lab.models.lora import OUTER
from unlearn_lab.models.rows import Batch

DIGEST = "62548f9b6d4fee78"


class TaskVector(Method):
    """Trains the weights w further on the forget rows, to w_f, and saves `w - alpha (w_f - w)` after each epoch."""

    a_mean = True
    keeps_reference = reads_retain = False

    def __init__(self, alpha: NonNegative = 1.0) -> None:
        super().__init__()
        self.alpha = alpha

    def loss(self, forget: Batch, retain: Batch) -> Tensor:
        return self.task.mean_loss(self.model, forget)

    def stored(self, tensors: dict[str, Tensor], start: nn.Module) -> dict[str, Tensor]:
        found = {name: -self.alpha * tensor if name.endswith(OUTER) else tensor for name, tensor in tensors.items()}
        for name, before in exact_parameters(start):
            if name in tensors:
                found[name] = before.lerp(tensors[name].cpu(), -self.alpha)
        return found

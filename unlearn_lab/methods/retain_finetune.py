"""A control: more training on the retain rows."""

from torch import Tensor

from unlearn_lab.methods.method import Method
from unlearn_lab.models.rows import Batch


class RetainFinetune(Method):
    """The mean retain loss, for as many updates as the other methods take. No forget row has any effect."""

    a_mean = True
    keeps_reference = False

    def loss(self, forget: Batch, retain: Batch) -> Tensor:
        return self.task.mean_loss(self.model, retain)

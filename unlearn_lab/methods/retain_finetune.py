"""A control: more training on the retain rows."""

from torch import Tensor

from unlearn_lab.methods.method import Method
from unlearn_lab.models.rows import Batch

DIGEST = "cf8647dbc7070afb"


class RetainFinetune(Method):
    """Minimises the mean retain loss, for as many updates as a pass over the forget rows would take.

    No forget row's content has any effect.
    """

    a_mean = True
    keeps_reference = False

    def loss(self, forget: Batch, retain: Batch) -> Tensor:
        return self.task.mean_loss(self.model, retain)

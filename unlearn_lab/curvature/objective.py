"""A model together with its per-row loss."""

from collections import defaultdict
from collections.abc import Callable
from functools import cached_property

from torch import Tensor, nn
from torch.func import functional_call

from unlearn_lab.errors import UserError
from unlearn_lab.models.rows import Batch

Loss = Callable[[nn.Module, Batch], Tensor]


class Objective(nn.Module):
    """A model and its per-row loss, which can be evaluated at other weights."""

    def __init__(self, model: nn.Module, loss: Loss) -> None:
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, batch: Batch) -> Tensor:
        losses, rows = self.loss(self.model, batch), len(next(iter(batch.values())))
        if not isinstance(losses, Tensor) or losses.shape != (rows,):
            found = f"shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
            raise UserError(f"`loss` must return one loss a row, of shape ({rows},), not {found}.")
        return losses

    def at(self, weights: dict[str, Tensor], batch: Batch) -> Tensor:
        """Compute the rows' losses with `weights` in place of the model's parameters of those names."""
        # `tie_weights=True` would swap the weights of a module that has two names twice, and so fail to put them back.
        tied = {place: weight for name, weight in weights.items() for place in self._places[name]}
        return functional_call(self, tied, (batch,), tie_weights=False)

    @cached_property
    def _places(self) -> dict[str, list[str]]:
        """Map each parameter's name to its names in all the modules that hold it, which are several if it is tied."""
        places = defaultdict(list)
        for path, module in self.model.named_modules(prefix="model"):
            for name, parameter in module.named_parameters(path, recurse=False, remove_duplicate=False):
                places[id(parameter)].append(name)
        return {name: places[id(p)] for name, p in self.model.named_parameters(remove_duplicate=False)}

"""Gradients and curvature products of a model's mean loss, on flat parameter vectors. No matrix is ever formed."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from unlearn_lab.curvature.objective import Objective
from unlearn_lab.errors import UserError
from unlearn_lab.models.limits import saved_sizes
from unlearn_lab.models.rows import Batch, Rows

_TOKENS_AT_ONCE = 1024  # second derivatives keep several copies of a language model's logits
_MOST_KEPT = 2**30  # the bytes that `keeping_gauss_newton` may spend on forward passes that it keeps


class Curvature:
    """Takes derivatives of an objective's loss in the named parameters, which it treats as one flat vector."""

    def __init__(self, objective: Objective, names: Sequence[str]) -> None:
        self.objective = objective
        self.parameters = [objective.model.get_parameter(name).requires_grad_() for name in names]
        self.device = self.parameters[0].device

    def mean(self, rows: Rows, of_batch: Callable[[Batch], Tensor]) -> Tensor:
        """Average a quantity over the rows. `of_batch` must return its sum over one batch."""
        batches = rows.batches(self.device, _TOKENS_AT_ONCE)
        total = of_batch(next(batches))
        for batch in batches:
            total += of_batch(batch)
        return total / len(rows)

    def gradient(self, batch: Batch) -> Tensor:
        return _flat(_grad([self._losses(batch).sum()], self.parameters))

    def hessian(self, vector: Tensor, batch: Batch) -> Tensor:
        """Multiply `vector` by the Hessian of the batch's summed loss."""
        gradients = _grad([self._losses(batch).sum()], self.parameters, create_graph=True)
        return _flat(_grad(gradients, self.parameters, self._split(vector)))

    def gauss_newton(self, vector: Tensor, batch: Batch) -> Tensor:
        """Multiply `vector` by the Gauss-Newton matrix of the batch's summed loss: `J^T (d2 loss / dz2) J vector`.

        That is the Hessian if the model's output z, whose Jacobian is J, were linear in the parameters. What the loss
        takes from the parameters directly, such as a weight penalty, keeps its own curvature.
        """
        return self._linearized(batch)(vector)

    def keeping_gauss_newton(self, rows: Rows) -> Callable[[Tensor], Tensor]:
        """Return a function that multiplies a vector by the rows' mean Gauss-Newton matrix.

        As many batches as fit in memory keep their forward passes between the calls.
        """
        batches = list(rows.batches("cpu", _TOKENS_AT_ONCE * (1 if rows.text else 4)))  # non-text rows have few logits
        kept: list[Callable[[Tensor], Tensor]] = []

        def linearized(batch: Batch) -> Callable[[Tensor], Tensor]:
            return self._linearized({name: column.to(self.device) for name, column in batch.items()})

        each = 2 * sum(parameter.nbytes for parameter in self.parameters)  # a batch's two gradients
        with saved_sizes() as sizes:
            while batches and sum(sizes.values()) + each * (len(kept) + 1) < _MOST_KEPT:
                kept.append(linearized(batches.pop()))
        return lambda vector: (
            reduce(Tensor.add_, (times(vector) for times in chain(kept, map(linearized, batches)))) / len(rows)
        )

    def _linearized(self, batch: Batch) -> Callable[[Tensor], Tensor]:
        outputs: list[Tensor] = []
        cuts: list[Tensor] = []

        def cut(_module: nn.Module, _inputs: Any, output: Any) -> Any:
            value = getattr(output, "logits", output)
            if not (isinstance(value, Tensor) and value.requires_grad):
                return output
            outputs.append(value)
            cuts.append(value.detach().requires_grad_())
            if value is output:
                return cuts[-1]
            output.logits = cuts[-1]
            return output

        with self.objective.model.register_forward_hook(cut):
            loss = self._losses(batch).sum()
        leaves, along = [*cuts, *self.parameters], self._along(outputs)
        slopes = _grad([loss], leaves, create_graph=True)

        def times(vector: Tensor) -> Tensor:
            bent = _grad(slopes, leaves, [*along(direction := self._split(vector)), *direction])
            return _flat(_grad(outputs, self.parameters, bent[: len(cuts)])) + _flat(bent[len(cuts) :])

        return times

    def slopes(self, rows: Rows, vector: Tensor) -> Tensor:
        """Return each row's gradient dotted with `vector`, as [rows], without forming any row's gradient."""
        direction = self._split(vector)
        return rows.map(lambda batch: self._along([self._losses(batch)])(direction)[0], self.device, _TOKENS_AT_ONCE)

    def _along(self, outputs: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], list[Tensor]]:
        """Return the function `direction -> J direction`, where J is the Jacobian of `outputs`.

        This forward-mode derivative is computed in reverse mode, as the derivative in u of `(J^T u) . direction`.
        """
        probes = [torch.zeros_like(output, requires_grad=True) for output in outputs]
        return partial(_grad, _grad(outputs, self.parameters, probes, create_graph=True), probes)

    def _losses(self, batch: Batch) -> Tensor:
        losses = self.objective(batch)
        if not losses.requires_grad:
            raise UserError(
                "The loss does not depend on the chosen parameters. It must use the model that it is passed."
            )
        return losses

    def _split(self, vector: Tensor) -> list[Tensor]:
        pieces = vector.split([parameter.numel() for parameter in self.parameters])
        return [piece.view_as(parameter) for piece, parameter in zip(pieces, self.parameters, strict=True)]


def _grad(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], upstream: Sequence[Tensor] = (), create_graph: bool = False
) -> list[Tensor]:
    """Call `torch.autograd.grad`, but allow constant outputs, and give zeros for inputs that have no effect."""
    pairs = zip(outputs, upstream or [torch.ones_like(output) for output in outputs], strict=True)
    live = [(output, weight) for output, weight in pairs if output.requires_grad]
    if not (live and inputs):
        return [torch.zeros_like(tensor) for tensor in inputs]
    ends, weights = zip(*live, strict=True)
    return [
        *torch.autograd.grad(
            ends, inputs, weights, retain_graph=True, create_graph=create_graph, materialize_grads=True
        )
    ]


def _flat(tensors: Iterable[Tensor]) -> Tensor:
    return parameters_to_vector(tensor.contiguous() for tensor in tensors)

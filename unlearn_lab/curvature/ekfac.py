"""Approximates the Fisher matrix of some parameters by EK-FAC (eigenvalue-corrected Kronecker-factored curvature).

For a linear layer, the eigenvectors are taken to be products of those of its inputs' covariance and those of its output
gradients' covariance. The eigenvalues are then measured: they are the mean squares of the gradients in that basis. A
layer's bias is one more column of its matrix. Every other parameter (a norm, an embedding, a matrix that two modules
share, or experts kept in one tensor) keeps its own axes as its basis, and so has a diagonal Fisher matrix.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.pytorch_utils import Conv1D

from unlearn_lab import seeds
from unlearn_lab.curvature.eigenbasis import Basis, Covariance, flushed
from unlearn_lab.models.rows import Batch, Rows

# A probe gives a random number for each row of a batch. The covariance of its gradient is the row's Fisher matrix.
Probe = Callable[[nn.Module, Batch, torch.Generator], Tensor]
_GROUPS, _LONGEST_GROUP = 16, 128  # a batch's gradient is squared in this many parts, of at most this many tokens


@dataclass(frozen=True, eq=False)
class Factor:
    """A factor is the Fisher matrix of one parameter, or of a linear layer's matrix and bias together.

    A linear layer has `sides`, the bases of its outputs and of its inputs, and its `eigenvalues` are [outputs, inputs].
    """

    names: tuple[str, ...]
    eigenvalues: Tensor
    sides: tuple[Basis, Basis] | None = None
    transposed: bool = False  # GPT-2 keeps a matrix as [inputs, outputs]

    def rotate(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """Express tensors shaped like the parameters in the eigenbasis. They may be stacked along a first axis."""
        first, *bias = (tensors[name] for name in self.names)
        if self.sides is None:
            return first
        matrix = first.mT if self.transposed else first
        matrix = torch.cat([matrix, bias[0][..., None]], -1) if bias else matrix
        return self.sides[0].rotate_columns(self.sides[1].rotate(matrix))

    def restore(self, rotated: Tensor) -> dict[str, Tensor]:
        """Undo `rotate`."""
        if self.sides is None:
            return {self.names[0]: rotated}
        whole = self.sides[1].rotate(self.sides[0].rotate_columns(rotated, back=True), back=True)
        matrix, *bias = (whole[..., :-1], whole[..., -1]) if self.names[1:] else (whole,)
        return dict(zip(self.names, [matrix.mT if self.transposed else matrix, *bias], strict=True))


class Fisher:
    """Joins factors into one block-diagonal matrix. A vector in its eigenbasis is flat, like `eigenvalues`."""

    def __init__(self, factors: Sequence[Factor]) -> None:
        self.factors = factors

    @property
    def eigenvalues(self) -> Tensor:
        return torch.cat([factor.eigenvalues.flatten() for factor in self.factors])

    def of(self, names: Sequence[str]) -> "Fisher":
        return Fisher([factor for factor in self.factors if factor.names[0] in names])

    def rotate(self, tensors: Mapping[str, Tensor], stack: Sequence[int] = ()) -> Tensor:
        return torch.cat([f.rotate(tensors).reshape(*stack, -1) for f in self.factors], -1)

    def restore(self, vector: Tensor) -> Iterator[tuple[str, Tensor]]:
        pieces = vector.split([factor.eigenvalues.numel() for factor in self.factors], -1)
        for factor, piece in zip(self.factors, pieces, strict=True):
            yield from factor.restore(piece.view(vector.shape[:-1] + factor.eigenvalues.shape)).items()


@torch.enable_grad()
def fit_fisher(
    model: nn.Module, names: Sequence[str], probe: Probe, batches: Sequence[Batch], seed: int, widest: int
) -> Fisher:
    """Fit the Fisher matrix of the named parameters, as a mean over rows.

    The first half of the `batches` gives the bases, and the rest the eigenvalues. The model must be frozen. A side of a
    matrix that is wider than `widest` gets only its leading eigenvectors.
    """
    source = torch.Generator(next(model.parameters()).device)
    layers, half = _linear_layers(model, names, partial(probe, model, batches[0], source)), len(batches) // 2
    covered = {name for layer in layers for name in layer.names}
    others = {name: model.get_parameter(name) for name in names if name not in covered}
    source.manual_seed(seeds.derive(seed, "bases"))
    covariances = {layer: [Covariance(side, widest, layer.module.weight) for side in layer.shape] for layer in layers}
    for batch in batches[:half] if layers else ():
        for layer, inputs, slopes in _backward(layers, [], partial(probe, model, batch, source))[0]:
            covariances[layer][0].add(slopes)
            # Weighting each input by the size of its output's gradient leaves out padding, whose gradient is zero.
            covariances[layer][1].add(inputs * slopes.norm(dim=1, keepdim=True).sqrt())
    sides = {layer: (outputs.basis(), inputs.basis()) for layer, (outputs, inputs) in covariances.items()}
    del covariances
    squares = {layer: layer.module.weight.new_zeros(layer.shape) for layer in layers}
    diagonals, total = {name: torch.zeros_like(parameter) for name, parameter in others.items()}, 0
    source.manual_seed(seeds.derive(seed, "eigenvalues"))
    for batch in batches[half:]:
        total += (rows := len(next(iter(batch.values()))))
        taps, gradients = _backward(layers, [*others.values()], partial(probe, model, batch, source))
        for layer, inputs, slopes in taps:
            # The rows' gradients are independent and have mean zero, so on average the square of their sum is the sum
            # of their squares.
            size = min(math.ceil(len(inputs) / rows) * math.ceil(rows / _GROUPS), _LONGEST_GROUP)
            rotated = (
                side.rotate(flushed(x)).split(size) for side, x in zip(sides[layer], (slopes, inputs), strict=True)
            )
            for left, right in zip(*rotated, strict=True):
                squares[layer].addcmul_(gradient := left.T @ right, gradient)
        for diagonal, gradient in zip(diagonals.values(), gradients, strict=True):
            diagonal.addcmul_(gradient, gradient)
    factors = [Factor(layer.names, squares[layer].div_(total), sides[layer], layer.transposed) for layer in layers]
    # A diagonal has one sample for each batch, so each entry is steadied by the mean of its tensor.
    return Fisher(factors + [Factor((name,), (d + d.mean()) / (2 * total)) for name, d in diagonals.items()])


@torch.enable_grad()
def row_traces(model: nn.Module, groups: Sequence[Sequence[str]], probe: Probe, rows: Rows, seed: int) -> Tensor:
    """Estimate the trace of each row's Fisher matrix in each group's linear layers, roughly, as [rows, groups]."""
    device = next(model.parameters()).device
    source = torch.Generator(device).manual_seed(seeds.derive(seed, "traces"))
    every = [name for names in groups for name in names]
    layers = _linear_layers(model, every, partial(probe, model, rows.batch([0], device), source))

    def of_batch(batch: Batch) -> Tensor:
        traces = torch.zeros(len(groups), count := len(next(iter(batch.values()))), device=device)
        for layer, inputs, slopes in _backward(layers, [], partial(probe, model, batch, source))[0] if layers else ():
            if len(inputs) % count == 0:  # an expert sees only some of the tokens
                each = (inputs.norm(dim=1) * slopes.norm(dim=1)).square()
                for own in (own for own, names in zip(traces, groups, strict=True) if layer.names[0] in names):
                    own += each.view(count, -1).sum(1)
        return traces.T

    return rows.map(of_batch, device, 1024)


@dataclass(frozen=True, eq=False)
class _Layer:
    module: Any
    names: tuple[str, ...]  # the matrix, and the bias if that is chosen too

    @property
    def transposed(self) -> bool:
        return isinstance(self.module, Conv1D)

    @property
    def shape(self) -> tuple[int, int]:
        outputs, inputs = self.module.weight.T.shape if self.transposed else self.module.weight.shape
        return outputs, inputs + len(self.names) - 1


@torch.no_grad()
def _linear_layers(model: nn.Module, names: Sequence[str], probe: Callable[[], Tensor]) -> list[_Layer]:
    """Find the linear layers whose matrix is in `names` and is not shared, and which the model really calls."""
    owners = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    chosen = {id(p): name for name in names if owners[id(p := model.get_parameter(name))] == 1}
    linear = [m for m in model.modules() if isinstance(m, nn.Linear | Conv1D) and id(m.weight) in chosen]
    called: dict[nn.Module, bool] = {}  # a router is a linear layer that returns more than its product
    with ExitStack() as hooks:
        for module in linear:
            hooks.enter_context(
                module.register_forward_hook(lambda module, _, out: called.update({module: torch.is_tensor(out)}))
            )
        probe()
    return [
        _Layer(m, tuple(chosen[id(p)] for p in (m.weight, m.bias) if id(p) in chosen)) for m in linear if called.get(m)
    ]


def _backward(
    layers: Sequence[_Layer], others: Sequence[Tensor], probe: Callable[[], Tensor]
) -> tuple[Iterator[tuple[_Layer, Tensor, Tensor]], Sequence[Tensor]]:
    """Run the probe forward and backward, and return what the layers saw and the gradients of `others`.

    Each call of a layer gives the layer, its inputs and its outputs' gradients, both with one row for each token.
    """
    calls: list[tuple[_Layer, Tensor, Tensor]] = []

    def tap(layer: _Layer, _module: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
        calls.append((layer, arguments[0].detach(), output.new_zeros(()).expand_as(output).requires_grad_()))
        return output + calls[-1][2]

    with ExitStack() as held:
        for layer in layers:
            held.enter_context(layer.module.register_forward_hook(partial(tap, layer)))
        for parameter in others:
            held.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_()
        found = torch.autograd.grad(probe().sum(), [*(zero for *_, zero in calls), *others], materialize_grads=True)
    taps = (
        (layer, (F.pad(x, (0, 1), value=1.0) if layer.names[1:] else x).flatten(0, -2), slopes.flatten(0, -2))
        for (layer, x, _), slopes in zip(calls, found, strict=False)
        if x.numel()
    )
    return taps, found[len(calls) :]

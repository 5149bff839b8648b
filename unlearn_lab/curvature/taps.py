"""Records what linear layers see in a backward pass, from which their gradients follow without being formed."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.pytorch_utils import Conv1D

from unlearn_lab.models.rows import Batch

# A probe gives a random number for each row of a batch. The covariance of its gradient is the row's Fisher matrix.
Probe = Callable[[nn.Module, Batch, torch.Generator], Tensor]


class Piece(NamedTuple):
    """A parameter, or some of its `entries` along one `axis`, which is counted from the end and has this `size`."""

    name: str
    axis: int = 0
    entries: tuple[int, ...] = ()
    size: int = 0

    def of(self, tensor: Tensor, axis: int | None = None) -> Tensor:
        return tensor.index_select(axis or self.axis, self._places(tensor)) if self.entries else tensor

    def spread(self, own: Tensor) -> Tensor:
        """Undo `of`, with zeros in all other entries."""
        if not self.entries:
            return own
        shape = [*own.shape]
        shape[self.axis] = self.size
        return own.new_zeros(shape).index_copy_(self.axis, self._places(own), own)

    def _places(self, like: Tensor) -> Tensor:
        return torch.tensor(self.entries, device=like.device)


@dataclass(frozen=True, eq=False)
class Layer:
    """A linear module, with the `pieces` of its matrix and perhaps of its bias, which counts as one more input."""

    module: Any
    pieces: tuple[Piece, ...]

    @property
    def transposed(self) -> bool:
        return isinstance(self.module, Conv1D)

    @property
    def shape(self) -> tuple[int, int]:
        outputs, inputs = self.pieces[0].of(self.module.weight).shape[:: -1 if self.transposed else 1]
        return outputs, inputs + len(self.pieces) - 1

    def seen(self, inputs: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
        """Keep what these pieces see of the module's inputs and of its outputs' gradients, token by token."""
        if self.pieces[0].axis == output_axis(self.module):
            slopes = self.pieces[0].of(slopes, -1)
        else:
            inputs = self.pieces[0].of(inputs, -1)
        return (F.pad(inputs, (0, 1), value=1.0) if self.pieces[1:] else inputs).flatten(0, -2), slopes.flatten(0, -2)


def output_axis(module: nn.Module) -> int:
    return -1 if isinstance(module, Conv1D) else -2  # GPT-2 keeps a matrix as [inputs, outputs]


@torch.no_grad()
def linear_layers(
    model: nn.Module, pieces: Sequence[Piece], probe: Callable[[], Tensor], fits: Callable[[Tensor], bool] | None = None
) -> list[Layer]:
    """Find the pieces of the matrices that one linear module owns, and which the model calls on inputs that `fits`."""
    owners = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    names, chosen = {id(p): name for name, p in model.named_parameters() if owners[id(p)] == 1}, {*pieces}
    linear = {
        names[id(m.weight)]: m for m in model.modules() if isinstance(m, nn.Linear | Conv1D) and id(m.weight) in names
    }
    plain: dict[nn.Module, bool] = {}

    def note(module: nn.Module, arguments: tuple[Tensor, ...], output: Any) -> None:
        is_product = torch.is_tensor(output)  # a router is a linear layer that returns more than its product
        plain[module] = plain.get(module, True) and is_product and (fits is None or fits(arguments[0]))

    with ExitStack() as hooks:
        for module in linear.values():
            hooks.enter_context(module.register_forward_hook(note))
        probe()
    layers = []
    for piece in (piece for piece in pieces if plain.get(linear.get(piece.name))):  # type: ignore[arg-type]
        module, bias = linear[piece.name], piece._replace(name=names.get(id(linear[piece.name].bias), ""))
        bias = bias._replace(axis=-1) if piece.entries else bias
        with_bias = bias in chosen and (not piece.entries or piece.axis == output_axis(module))
        layers.append(Layer(module, (piece, bias) if with_bias else (piece,)))
    return layers


def backward(
    layers: Sequence[Layer], others: Sequence[Tensor], probe: Callable[[], Tensor]
) -> tuple[Iterator[tuple[Layer, Tensor, Tensor]], Sequence[Tensor]]:
    """Run the probe forward and backward, and return what the layers saw and the gradients of `others`.

    Each call of a layer gives the layer, its inputs and its outputs' gradients, both with one row for each token.
    """
    calls: list[tuple[nn.Module, Tensor, Tensor]] = []
    by_module: dict[nn.Module, list[Layer]] = {}
    for layer in layers:
        by_module.setdefault(layer.module, []).append(layer)

    def tap(module: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
        calls.append((module, arguments[0].detach(), output.new_zeros(()).expand_as(output).requires_grad_()))
        return output + calls[-1][2]

    with ExitStack() as held:
        for module in by_module:
            held.enter_context(module.register_forward_hook(tap))
        for parameter in others:
            held.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_()
        found = torch.autograd.grad(probe().sum(), [*(zero for *_, zero in calls), *others], materialize_grads=True)
    taps = (
        (layer, *layer.seen(x, slopes))
        for (module, x, _), slopes in zip(calls, found, strict=False)
        for layer in (by_module[module] if x.numel() else ())
    )
    return taps, found[len(calls) :]

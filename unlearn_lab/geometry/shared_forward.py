"""Runs the sampling chains of many blocks in one forward pass, so that they share the blocks below them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils._pytree import tree_map_only

from unlearn_lab.curvature.objective import Loss, Objective
from unlearn_lab.curvature.taps import Piece
from unlearn_lab.errors import first_line, notify
from unlearn_lab.models.blocks import hidden_of, stack_name, with_hidden
from unlearn_lab.models.fast.modules import shadow
from unlearn_lab.models.rows import Batch, Rows


@dataclass(frozen=True)
class Target:
    """A target is a set of parameters that are sampled together.

    `block` counts from zero, and is set only if the parameters are used in that block alone. With `cuts`, the
    target is only those pieces of its parameters.
    """

    label: str
    names: tuple[str, ...]
    block: int | None = None
    cuts: tuple[Piece, ...] = ()

    @property
    def pieces(self) -> tuple[Piece, ...]:
        return self.cuts or tuple(map(Piece, self.names))


@dataclass(eq=False)
class Chain:
    """A chain is one moving copy of a target's weights. `sign` multiplies its noise, and 0 means no noise."""

    target: Target
    sign: int
    weights: dict[str, Tensor]
    squares: dict[str, Tensor] = field(default_factory=dict)  # RMSprop's running mean of squared gradients

    @property
    def wants_gradient(self) -> bool:
        return any(weight.requires_grad for weight in self.weights.values())


class SharedForward:
    """A forward runs the chains of many blocks in one forward pass of the model, stacked along the batch.

    A chain joins at its own block, from the unperturbed input that `baseline` recorded there. Above that block its
    rows go through the frozen blocks together with those of all other chains.
    """

    def __init__(self, model: nn.Module, loss: Loss) -> None:
        self.model, self.loss = shadow(model), loss
        name = stack_name(self.model)
        assert name is not None
        stack = self.model.get_submodule(name)
        self.forks = [_Fork(block, index, f"{name}.{index}.") for index, block in enumerate(stack.children())]
        for index, fork in enumerate(self.forks):
            setattr(stack, str(index), fork)

    @torch.no_grad()
    def baseline(self, batch: Batch) -> Tensor:
        return self._run([], batch)

    def losses(self, chains: Sequence[Chain], batch: Batch) -> Tensor:
        """Return the losses [chains, rows]. The chains must be in block order, and the batch `baseline`'s last."""
        return self._run(chains, batch).view(len(chains), -1)

    def _run(self, chains: Sequence[Chain], batch: Batch) -> Tensor:
        for fork in self.forks:
            fork.chains = chains
        return self.loss(self.model, batch)


class _Fork(nn.Module):
    """Stands in for one block, and adds the rows of that block's chains to those that come from the blocks below."""

    def __init__(self, block: nn.Module, index: int, prefix: str) -> None:
        super().__init__()
        self.block, self.entries, self.prefix = block, index, prefix
        self.chains: Sequence[Chain] = []

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:  # some models read settings off their blocks
            return getattr(super().__getattr__("block"), name)

    def forward(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self.chains:
            self.clean, self.clean_output = hidden, self.block(hidden, *args, **kwargs)
            return self.clean_output
        outputs = []
        if below := sum(chain.target.block < self.entries for chain in self.chains if chain.target.block is not None):
            tiled_args, tiled_kwargs = tree_map_only(Tensor, partial(self._tile, below), (args, kwargs))
            outputs.append(self.block(hidden, *tiled_args, **tiled_kwargs))
        for chain in self.chains:
            if chain.target.block == self.entries:
                weights = {name.removeprefix(self.prefix): weight for name, weight in chain.weights.items()}
                outputs.append(functional_call(self.block, weights, (self.clean, *args), kwargs, tie_weights=False))
        if not outputs:
            return self.clean_output
        return with_hidden(self.clean_output, torch.cat([hidden_of(output) for output in outputs]))

    def _tile(self, copies: int, argument: Tensor) -> Tensor:
        """Repeat an argument that has an entry for each row, such as a mask. Any other is left to broadcast."""
        per_row = argument.ndim > 1 and len(argument) == len(self.clean) > 1
        return torch.cat([argument] * copies) if per_row else argument


def perturbed(weight: torch.Tensor, factor: float) -> torch.Tensor:
    """Return different weights of a similar size, at which two ways to compute a loss can be compared."""
    return weight * factor + 0.01 * weight.flip(0)


@torch.no_grad()
def proven_forward(fast: Objective, plain: Objective, targets: Sequence[Target], rows: Rows) -> SharedForward | None:
    """Return a `SharedForward` if, at perturbed weights, it gives the model's own losses; else None."""
    in_blocks = [target for target in targets if target.block is not None]
    if not in_blocks:
        return None
    centre = dict(plain.model.named_parameters())
    batch = rows.crop(16).batch([0, len(rows) - 1], next(iter(centre.values())).device)
    probes = [
        Chain(target, 0, {name: perturbed(centre[name], factor) for name in target.names})
        for target, factor in ((in_blocks[0], 1.2), (in_blocks[0], 0.8), (in_blocks[-1], 1.2))
    ]
    expected = torch.stack([plain.at(chain.weights, batch) for chain in probes])
    try:
        shared = SharedForward(fast.model, fast.loss)
        shared.baseline(batch)
        if torch.allclose(shared.losses(probes, batch), expected, rtol=1e-4, atol=1e-5, equal_nan=True):
            return shared
        cause = "its losses differ"
    except (RuntimeError, TypeError, ValueError, AttributeError, IndexError) as error:
        cause = first_line(error)
    notify(f"The blocks of {type(plain.model).__name__} cannot share one pass ({cause}): sampling them one by one.")
    return None

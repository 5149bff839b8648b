"""One step's losses and gradients for many chains, within a memory budget."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils._pytree import tree_map_only

from unlearn_lab.errors import UserError
from unlearn_lab.models.blocks import hidden_of, stack_name, with_hidden
from unlearn_lab.models.objective import Loss, Objective
from unlearn_lab.models.rows import Batch
from unlearn_lab.models.speedups import shadow

T = TypeVar("T")


@dataclass(frozen=True)
class Target:
    """Parameters that are sampled together. `block` counts from zero, and is set if they are all in that block."""

    label: str
    names: tuple[str, ...]
    block: int | None = None


@dataclass(eq=False)
class Chain:
    target: Target
    sign: int
    weights: dict[str, Tensor]
    squares: dict[str, Tensor] = field(default_factory=dict)  # RMSprop's running mean of squared gradients


class Walk:
    """The chains of many blocks in one forward pass of the model, stacked along the batch.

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
        """[chains, rows], for chains in the order of their blocks, on the batch that `baseline` last saw."""
        return self._run(chains, batch).view(len(chains), -1)

    def _run(self, chains: Sequence[Chain], batch: Batch) -> Tensor:
        for fork in self.forks:
            fork.chains = chains
        return self.loss(self.model, batch)


class _Fork(nn.Module):
    def __init__(self, block: nn.Module, index: int, prefix: str) -> None:
        super().__init__()
        self.block, self.index, self.prefix = block, index, prefix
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
        if below := sum(chain.target.block < self.index for chain in self.chains if chain.target.block is not None):
            tiled_args, tiled_kwargs = tree_map_only(Tensor, partial(self._tile, below), (args, kwargs))
            outputs.append(self.block(hidden, *tiled_args, **tiled_kwargs))
        for chain in self.chains:
            if chain.target.block == self.index:
                weights = {name.removeprefix(self.prefix): weight for name, weight in chain.weights.items()}
                outputs.append(functional_call(self.block, weights, (self.clean, *args), kwargs, tie_weights=False))
        if not outputs:
            return self.clean_output
        return with_hidden(self.clean_output, torch.cat([hidden_of(output) for output in outputs]))

    def _tile(self, copies: int, argument: Tensor) -> Tensor:
        """Masks have a row for each row of the batch. Whatever has one row for all is left to broadcast."""
        per_row = argument.ndim > 1 and len(argument) == len(self.clean) > 1
        return torch.cat([argument] * copies) if per_row else argument


def saved_bytes(objective: Objective, names: Sequence[str], batch: Batch) -> int:
    """The memory that autograd keeps for one chain on this batch, apart from the weights."""
    parameters = dict(objective.model.named_parameters())
    kept: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        losses = objective.at({name: parameters[name].detach().requires_grad_() for name in names}, batch)
    if not losses.requires_grad:
        raise UserError("The loss does not depend on the sampled parameters. It must use the model that it is passed.")
    weights = {parameter.untyped_storage().data_ptr() for parameter in parameters.values()}
    return sum(size for pointer, size in kept.items() if pointer not in weights)


def pack(items: Sequence[T], cost: Callable[[T], float], budget: float) -> list[list[T]]:
    """Consecutive groups that each cost at most `budget`, or hold one item."""
    groups: list[list[T]] = []
    spent = 0.0
    for item in items:
        if not groups or spent + cost(item) > budget:
            groups.append([])
            spent = 0.0
        groups[-1].append(item)
        spent += cost(item)
    return groups

"""Computes one step's losses and gradients for many sampling chains, within a memory budget."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils._pytree import tree_map_only

from unlearn_lab.errors import UserError
from unlearn_lab.models.blocks import hidden_of, stack_name, with_hidden
from unlearn_lab.models.objective import Loss, Objective
from unlearn_lab.models.rows import Batch, Rows
from unlearn_lab.models.speedups import shadow

T = TypeVar("T")
_BACKWARD_ALLOWANCE = 1.5  # a pass's peak memory, as a multiple of what its forward half keeps


@dataclass(frozen=True)
class Target:
    """A target is a set of parameters that are sampled together.

    `block` counts from zero, and is set only if the parameters are used in that block alone.
    """

    label: str
    names: tuple[str, ...]
    block: int | None = None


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


class Walk:
    """A walk runs the chains of many blocks in one forward pass of the model, stacked along the batch.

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
        """Repeat an argument that has an entry for each row, such as a mask. Any other is left to broadcast."""
        per_row = argument.ndim > 1 and len(argument) == len(self.clean) > 1
        return torch.cat([argument] * copies) if per_row else argument


@dataclass(frozen=True)
class Passes:
    """Runs the chains' forward and backward passes on batches of `rows`. With no `walk`, each chain runs alone."""

    objective: Objective
    rows: Rows
    walk: Walk | None = None
    bf16: bool = False

    @property
    def device(self) -> torch.device:
        return next(self.objective.parameters()).device

    def autocast(self) -> torch.autocast:
        # Autocast caches each weight's cast copy, which would be stale once a chain has updated the weight in place.
        return torch.autocast(self.device.type, torch.bfloat16, self.bf16, cache_enabled=False)

    def row_bytes(self, targets: Sequence[Target]) -> float:
        """Estimate the memory of a pass for one chain and one row, by running the longest row."""
        longest = int(self.rows.columns["attention_mask"].sum(1).argmax()) if self.rows.text else 0
        batch = self.rows.batch([longest], self.device)
        with torch.no_grad(), self.autocast():
            self.objective(batch)  # the baseline comes first, as in every step
        with self.autocast():
            kept = saved_bytes(self.objective, [name for target in targets for name in target.names], batch)
        return _BACKWARD_ALLOWANCE * max(kept, 1)

    def mean_losses(self, chains: Sequence[Chain], index: np.ndarray, room: float) -> Tensor:
        """Return the mean loss on the rows `index`: first at the unmoved weights, then for each chain.

        Each chain's gradient is added to its weights' `grad`. `room` is how many rows fit in one pass. Where a chain
        holds several stacked sets of weights, `index` is [sets, rows], and each loss is [sets].
        """
        *stack, size = index.shape
        pieces = np.array_split(index, min(math.ceil(index.size / max(int(room), 1)), size), axis=-1)
        batches = ((self.rows.batch(piece.ravel(), self.device), room / piece.size) for piece in pieces)
        return torch.stack([self._sums(chains, *batch, stack, size) for batch in batches]).sum(0) / size

    def _sums(self, chains: Sequence[Chain], batch: Batch, room: float, stack: Sequence[int], size: int) -> Tensor:
        walk = self.walk
        stacked = [chain for chain in chains if walk and chain.target.block is not None]
        sums: dict[Chain, Tensor] = {}

        def finish(group: Sequence[Chain], losses: Tensor) -> None:
            if losses.requires_grad:
                (losses.sum() / size).backward()
            sums.update(zip(group, losses.detach().double().view(len(group), *stack, -1).sum(-1), strict=True))

        with torch.no_grad(), self.autocast():
            baseline = walk.baseline(batch) if walk and stacked else self.objective(batch)
        if walk:
            depth = len(walk.forks) + 1  # the head counts as one more block
            kinds = ([chain for chain in stacked if chain.wants_gradient == wanted] for wanted in (True, False))
            for group in (
                some for kind in kinds for some in pack(kind, lambda c: 1 - (c.target.block or 0) / depth, room)
            ):
                with self.autocast():
                    losses = walk.losses(group, batch)
                finish(group, losses)
        for chain in chains:
            if chain not in sums:
                with self.autocast():
                    losses = self.objective.at(chain.weights, batch)
                finish([chain], losses[None])
        return torch.stack([baseline.double().view(*stack, -1).sum(-1), *(sums[chain] for chain in chains)])


def saved_bytes(objective: Objective, names: Sequence[str], batch: Batch) -> int:
    """Measure the memory that autograd keeps for one chain on this batch, apart from the weights."""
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
    """Split the items into consecutive groups that each cost at most `budget`, or hold a single item."""
    groups: list[list[T]] = []
    spent = 0.0
    for item in items:
        if not groups or spent + cost(item) > budget:
            groups.append([])
            spent = 0.0
        groups[-1].append(item)
        spent += cost(item)
    return groups

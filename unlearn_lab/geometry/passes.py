"""Computes one step's losses and gradients for many sampling chains, within a memory budget."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from unlearn_lab.curvature.objective import Objective
from unlearn_lab.errors import UserError
from unlearn_lab.geometry.shared_forward import Chain, SharedForward, Target
from unlearn_lab.models.limits import saved_sizes
from unlearn_lab.models.precision import exact
from unlearn_lab.models.rows import Batch, Rows

T = TypeVar("T")
_BACKWARD_ALLOWANCE = 1.5  # a pass's peak memory, as a multiple of what its forward half keeps


@dataclass(frozen=True)
class Passes:
    """Runs the chains' forward and backward passes on batches of `rows`. Without `shared`, each chain runs alone."""

    objective: Objective
    rows: Rows
    shared: SharedForward | None = None
    bf16: bool = False
    _last: list[tuple[Batch, Tensor]] = field(default_factory=list, init=False)  # the last batch, with its baseline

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

    def mean_losses(self, chains: Sequence[Chain], index: np.ndarray, room: float, again: bool = False) -> Tensor:
        """Return the mean loss on the rows `index`: first at the unmoved weights, then for each chain.

        Each chain's gradient is added to its weights' `grad`. `room` is how many rows fit in one pass. Where a chain
        holds several stacked sets of weights, `index` is [sets, rows], and each loss is [sets]. If the rows are
        those of the last call `again`, the pass at the unmoved weights is not repeated.
        """
        *stack, size = index.shape
        pieces = np.array_split(index, min(math.ceil(index.size / max(int(room), 1)), size), axis=-1)
        batches = (
            (
                self._last[0][0] if again and not pieces[1:] else self.rows.batch(piece.ravel(), self.device),
                room / piece.size,
            )
            for piece in pieces
        )
        return torch.stack([self._sums(chains, *batch, stack, size) for batch in batches]).sum(0) / size

    def _sums(self, chains: Sequence[Chain], batch: Batch, room: float, stack: Sequence[int], size: int) -> Tensor:
        shared = self.shared
        stacked = [chain for chain in chains if shared and chain.target.block is not None]
        sums: dict[Chain, Tensor] = {}

        def finish(group: Sequence[Chain], losses: Tensor) -> None:
            if losses.requires_grad:
                (losses.sum() / size).backward()
            sums.update(zip(group, exact(losses.detach()).view(len(group), *stack, -1).sum(-1), strict=True))

        if not self._last or self._last[0][0] is not batch:
            with torch.no_grad(), self.autocast():
                self._last[:] = [(batch, shared.baseline(batch) if shared and stacked else self.objective(batch))]
        baseline = self._last[0][1]
        if shared:
            depth = len(shared.forks) + 1  # the head counts as one more block
            kinds = ([chain for chain in stacked if chain.wants_gradient == wanted] for wanted in (True, False))
            for group in (
                some for kind in kinds for some in pack(kind, lambda c: 1 - (c.target.block or 0) / depth, room)
            ):
                with self.autocast():
                    losses = shared.losses(group, batch)
                finish(group, losses)
        for chain in chains:
            if chain not in sums:
                with self.autocast():
                    losses = self.objective.at(chain.weights, batch)
                finish([chain], losses[None])
        return torch.stack([exact(baseline).view(*stack, -1).sum(-1), *(sums[chain] for chain in chains)])


def saved_bytes(objective: Objective, names: Sequence[str], batch: Batch) -> int:
    """Measure the memory that autograd keeps for one chain on this batch, apart from the weights."""
    parameters = dict(objective.model.named_parameters())
    with saved_sizes() as kept:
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

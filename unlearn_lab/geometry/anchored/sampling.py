"""Sets up the chains of the anchored Local Learning Coefficient: their passes, Fisher factors and memory."""

import math
import sys
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import nn

from unlearn_lab.curvature.divergence import Divergence
from unlearn_lab.curvature.ekfac import Fisher, fit_fisher
from unlearn_lab.curvature.objective import Objective
from unlearn_lab.errors import notify
from unlearn_lab.geometry.anchored.chains import run_chains
from unlearn_lab.geometry.anchored.estimate import AnchoredEstimate
from unlearn_lab.geometry.anchored.rows import RowDraws
from unlearn_lab.geometry.anchored.sampler import AnchoredSampler
from unlearn_lab.geometry.anchored.walkers import Walkers
from unlearn_lab.geometry.passes import Passes, pack
from unlearn_lab.geometry.shared_forward import Chain, SharedForward, Target, perturbed, proven_forward
from unlearn_lab.models.fast.modules import shadow
from unlearn_lab.models.fast.stacked import allow_stacks
from unlearn_lab.tasks.task import Task

_WIDEST = 160  # a side of a weight matrix that is wider than this gets only its leading eigenvectors
_MOST_STACKED = 2**20  # up to this many parameters, a target's chains share each pass, to save Python's overhead


class Sampling:
    """Runs the chains of some of these targets. With a `task`, the blocks' chains share their passes if they can."""

    def __init__(
        self, model: nn.Module, targets: Sequence[Target], draws: RowDraws, divergence: Divergence, task: Task | None
    ) -> None:
        self.model, self.targets, self.draws, self.divergence = shadow(model), targets, draws, divergence
        self.sampler = draws.sampler
        objectives = task and (Objective(self.model, task.row_loss), Objective(shadow(model), task.plain().row_loss))
        shares = objectives and proven_forward(*objectives, targets, draws.plain)
        allow_stacks(self.model, [name for target in targets for name in target.names])
        # The pass that `proven_forward` checked cannot be reused: it has another loss, and takes no stacked weights.
        shared = SharedForward(self.model, divergence) if shares else None
        self.passes = Passes(Objective(self.model, divergence), draws.rows, shared)
        self.stacked = max(self._size(target) for target in targets) <= _MOST_STACKED and self._can_stack()
        self._fitted: tuple[Sequence[Target], Fisher] | None = None

    def estimates(
        self, some: Sequence[Target], localization: float, sampler: AnchoredSampler
    ) -> Iterator[tuple[Target, AnchoredEstimate]]:
        centre, budget = dict(self.model.named_parameters()), self.sampler.memory_gb * 2**30
        if (least := max(map(self._bytes, some)) + (row_bytes := self.passes.row_bytes(some))) > budget:
            notify(
                f"One block's chains take {least / 2**30:.2g} GB, so they exceed memory_gb={self.sampler.memory_gb}."
            )
        for group in pack(self.targets, self._bytes, 0.75 * budget):
            if chosen := [target for target in group if target in some]:
                fisher, room = self._fisher(group), (budget - sum(map(self._bytes, chosen))) / row_bytes
                walkers = [Walkers(t, fisher.of(t.pieces), centre, self.draws, sampler, localization) for t in chosen]
                yield from run_chains(self.passes, self._rounding, walkers, self.draws, self.stacked, room)
                del walkers, fisher

    def _fisher(self, group: Sequence[Target]) -> Fisher:
        """Fit the group's Fisher matrix, or return the last one if that is the group's, as at the next localization."""
        if self._fitted is None or self._fitted[0] != group:
            self._fitted, pieces = None, [*dict.fromkeys(piece for target in group for piece in target.pieces)]
            probe, batches = self.divergence.probe, self.draws.factor_batches(self.passes.device)
            self._fitted = group, fit_fisher(self.model, pieces, probe, batches, self.sampler.seed, _WIDEST)
        return self._fitted[1]

    @cached_property
    @torch.no_grad()
    def _rounding(self) -> float:
        """Return the rounding error of the mean divergence, which no number of steps averages away."""
        if not self.draws.reads_all(1):
            return self.divergence.shared_rounding
        self.divergence(self.model, self.draws.rows.batch(self.draws.batch(), self.passes.device))
        return math.hypot(self.divergence.shared_rounding, self.divergence.own_rounding)

    @torch.no_grad()
    def _can_stack(self) -> bool:
        """Check that two sets of weights in one pass give the divergences that each gives in a pass of its own."""
        targets = [*{target.names: target for target in self.targets}.values()]
        names = [name for target in targets for name in target.names]
        centre, index = dict(self.model.named_parameters()), np.array([[0], [len(self.draws.rows) - 1]])
        stacks = {n: torch.stack([perturbed(centre[n], 1.2), perturbed(centre[n], 0.8)]) for n in names}

        def divergences(sets: int | slice) -> torch.Tensor:
            chains = [Chain(target, 1, {name: stacks[name][sets] for name in target.names}) for target in targets]
            return self.passes.mean_losses(chains, index[sets], sys.maxsize)

        try:
            together = divergences(slice(None))
        except (RuntimeError, TypeError, ValueError, AttributeError, IndexError, AssertionError):
            return False
        return torch.allclose(together, torch.stack([divergences(0), divergences(1)], 1), rtol=1e-3, atol=1e-5)

    def _size(self, target: Target) -> int:
        return sum(self.model.get_parameter(name).numel() for name in target.names)

    def _bytes(self, target: Target) -> float:
        return chain_bytes(self._size(target), self.sampler.chains, self.stacked)


def chain_bytes(parameters: int, chains: int, stacked: bool = False) -> int:
    """Estimate what a target's chains hold: factors, scales, positions, momenta and a pass's weights."""
    return 4 * parameters * (5 + 2 * chains + 4 * (chains if stacked else 1))

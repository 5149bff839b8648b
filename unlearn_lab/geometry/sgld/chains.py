"""The fast sampling engine: it runs stochastic gradient Langevin dynamics (SGLD) for many targets at once."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from unlearn_lab.errors import notify
from unlearn_lab.geometry.passes import Passes, pack
from unlearn_lab.geometry.sgld.sampler import Sampler
from unlearn_lab.geometry.shared_forward import Chain, Target
from unlearn_lab.models.precision import exact

RMSPROP_DECAY, RMSPROP_FLOOR = 0.99, 0.1  # devinterp's defaults

Progress = Callable[[float], None]  # is called with the share of the work that was finished since the last call


@dataclass(frozen=True, kw_only=True)
class Problem(Passes):
    """A problem is all that an engine needs to sample. `batches` holds row numbers, as [units, steps, batch]."""

    batches: np.ndarray
    targets: Sequence[Target]
    sampler: Sampler

    def noise_source(self, unit: int, name: str) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(self.sampler.noise_seed(unit, name))


def sample(problem: Problem, progress: Progress) -> tuple[np.ndarray, np.ndarray]:
    """Run all chains, and return the losses at each step.

    The first array is the baseline's, at the unmoved weights: [units, steps]. The second is the chains': [targets,
    signs, units, steps]. `Sampler` explains units and signs.
    """
    sampler = problem.sampler
    centre = dict(problem.objective.model.named_parameters())
    wanted = [(target, sign) for target in problem.targets for sign in sampler.all_signs]
    copies = 2 if sampler.preconditioner == "none" else 3  # weights, gradients, and RMSprop's squared gradients

    def weight_bytes(chain: tuple[Target, int]) -> float:
        return copies * sum(centre[name].nbytes for name in chain[0].names)

    budget = sampler.memory_gb * 2**30
    row_bytes = problem.row_bytes(problem.targets)
    if (least := max(map(weight_bytes, wanted)) + row_bytes) > budget:
        notify(f"One chain on one row takes {least / 2**30:.2g} GB, so sampling exceeds memory_gb={sampler.memory_gb}.")
    baseline = np.empty((sampler.units, sampler.steps))
    traces = []
    for group in pack(wanted, weight_bytes, budget / 2):
        room = (budget - sum(map(weight_bytes, group))) / row_bytes
        losses = exact(torch.zeros(1 + len(group), sampler.units, sampler.steps, device=problem.device))
        for unit in range(sampler.units):
            for step, at_step in enumerate(_run_unit(problem, unit, group, room)):
                losses[:, unit, step] = at_step
                progress(len(group) / (len(wanted) * baseline.size))
        baseline, *found = losses.cpu().numpy()
        traces += found
    return baseline, np.reshape(traces, (len(problem.targets), -1, *baseline.shape))


def _run_unit(problem: Problem, unit: int, wanted: Sequence[tuple[Target, int]], room: float) -> Iterator[Tensor]:
    """Yield the baseline's and the chains' losses at each step. `room` is how many rows fit in one pass."""
    centre = dict(problem.objective.model.named_parameters())
    chains = [
        Chain(target, sign, {name: centre[name].detach().clone().requires_grad_() for name in target.names})
        for target, sign in wanted
    ]
    movers: dict[str, list[Chain]] = {}
    for chain in chains:
        for name in chain.weights:
            movers.setdefault(name, []).append(chain)
    sources = {name: problem.noise_source(unit, name) for name in movers}
    for step, index in enumerate(problem.batches[unit], start=1):
        goes_on = step < problem.sampler.steps
        with torch.set_grad_enabled(goes_on):
            losses = problem.mean_losses(chains, index, room)
        yield losses
        if goes_on:
            for name, sharing in movers.items():
                _move(problem.sampler, name, centre[name], sharing, sources[name])


@torch.no_grad()
def _move(sampler: Sampler, name: str, centre: Tensor, chains: Sequence[Chain], source: torch.Generator) -> None:
    """Take one SGLD step for one parameter, in each chain that samples it. The chains share one draw of noise."""
    noise = torch.empty_like(centre).normal_(generator=source)
    half, spread = sampler.step_size / 2, math.sqrt(sampler.step_size)
    for chain in chains:
        weight = chain.weights[name]
        if (gradient := weight.grad) is None:
            continue  # the loss does not use this parameter
        if sampler.preconditioner == "rmsprop":
            square = chain.squares.setdefault(name, torch.zeros_like(weight))
            square.mul_(RMSPROP_DECAY).addcmul_(gradient, gradient, value=1 - RMSPROP_DECAY)
            scale = square.sqrt().add_(RMSPROP_FLOOR).reciprocal_()
            drift = gradient.mul_(sampler.n_beta).add_(weight - centre, alpha=sampler.localization)
            weight.addcmul_(scale, drift, value=-half).addcmul_(scale.sqrt_(), noise, value=chain.sign * spread)
        else:
            weight.lerp_(centre, half * sampler.localization).add_(gradient, alpha=-half * sampler.n_beta)
            if chain.sign:
                weight.add_(noise, alpha=chain.sign * spread)
        gradient.zero_()

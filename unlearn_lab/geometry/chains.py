"""The fast engine: SGLD for many targets at once."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from unlearn_lab.errors import notify
from unlearn_lab.geometry.passes import Chain, Target, Walk, pack, saved_bytes
from unlearn_lab.geometry.sampler import Sampler
from unlearn_lab.models.objective import Objective
from unlearn_lab.models.rows import Batch, Rows

RMSPROP_DECAY, RMSPROP_FLOOR = 0.99, 0.1  # devinterp's defaults
_BACKWARD_ALLOWANCE = 1.5  # peak memory of a pass, over what its forward half keeps

Progress = Callable[[float], None]  # told each finished share of the work


@dataclass(frozen=True)
class Problem:
    """What an engine samples. `batches` is [units, steps, batch] into `rows`."""

    objective: Objective
    rows: Rows
    batches: np.ndarray
    targets: Sequence[Target]
    sampler: Sampler
    walk: Walk | None = None

    @property
    def device(self) -> torch.device:
        return next(self.objective.parameters()).device

    def autocast(self) -> torch.autocast:
        # The cache of cast weights goes by tensor, and would outlive a chain's update.
        return torch.autocast(self.device.type, torch.bfloat16, self.sampler.precision == "bf16", cache_enabled=False)

    def noise_source(self, unit: int, name: str) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(self.sampler.noise_seed(unit, name))


def sample(problem: Problem, progress: Progress) -> tuple[np.ndarray, np.ndarray]:
    """Losses at each step: the baseline's [units, steps], and the chains' [targets, signs, units, steps]."""
    sampler = problem.sampler
    centre = dict(problem.objective.model.named_parameters())
    wanted = [(target, sign) for target in problem.targets for sign in sampler.all_signs]
    copies = 2 if sampler.preconditioner == "none" else 3  # weights, gradients, squares

    def weight_bytes(chain: tuple[Target, int]) -> float:
        return copies * sum(centre[name].nbytes for name in chain[0].names)

    budget = sampler.memory_gb * 2**30
    row_bytes = _row_bytes(problem)
    if (least := max(map(weight_bytes, wanted)) + row_bytes) > budget:
        notify(f"One chain on one row takes {least / 2**30:.2g} GB, so sampling exceeds memory_gb={sampler.memory_gb}.")
    baseline = np.empty((sampler.units, sampler.steps))
    traces = []
    for group in pack(wanted, weight_bytes, budget / 2):
        room = (budget - sum(map(weight_bytes, group))) / row_bytes
        losses = torch.empty(1 + len(group), sampler.units, sampler.steps, dtype=torch.float64, device=problem.device)
        for unit in range(sampler.units):
            for step, at_step in enumerate(_run_unit(problem, unit, group, room)):
                losses[:, unit, step] = at_step
                progress(len(group) / (len(wanted) * baseline.size))
        baseline, *found = losses.cpu().numpy()
        traces += found
    return baseline, np.reshape(traces, (len(problem.targets), -1, *baseline.shape))


def _row_bytes(problem: Problem) -> float:
    """The memory of a pass for one chain and one row, measured on the longest row."""
    rows = problem.rows
    longest = int(rows.columns["attention_mask"].sum(1).argmax()) if rows.text else 0
    names = [name for target in problem.targets for name in target.names]
    with problem.autocast():
        kept = saved_bytes(problem.objective, names, rows.batch([longest], problem.device))
    return _BACKWARD_ALLOWANCE * max(kept, 1)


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
    size = problem.batches.shape[2]
    pieces = math.ceil(size / max(int(room), 1))
    for step, index in enumerate(problem.batches[unit], start=1):
        goes_on = step < problem.sampler.steps
        totals = []
        with torch.set_grad_enabled(goes_on):
            for piece in np.array_split(index, pieces):
                batch = problem.rows.batch(piece, problem.device)
                totals.append(_losses(problem, chains, batch, room / len(piece)))
        yield torch.stack(totals).sum(0) / size
        if goes_on:
            for name, sharing in movers.items():
                _move(problem.sampler, name, centre[name], sharing, sources[name])


def _losses(problem: Problem, chains: Sequence[Chain], batch: Batch, room: float) -> Tensor:
    """The baseline's and each chain's summed loss; their gradients are added up. `room` chains fit in one pass."""
    walk = problem.walk
    stacked = [chain for chain in chains if walk and chain.target.block is not None]
    sums: dict[Chain, Tensor] = {}

    def finish(group: Sequence[Chain], losses: Tensor) -> None:
        if losses.requires_grad:
            (losses.sum() / problem.batches.shape[2]).backward()
        sums.update(zip(group, losses.detach().double().sum(1), strict=True))

    with torch.no_grad(), problem.autocast():
        baseline = walk.baseline(batch) if walk and stacked else problem.objective(batch)
    if walk:
        depth = len(walk.forks) + 1  # the head counts as one more block
        for group in pack(stacked, lambda chain: 1 - (chain.target.block or 0) / depth, room):
            with problem.autocast():
                losses = walk.losses(group, batch)
            finish(group, losses)
    for chain in chains:
        if chain not in sums:
            with problem.autocast():
                losses = problem.objective.at(chain.weights, batch)
            finish([chain], losses[None])
    return torch.stack([baseline.double().sum(), *(sums[chain] for chain in chains)])


@torch.no_grad()
def _move(sampler: Sampler, name: str, centre: Tensor, chains: Sequence[Chain], source: torch.Generator) -> None:
    """One SGLD step of one parameter, in each chain that samples it. They share one draw of noise."""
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

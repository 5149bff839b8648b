"""Runs the sampling chains of the anchored Local Learning Coefficient for many targets together, in rounds of steps.

Within a round nothing is read back from the device. After each round, a target whose step was too long goes on with a
shorter one and a new burn-in, and a target whose estimate is precise enough stops.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from unlearn_lab import seeds
from unlearn_lab.geometry.anchored.estimate import AnchoredEstimate
from unlearn_lab.geometry.anchored.sampler import AnchoredSampler
from unlearn_lab.geometry.anchored.walkers import Some, Walkers
from unlearn_lab.geometry.passes import Passes
from unlearn_lab.geometry.shared_forward import Chain, Target

# The first two are numbers of steps. A later round is `_GROWTH` times as long as all the rounds before it.
_FIRST_ROUND, _SHORTEST_ROUND, _GROWTH = 6, 3, 0.2


def run_chains(
    passes: Passes,
    rounding: float,
    group: Sequence[Walkers],
    draw_rows: Callable[..., np.ndarray] | None,
    stacked: bool,
    room: float,
) -> Iterator[tuple[Target, AnchoredEstimate]]:
    """Yield each target with its estimate as soon as its chains end.

    Batches and noise depend on the seed, the chain and the step alone. `draw_rows` gives a batch's row numbers; without
    it, each step reads all rows. If `stacked`, a target's chains share one pass. `room` is how many rows fit in a pass,
    and `rounding` is the rounding error of the mean divergence.
    """
    sampler, active = group[0].sampler, list(group)
    turns: Sequence[Some] = [slice(None)] if stacked else range(sampler.chains)
    numbers = np.arange(sampler.chains)

    def noises(some: Sequence[Walkers], chains: Some, purpose: object) -> list[Tensor]:
        like = {len(walkers.scale): walkers.scale for walkers in some}  # blocks of one size share their noise
        drawn = {size: x.new_empty(*numbers[chains].shape, size) for size, x in like.items()}
        for size, noise in drawn.items():
            for chain, own in zip(np.ravel(numbers[chains]), noise.view(-1, size), strict=True):
                source = torch.Generator(own.device).manual_seed(seeds.derive(sampler.seed, "noise", chain, purpose))
                own.normal_(generator=source)
        return [drawn[len(walkers.scale)] for walkers in some]

    def divergences(weights: Sequence[Chain], chains: Some, *purpose: object) -> Tensor:
        everything = np.arange(len(passes.rows))
        index = [draw_rows(chain, *purpose) if draw_rows else everything for chain in np.ravel(numbers[chains])]
        return passes.mean_losses(weights, np.reshape(index, (*numbers[chains].shape, -1)), room)[1:]

    def take_step(chains: Some, step: int, with_echo: bool) -> None:
        stack, drawn = numbers[chains].shape, noises(active, chains, step)
        weights = {walkers: walkers.weights(chains, noise) for walkers, noise in zip(active, drawn, strict=True)}
        values = divergences([*weights.values()], chains, step)
        forces = {walkers: walkers.force(own, stack) for walkers, own in weights.items()}
        if echoing := [walkers for walkers in active if with_echo and walkers.echoing]:
            divergences([weights[walkers] for walkers in echoing], chains, step, "echo")
        for walkers in echoing:
            a, b = forces[walkers], walkers.force(weights[walkers], stack)
            assert a is not None and b is not None
            walkers.echoes.append(torch.stack([(a * b).sum(), (a * a + b * b).sum() / 2]))
        for walkers, value, noise in zip(active, values, drawn, strict=True):
            walkers.advance(chains, value, forces[walkers], noise)

    done = 0
    while active:
        end = min(max(done + _SHORTEST_ROUND, int(done * (1 + _GROWTH)), _FIRST_ROUND), sampler.max_steps)
        starting = [walkers for walkers in active if walkers.state is None and not walkers.independent]
        for walkers, *state in zip(starting, *(noises(starting, slice(None), p) for p in "zp"), strict=True):
            walkers.state = torch.stack(state)
        for walkers in active:
            walkers.steps += [walkers.step] * (end - done)
        for step, chains in itertools.product(range(done, end), turns):
            take_step(chains, step, with_echo=step == end - 1 and draw_rows is not None)
        done = end
        for walkers in list(active):
            found = walkers.estimate(rounding)
            if _is_final(found, sampler) or done == sampler.max_steps:
                active.remove(walkers)
                yield walkers.target, found if done < sampler.max_steps else walkers.outcome(found)
            else:
                walkers.adjust(found)


def _is_final(estimate: AnchoredEstimate, sampler: AnchoredSampler) -> bool:
    if not np.isfinite(estimate.quadratic):  # the checkpoint's own predictions are not finite, so no step can help
        return True
    enough = estimate.draws.shape[1] >= sampler.draws and estimate.within(sampler.precision)
    return enough and estimate.health in ("ok", "nonlocal") and estimate.strain <= 1

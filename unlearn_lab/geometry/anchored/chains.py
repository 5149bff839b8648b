"""Runs the sampling chains of the anchored Local Learning Coefficient for many targets together, in rounds of steps.

Within a round nothing is read back from the device. After each round, each target's step and batches are fitted to
what its chains have met, and a target whose estimate is precise enough stops.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from unlearn_lab import seeds
from unlearn_lab.geometry.anchored.estimate import AnchoredEstimate
from unlearn_lab.geometry.anchored.rows import RowDraws
from unlearn_lab.geometry.anchored.sampler import AnchoredSampler
from unlearn_lab.geometry.anchored.walkers import Some, Walkers
from unlearn_lab.geometry.passes import Passes
from unlearn_lab.geometry.shared_forward import Target

# A round has at least this many steps, or `_GROWTH` times as many as all the rounds before it.
_SHORTEST_ROUND, _GROWTH = 3, 0.15


def run_chains(
    passes: Passes,
    rounding: float,
    group: Sequence[Walkers],
    draws: RowDraws,
    stacked: bool,
    room: float,
) -> Iterator[tuple[Target, AnchoredEstimate]]:
    """Yield each target with its estimate as soon as its chains end.

    Batches and noise depend on the seed, the chain and the step alone. If `stacked`, a target's chains share one pass.
    `room` is how many rows fit in a pass, and `rounding` is the rounding error of the mean divergence.
    """
    sampler, active, steps = group[0].sampler, list(group), group[0].sampler.max_steps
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

    def take_step(some: Sequence[Walkers], chains: Some, step: int, with_echo: bool, again: bool) -> None:
        stack, drawn = numbers[chains].shape, noises(some, chains, step)

        def divergences(each: Sequence[Walkers], *purpose: object) -> Tensor:
            index = [draws.batch(chain, step, *purpose, times=some[0].times) for chain in np.ravel(numbers[chains])]
            return passes.mean_losses([weights[one] for one in each], np.reshape(index, (*stack, -1)), room, again)[1:]

        weights = {walkers: walkers.weights(chains) for walkers in some}
        values = divergences(some)
        forces = {walkers: walkers.force(own, stack) for walkers, own in weights.items()}
        if echoing := [walkers for walkers in some if with_echo and walkers.echoing]:
            divergences(echoing, "echo")
        for walkers in echoing:
            a, b = forces[walkers], walkers.force(weights[walkers], stack)
            walkers.echoes.append(torch.stack([(a * b).sum(), (a * a + b * b).sum() / 2]))
        for walkers, value, noise in zip(some, values, drawn, strict=True):
            walkers.advance(chains, value, forces[walkers], noise)

    for walkers, *state in zip(active, *(noises(active, slice(None), part) for part in "zp"), strict=True):
        walkers.start(*state)
    done = 0
    while active:
        end = min(max(done + _SHORTEST_ROUND, int(done * (1 + _GROWTH))), steps)
        for walkers in active:
            walkers.steps += [walkers.step] * (end - done)
        for size in {draws.reads_all(one.times) or -one.times for one in active}:
            some = [one for one in active if (draws.reads_all(one.times) or -one.times) == size]
            for turn, (step, chains) in enumerate(itertools.product(range(done, end), turns)):
                take_step(some, chains, step, with_echo=step == end - 1 and size < 0, again=turn > 0 and size > 0)
        done = end
        for walkers in list(active):
            found = walkers.estimate(rounding)
            if _is_final(found, sampler) or done == steps:
                active.remove(walkers)
                yield walkers.target, found if done < steps else walkers.outcome(found)
            else:
                walkers.adjust(found)


def _is_final(estimate: AnchoredEstimate, sampler: AnchoredSampler) -> bool:
    if not np.isfinite(estimate.quadratic):  # the checkpoint's own predictions are not finite, so no step can help
        return True
    enough = estimate.draws.shape[1] >= sampler.draws and estimate.within(sampler.precision)
    return enough and estimate.health in ("ok", "nonlocal") and estimate.strain <= 1

"""Preconditioned Langevin chains on the anchored posterior, `exp(-n_beta K(w) - localization |w - w*|^2 / 2)`.

With F the Fisher matrix by EK-FAC, the weights are `w = w* + S z` for `S = (n_beta F + localization)^(-1/2)`. If K were
the quadratic that F gives, z would be standard normal. The chain has momentum, and takes BAOAB steps (Leimkuhler and
Matthews 2013). Those sample any Gaussian exactly at any stable step, so an error in F costs time and no accuracy.

The chains run in rounds. Within a round nothing is read back from the device. After each, a target whose step was too
long goes on with a shorter one and a new burn-in, and a target whose estimate is precise enough stops.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vecdot

from unlearn_lab import seeds
from unlearn_lab.geometry.anchored_estimate import AnchoredEstimate
from unlearn_lab.geometry.anchored_sampler import AnchoredSampler
from unlearn_lab.geometry.passes import Chain, Passes, Target
from unlearn_lab.models.divergence import Divergence
from unlearn_lab.models.ekfac import Fisher

Some = int | slice  # one chain, or all of them as a stack
FIRST_STEP, FIRST_FRICTION, LEAST_FRICTION = 1.0, 1.5, 0.05
_FIRST_ROUND, _SHORTEST_ROUND, _GROWTH = 5, 4, 0.25  # in steps; a later round adds this share of the steps so far
_MARGIN, _SHARPEST_CUT = 0.75, 4.0  # a new step is this share of the longest allowed, but not too far below the old one
_GENTLE = 0.5  # a curvature that any step bears, whatever share of it is noise
_EXPLODED = 2.0  # a strain at which the chains start again from the checkpoint


def quadratic_llc(eigenvalues: Tensor, n_beta: float, localization: float) -> float:
    """`sum(n_beta h / (n_beta h + localization)) / 2` over the Fisher matrix's eigenvalues h."""
    return float((eigenvalues / (eigenvalues + localization / n_beta)).sum()) / 2


class Walkers:
    """The chains of one target. Their positions and momenta are flat vectors in the Fisher matrix's eigenbasis."""

    def __init__(
        self,
        target: Target,
        fisher: Fisher,
        centre: Mapping[str, Tensor],
        sampler: AnchoredSampler,
        localization: float,
    ) -> None:
        self.target, self.fisher, self.centre, self.sampler, self.localization = (
            target,
            fisher,
            centre,
            sampler,
            localization,
        )
        stiffness = sampler.n_beta * fisher.eigenvalues
        self.scale, self.share = (stiffness + localization).rsqrt(), stiffness / (stiffness + localization)
        self.gain = sampler.n_beta * self.scale
        self.slack = localization * self.scale.square()  # 1 - share, without its rounding
        self.quadratic = float(self.share.sum()) / 2
        self.position, self.momentum = (stiffness.new_zeros(sampler.chains, len(stiffness)) for _ in range(2))
        self.step = self.ceiling = FIRST_STEP
        self.friction = FIRST_FRICTION
        self.steps: list[float] = []
        self.draws: list[Tensor] = []
        self.echoes: list[Tensor] = []
        self.echoing = True
        self.longest: AnchoredEstimate | None = None  # of those whose step was bearable at the time

    def weights(self, chains: Some) -> Chain:
        moves = self.fisher.restore(self.scale * self.position[chains])
        return Chain(self.target, 1, {name: (self.centre[name] + move).requires_grad_() for name, move in moves})

    def force(self, chain: Chain, stack: Sequence[int]) -> Tensor:
        """The gradient of `n_beta * K` in z. It takes the gradients off the chain's weights."""
        gradients = {name: torch.zeros_like(w) if w.grad is None else w.grad for name, w in chain.weights.items()}
        for weight in chain.weights.values():
            weight.grad = None
        return self.fisher.rotate(gradients, stack).mul_(self.gain)

    def advance(self, chains: Some, divergence: Tensor, force: Tensor, noise: Tensor) -> None:
        z, momentum, kept = self.position[chains], self.momentum[chains], math.exp(-self.friction * self.step)
        pull, square = vecdot(z, force), vecdot(force, force)
        gradient = force.addcmul_(self.slack, z)
        control = (z * gradient) @ self.share / 2 - self.quadratic  # Stein's identity gives it a mean of zero
        energy = self.sampler.n_beta * divergence.to(z.dtype)
        self.draws.append(torch.stack([energy, control, pull, square], -1).view(-1, 4))
        z.add_(momentum.sub_(gradient, alpha=self.step), alpha=self.step / 2)
        z.add_(momentum.mul_(kept).add_(noise, alpha=math.sqrt(1 - kept**2)), alpha=self.step / 2)

    def estimate(self, rounding: float) -> AnchoredEstimate:
        traces = torch.cat(self.draws).view(-1, self.sampler.chains, 4).permute(2, 1, 0).double().cpu().numpy()
        echo = torch.stack(self.echoes, 1).double().cpu().numpy() if self.echoes else np.ones((2, 1))
        energy, control, pull, force = traces
        n_beta, steps = float(self.sampler.n_beta), np.array(self.steps)
        settings = (self.friction, self.quadratic, n_beta, self.localization, n_beta * rounding)
        return AnchoredEstimate(energy, control, pull, force, echo, steps, *settings)

    def outcome(self, last: AnchoredEstimate) -> AnchoredEstimate:
        """When the steps have run out. Chains that have just started again say less than they did before."""
        if last.health != "ok" and self.longest and (last.strain > 1 or self.longest.steps.sum() > last.steps.sum()):
            return replace(self.longest, cut_short=True)
        return last

    def adjust(self, estimate: AnchoredEstimate) -> None:
        """A step that was too long is shortened, and its draws are dropped. One that is far too short grows."""
        strain = max(estimate.strain, _EXPLODED * (estimate.imbalance > 0))
        self.echoing = bool(strain > 1 or estimate.curvature > _GENTLE)
        if strain <= 1 and not (self.longest and self.longest.steps.sum() > estimate.steps.sum()):
            self.longest = estimate
        if strain > 1:
            self.ceiling = self.step * (_MARGIN if strain < _EXPLODED else 0.5)
            self.step /= min(strain / _MARGIN, _SHARPEST_CUT)
            self.draws, self.echoes, self.steps = [], [], []
        elif strain < _MARGIN / 2:
            self.step = min(2 * self.step, self.ceiling)
        if estimate.imbalance < 0 and not self.echoes and strain <= 1:  # the noise of batches needs the friction
            self.friction = max(self.friction / 2, LEAST_FRICTION)
        if strain >= _EXPLODED:
            self.friction = FIRST_FRICTION
            self.position.zero_()
            self.momentum.zero_()


def run_chains(
    passes: Passes,
    divergence: Divergence,
    group: Sequence[Walkers],
    draw_rows: Callable[..., np.ndarray] | None,
    stacked: bool,
    room: float,
) -> Iterator[tuple[Target, AnchoredEstimate]]:
    """Yield each target's estimate as it ends. Batches and noise depend on the seed, the chain and the step alone.

    `draw_rows` gives the batch for a purpose. With none, each step reads all rows. `stacked` chains share a pass.
    """
    sampler, active = group[0].sampler, list(group)
    turns: Sequence[Some] = [slice(None)] if stacked else range(sampler.chains)
    numbers = np.arange(sampler.chains)

    def noises(chains: Some, purpose: object) -> list[Tensor]:
        drawn = {len(w.scale): torch.empty_like(w.position[chains]) for w in active}
        for size, noise in drawn.items():  # blocks of one size share their noise
            for chain, own in zip(np.ravel(numbers[chains]), noise.view(-1, size), strict=True):
                source = torch.Generator(own.device).manual_seed(seeds.derive(sampler.seed, "noise", chain, purpose))
                own.normal_(generator=source)
        return [drawn[len(walkers.scale)] for walkers in active]

    def forces(weights: Sequence[Chain], chains: Some, *purpose: object) -> tuple[Tensor, list[Tensor]]:
        stack, everything = numbers[chains].shape, np.arange(len(passes.rows))
        index = [draw_rows(chain, *purpose) if draw_rows else everything for chain in np.ravel(numbers[chains])]
        values = passes.mean_losses(weights, np.reshape(index, (*stack, -1)), room)[1:]
        return values, [walkers.force(own, stack) for walkers, own in zip(active, weights, strict=True)]

    def take_step(chains: Some, step: int, with_echo: bool) -> None:
        weights = [walkers.weights(chains) for walkers in active]
        values, found = forces(weights, chains, step)
        if with_echo and any(walkers.echoing for walkers in active):
            for walkers, a, b in zip(active, found, forces(weights, chains, step, "echo")[1], strict=True):
                walkers.echoes += [torch.stack([(a * b).sum(), (a * a + b * b).sum() / 2])] * walkers.echoing
        for walkers, value, force, noise in zip(active, values, found, noises(chains, step), strict=True):
            walkers.advance(chains, value, force, noise)

    for chains in turns:
        for walkers, position, momentum in zip(active, noises(chains, "z"), noises(chains, "momentum"), strict=True):
            walkers.position[chains], walkers.momentum[chains] = position, momentum
    done = 0
    while active:
        end = min(max(done + _SHORTEST_ROUND, int(done * (1 + _GROWTH)), _FIRST_ROUND), sampler.max_steps)
        for walkers in active:
            walkers.steps += [walkers.step] * (end - done)
        for step, chains in itertools.product(range(done, end), turns):
            take_step(chains, step, with_echo=step == end - 1 and draw_rows is not None)
        done = end
        for walkers in list(active):
            found_so_far = walkers.estimate(0 if draw_rows else float(divergence.rounding))  # or it is in the spread
            if done == sampler.max_steps or _is_final(found_so_far, sampler):
                active.remove(walkers)
                yield walkers.target, walkers.outcome(found_so_far) if done == sampler.max_steps else found_so_far
            else:
                walkers.adjust(found_so_far)


def _is_final(estimate: AnchoredEstimate, sampler: AnchoredSampler) -> bool:
    enough = estimate.draws.shape[1] >= sampler.draws and estimate.within(sampler.precision)
    return enough and estimate.health in ("ok", "nonlocal") and estimate.strain <= 1

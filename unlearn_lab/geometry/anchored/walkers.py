"""Preconditioned Langevin chains that sample the anchored posterior, `exp(-n_beta K(w) - localization |w - w*|^2 / 2)`.

K is the divergence of the predictions from those of the checkpoint w*. With F the Fisher matrix as `curvature.ekfac`
approximates it, the weights are `w = w* + S z` for `S = (n_beta F + localization)^(-1/2)`. If K were the quadratic that
F gives, z would be standard normal. The chain has momentum, and takes steps of the BAOAB integrator (Leimkuhler and
Matthews 2013). Those sample any Gaussian exactly at any stable step, so an error in F costs time and no accuracy.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vecdot

from unlearn_lab.curvature.ekfac import Fisher
from unlearn_lab.geometry.anchored.estimate import AnchoredEstimate
from unlearn_lab.geometry.anchored.rows import MOST_TIMES, RowDraws
from unlearn_lab.geometry.anchored.sampler import AnchoredSampler
from unlearn_lab.geometry.shared_forward import Chain, Target

Some = int | slice  # one chain, or all of them as a stack
FIRST_STEP, FIRST_FRICTION, LEAST_FRICTION = 1.0, 1.5, 0.05
_MARGIN, _SHARPEST_CUT, _GROWTH = (
    0.8,
    4.0,
    1.5,
)  # a step aims at this share of the longest, and changes by these factors
_GENTLE = 0.25  # a curvature up to this is safe at any step, however much of it is noise, so it needs no second batch
# From the first `AnchoredEstimate.strain` on, the draws are dropped. From the second, the chains start again.
_SPOILT, _EXPLODED = 1.5, 3.0
_LEFT = 200.0  # from this curvature on, the chains have left the region that the Fisher matrix describes
_LONG = 100  # steps, after which an explosion shows that the step must stay shorter
_FAR = 3.0  # above this closed form, K is seldom quadratic, so the chains start at the checkpoint with short steps
_ROWS_FOR_A_NAT = 3  # a batch needs about this many rows for each unit of the value, or its noise limits the step


class Walkers:
    """The chains of one target. Their positions and momenta are flat vectors in the Fisher matrix's eigenbasis."""

    def __init__(
        self,
        target: Target,
        fisher: Fisher,
        centre: Mapping[str, Tensor],
        draws: RowDraws,
        sampler: AnchoredSampler,
        localization: float,
    ) -> None:
        self.target, self.fisher, self.centre, self.sampler, self.rows = target, fisher, centre, sampler, draws
        stiffness, self.localization = self.sampler.n_beta * fisher.eigenvalues, localization
        self.scale, self.share = (stiffness + localization).rsqrt(), stiffness / (stiffness + localization)
        self.quadratic = float(self.share.sum()) / 2
        self.times = 1  # the size of its batches, as a multiple of the usual one
        while self._can_read_more() and draws.batch_rows(self.times) < _ROWS_FOR_A_NAT * self.quadratic:
            self.times *= 2
        self.echoing = True  # whether the gradient on a second batch is wanted at the end of a round
        self.step, self.ceiling = 0.2 if self.quadratic > _FAR else FIRST_STEP / (1 + self.quadratic), FIRST_STEP
        self.friction, self.loosened = FIRST_FRICTION, 1.0
        self.state: Tensor  # [2, chains, parameters]: the positions and the momenta
        self.longest: AnchoredEstimate | None = None  # the longest run so far whose step then seemed short enough
        self.steps: list[float] = []
        self.draws: list[Tensor] = []
        self.echoes: list[Tensor] = []

    def start(self, positions: Tensor, momenta: Tensor) -> None:
        self.state = torch.stack([positions * (self.quadratic <= _FAR), momenta])

    def weights(self, chains: Some) -> Chain:
        moves = self.fisher.restore(self.scale * self.state[0, chains])
        return Chain(self.target, 1, {name: (self.centre[name] + move).requires_grad_() for name, move in moves})

    def force(self, chain: Chain, stack: Sequence[int]) -> Tensor:
        """Return the gradient of `n_beta * K` in z, and clear the weights' gradients."""
        gradients = {name: torch.zeros_like(w) if w.grad is None else w.grad for name, w in chain.weights.items()}
        for weight in chain.weights.values():
            weight.grad = None
        return self.fisher.rotate(gradients, stack).mul_(self.scale).mul_(self.sampler.n_beta)

    def advance(self, chains: Some, divergence: Tensor, force: Tensor, noise: Tensor) -> None:
        """Record a draw at the chains' present positions, then move them by one step."""
        energy, (z, momentum) = self.sampler.n_beta * divergence.to(noise.dtype).to(noise.device), self.state[:, chains]
        pull, square = vecdot(z, force), vecdot(force, force)
        gradient = force.addcmul_(self.scale * z, self.scale, value=self.localization)
        control = (z * gradient) @ self.share / 2 - self.quadratic  # Stein's identity gives it a mean of zero
        self.draws.append(torch.stack([energy, control, pull, square], -1).view(-1, 4))
        kept = math.exp(-self.friction * self.step)
        z.add_(momentum.sub_(gradient, alpha=self.step), alpha=self.step / 2)
        z.add_(momentum.mul_(kept).add_(noise, alpha=math.sqrt(1 - kept**2)), alpha=self.step / 2)

    def estimate(self, rounding: float) -> AnchoredEstimate:
        traces = torch.cat(self.draws).view(-1, self.sampler.chains, 4).permute(2, 1, 0).cpu().double().numpy()
        echo = torch.stack(self.echoes, 1).cpu().double().numpy() if self.echoes else np.ones((2, 1))
        energy, control, pull, force = traces
        n_beta, steps = float(self.sampler.n_beta), np.array(self.steps)
        settings = (self.friction, self.quadratic, n_beta, self.localization, n_beta * rounding)
        return AnchoredEstimate(energy, control, pull, force, echo, steps, *settings)

    def outcome(self, last: AnchoredEstimate) -> AnchoredEstimate:
        """Choose the estimate to report when the steps have run out.

        Chains that have just started again say less than they did before, so an earlier run may be given, as doubted.
        """
        if last.health != "ok" and self.longest and (last.strain > 1 or self.longest.steps.sum() > last.steps.sum()):
            return replace(self.longest, doubted=True)
        return last

    def adjust(self, estimate: AnchoredEstimate) -> None:
        """Fit the step and the batches to the last round, and drop the draws if its step was far too long."""
        strain = max(estimate.strain, _SPOILT * (estimate.imbalance > 0))
        stiffness, heat = (
            (strain, 0) if estimate.diverged else (estimate.stiffness(np.array(self.step)), estimate.heat(self.step))
        )
        if grows := heat > max(stiffness, _MARGIN) and self._can_read_more():  # it costs as much as half the step
            self.times, heat = 2 * self.times, heat / 2
        if estimate.imbalance > 0 or (strain >= _EXPLODED and len(self.steps) > _LONG):
            self.ceiling = self.step * _MARGIN ** (1 if estimate.imbalance > 0 else 2)
        self.echoing = strain > _MARGIN / 2 or estimate.curvature > _GENTLE
        change = np.clip(_MARGIN / max(stiffness, heat, 1e-9), 1 / _SHARPEST_CUT, _GROWTH)
        self.step = min(self.step * float(change), self.ceiling)
        if strain >= _SPOILT or (grows and strain > 1):
            self.draws, self.echoes, self.steps = [], [], []
            if estimate.diverged or estimate.stiffness(estimate.steps[estimate.burn_in :]) >= _EXPLODED:
                self.friction = FIRST_FRICTION
                self.state.zero_()
            return
        self.echoes = [] if grows else self.echoes
        if estimate.curvature > _LEFT and estimate.curvature > 8 * self.loosened:
            self._loosen(estimate.curvature / 4)
        if strain <= 1 and not (self.longest and self.longest.steps.sum() > estimate.steps.sum()):
            self.longest = estimate
        if estimate.imbalance < 0 and self.rows.reads_all(self.times):  # the noise of batches needs the friction
            self.friction = max(self.friction / 2, LEAST_FRICTION)

    def _loosen(self, factor: float) -> None:
        """Let the directions that F calls stiff move faster, by up to the root of this factor.

        Where the chains meet far more curvature than F predicts, they follow curved valleys, which lead through those
        directions too. Their step is then so short that those directions would hardly move.
        """
        scale = (self.sampler.n_beta * self.fisher.eigenvalues / factor + self.localization).rsqrt()
        self.state[0].mul_(self.scale / scale)
        self.scale, self.loosened = scale, factor

    def _can_read_more(self) -> bool:
        return self.times < MOST_TIMES and not self.rows.reads_all(self.times)

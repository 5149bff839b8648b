"""The anchored Local Learning Coefficient (LLC) where it is a sharpness, from a few backward passes and no chain.

If the divergence K is quadratic, the LLC is `sum(x / (1 + x)) / 2` over the eigenvalues x of `n_beta F / localization`,
where F is the Fisher matrix. With m1, m2 and m3 the sums of their first three powers, that sum lies between
`m1^2 / (m1 + m2)` and `m1 - m2^2 / (m2 + m3)`, by Gauss's and Radau's quadrature. A few forward passes measure how far
K is from quadratic. Both uncertainties enter the error, and where they are too large, the chains must run.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from unlearn_lab import seeds
from unlearn_lab.curvature.divergence import Divergence
from unlearn_lab.curvature.moments import RowGradients
from unlearn_lab.curvature.objective import Objective
from unlearn_lab.geometry.anchored.estimate import AnchoredEstimate
from unlearn_lab.geometry.anchored.rows import RowDraws
from unlearn_lab.geometry.anchored.sampler import AnchoredSampler
from unlearn_lab.geometry.estimate import standard_error
from unlearn_lab.geometry.shared_forward import Target

_FEWEST = 3  # batches for each of the sampler's chains, by which the batches are grouped
_TRIALS = 8  # moves of the weights, by which a target's bend is measured where it is not negligible
_ALIKE = 4  # targets whose values are within this factor share a trial
_BENT_ROWS, _SMALL = 4, 8  # the rows of a trial, and the factor by which its small move is shorter
_ROUNDING = 1e-11  # of a divergence between logits in float32
Bends = dict[Target, tuple[float, float]]
BIASED = 0.8  # the share of the wanted error that the two uncertainties may take


class Sharpness:
    """Holds the moments of the Fisher matrix that have been drawn so far. They serve every localization."""

    def __init__(
        self,
        targets: Sequence[Target],
        gradients: RowGradients,
        draws: RowDraws,
        divergence: Divergence,
    ) -> None:
        self.targets, self.gradients, self.draws, self.divergence = targets, gradients, draws, divergence
        self.sampler: AnchoredSampler = draws.sampler
        self._drawn: list[list[torch.Tensor]] = []

    def moments(self, count: int = _FEWEST) -> np.ndarray:
        """Return the moments of `count` batches for each chain, as [targets, 4, chains, count]."""
        for number in range(len(self._drawn), count):
            batches = (
                self.draws.independent(self.gradients.device, chain, number) for chain in range(self.sampler.chains)
            )
            self._drawn.append(
                [
                    self.gradients.moments(batch, seeds.derive(self.sampler.seed, "moments", chain, number))
                    for chain, batch in enumerate(batches)
                ]
            )
        return torch.stack([torch.stack(one) for one in self._drawn[:count]]).permute(2, 3, 1, 0).cpu().numpy()

    def localizations(self, wanted: float) -> list[float]:
        """Solve, for each target, for the localization at which the lower bound is `wanted`. NaN means none.

        `wanted` is capped at a tenth of that bound's limit, which is half of the effective rank of F.
        """
        found = []
        for first, second, _ in map(_sums, self.moments()):
            aim = min(wanted, first**2 / second / 20) if second > 0 else wanted
            found.append(
                self.sampler.n_beta * (first / aim / 2 - second / first) if 0 < aim * first < math.inf else math.nan
            )
        return found

    def estimates(self, localization: float) -> dict[Target, AnchoredEstimate]:
        """Estimate every target. Those whose `bias` allows it get batches until they are precise enough."""
        count, sampler, tolerance = _FEWEST, self.sampler, BIASED * self.sampler.precision
        found = dict(zip(self.targets, (self._estimate(own, localization) for own in self.moments()), strict=True))
        values, bends = {t: own.value for t, own in found.items() if own.bias <= tolerance * own.value}, Bends()
        for inside in (True, False):
            bends |= self._bends({t: own for t, own in values.items() if (t.block is not None) == inside}, localization)
        waiting = [*self.targets]
        while waiting:
            for target, own in zip(self.targets, self.moments(count), strict=True):
                if target in waiting:
                    found[target] = self._estimate(own, localization, bends.get(target, (0, 0)))
            sound = (t for t in waiting if t in bends and is_sound(found[t], sampler) and count < sampler.max_steps)
            waiting = [target for target in sound if not found[target].within(sampler.precision)]
            count = min(max(count + 1, int(1.3 * count)), sampler.max_steps)
        return {t: own if t in bends or own.diverged else replace(own, doubted=True) for t, own in found.items()}

    def _estimate(
        self, moments: np.ndarray, localization: float, bend: tuple[float, float] = (0, 0)
    ) -> AnchoredEstimate:
        n_beta, traces = float(self.sampler.n_beta), moments[0] + moments[3]
        with np.errstate(all="ignore"):
            m1, m2, m3 = _sums(moments) * (n_beta / localization) ** np.arange(1, 4)
            lower, upper = (m1 / (m1 + m2), 1 - m2**2 / (m2 + m3) / m1) if m2 > 0 else (1, 1)  # as shares of m1
            guessed = np.nan_to_num(moments[3].mean() / traces.mean()) * (1 - lower)
            guessed += min(m1, 1) * (m2 == 0 and moments[0].mean() == 0)
            energy = traces * n_beta / localization * (lower + upper) / 4 * (1 + bend[0])
            bias = math.hypot((upper - lower) / 4 * m1, guessed / 4 * m1, bend[1] * energy.mean())
        zeros, steps = np.zeros_like(energy), np.ones(energy.shape[1])
        settings = (1.0, float(energy.mean()), n_beta, localization, 0.0)
        return AnchoredEstimate(energy, zeros, zeros, zeros, np.ones((2, 1)), steps, *settings, True, bias=float(bias))

    def _bends(self, values: Mapping[Target, float], localization: float) -> Bends:
        """Find the share by which each target's K is above its quadratic, and the uncertainty of that share.

        Targets of a like value bend alike, and moving several at once bends K more, so one trial mostly clears them.
        A target that is not cleared is measured alone, and a quarter of its correction counts as uncertain.
        """
        if not (targets := sorted(values, key=values.__getitem__)):
            return {}
        if not (cut := sum(own < values[targets[-1]] / _ALIKE for own in values.values())):
            bend, error = self._bend(targets, localization, 0)
            if (most := abs(bend) + error) <= self.sampler.precision / 3:
                return dict.fromkeys(targets, (0, most))
            cut = 3 * len(targets) // 4  # the strongest bend most
        if cut:
            weak, strong = ({target: values[target] for target in some} for some in (targets[:cut], targets[cut:]))
            return self._bends(weak, localization) | self._bends(strong, localization)
        if not abs(bend) < 1:
            return {}
        each = np.array([bend, *(self._bend(targets, localization, trial)[0] for trial in range(1, _TRIALS))])
        uncertainty = math.hypot(each.mean() / 4, standard_error(each))
        return {targets[0]: (each.mean(), uncertainty)} if np.isfinite(each).all() else {}

    @torch.no_grad()
    def _bend(self, targets: Sequence[Target], localization: float, trial: int) -> tuple[float, float]:
        """Move the weights as far as the localization lets them, both ways, and compare K with K at a small move.

        Return the share by which K is above its quadratic, and that share's error from the rows.
        """
        model, source, seed = self.gradients.model, self.gradients.source, seeds.derive(self.sampler.seed, trial)
        objective = Objective(model, self.divergence)
        pieces = dict.fromkeys(piece for target in targets for piece in target.pieces)
        pieces = {piece: None for piece in pieces if not piece.entries or (piece.name, 0, (), 0) not in pieces}
        weights = {piece.name: torch.zeros_like(model.get_parameter(piece.name)) for piece in pieces}
        for piece in pieces:
            source.manual_seed(seeds.derive(seed, piece.name, piece.entries[:1]))
            weights[piece.name] += piece.spread(piece.of(weights[piece.name]).clone().normal_(generator=source))
        for name, weight in weights.items():
            weight.mul_(localization**-0.5).add_(model.get_parameter(name))
        found, rows = [], self.draws.independent(self.gradients.device, "bend", trial)
        for columns in zip(*(own[:_BENT_ROWS].split(self.draws.batch_rows()) for own in rows.values()), strict=True):
            objective(batch := dict(zip(rows, columns, strict=True)))
            for factor in (-1, 1 / _SMALL, -1, _SMALL):  # each scales the last move, and the last restores the first
                found.append(objective.at(weights, batch))
                for name, weight in weights.items():
                    weight.lerp_(model.get_parameter(name), 1 - factor)
        there, back, *small = (torch.cat(found[start::4]).cpu().double().numpy() for start in range(4))
        with np.errstate(all="ignore"):
            quadratic = _SMALL**2 * (small[0] + small[1])
            excess, scale = there + back - quadratic, quadratic.mean()
            if abs(excess).max() <= _ROUNDING * (1 + _SMALL**2):
                return 0.0, 0.0
            return float(excess.mean() / scale), standard_error(excess) / scale


def is_sound(estimate: AnchoredEstimate, sampler: AnchoredSampler) -> bool:
    """Tell whether the sharp estimate stands, so that no chain is needed. None can help where F is not finite."""
    return estimate.diverged or (not estimate.doubted and estimate.bias <= BIASED * sampler.precision * estimate.value)


def _sums(moments: np.ndarray) -> np.ndarray:
    """Return the traces of F, F^2 and F^3. The parameters outside linear layers are taken to have a like spectrum."""
    first, second, third, rest = moments.mean((1, 2))
    with np.errstate(all="ignore"):
        factor, least = (1 + rest / first, second**2 / first) if first > 0 else (0, 0)
        return np.array([first + rest, second * factor**2, np.clip(third, least, max(second**1.5, least)) * factor**3])

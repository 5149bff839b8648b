"""The anchored Local Learning Coefficient (LLC) treats a checkpoint's own predictions as the truth.

In place of the loss on the data it uses K(w), the mean divergence of the predictions at weights w from those at the
checkpoint. K is 0 there and never negative, so every checkpoint is a minimum. The anchored LLC is the mean of `n_beta *
K` over sampled weights. Its "closed form" is the value if K were the quadratic that the Fisher matrix gives.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from unlearn_lab import seeds
from unlearn_lab.curvature.divergence import KL, Divergence, kl_for
from unlearn_lab.curvature.moments import RowGradients
from unlearn_lab.errors import UserError, notify, require
from unlearn_lab.geometry.anchored.estimate import AnchoredEstimate
from unlearn_lab.geometry.anchored.rows import RowDraws, distinct_rows
from unlearn_lab.geometry.anchored.sampler import AnchoredSampler
from unlearn_lab.geometry.anchored.sampling import Sampling, chain_bytes
from unlearn_lab.geometry.anchored.sharp import Sharpness, is_sound
from unlearn_lab.geometry.anchored.targets import part_targets
from unlearn_lab.geometry.estimate import standard_error, worst
from unlearn_lab.geometry.sgld.chains import Progress
from unlearn_lab.geometry.sgld.profile import block_targets
from unlearn_lab.geometry.shared_forward import Target
from unlearn_lab.models.fast.modules import accelerate, shadow
from unlearn_lab.models.rows import Rows
from unlearn_lab.tasks.kinds import task_for

PREDICTED = 2e-4  # the closed form's mean divergence at the default localization, as a share of the entropy
# A very confident model aims at this divergence, in nats, so that rounding does not swamp it. The aim is never more
# than a hundredth of the entropy.
_CLEAR_OF_ROUNDING = 2e-5
_LONGER = 5  # the chains at a weaker scale may take this many times `max_steps`
MOST_ROWS = 20_000  # a larger data set that is not yet in memory is represented by a random sample of this size


def anchored_profile(
    model: nn.Module,
    dataset: Any,
    n_beta: float = 1000,
    localization: float | None = None,
    chains: int = 4,
    draws: int = 50,
    seed: int = 0,
    *,
    parts: bool | str = False,
    scales: Sequence[float] = (1,),
    **options: Any,
) -> pd.DataFrame:
    """Estimate the anchored LLC of each block of a Hugging Face language model or classifier, without changing it.

    The columns are `layer` (from one), `value`, `stderr`, `health`, `quadratic` (the closed form), `localization` and
    `entropy` (of the model's predictions, in nats). With `parts`, each block has a row for its attention and one for
    its MLP, which a column `part` names; with `parts="heads"` it has one for each attention head. With further
    `scales`, it is measured again at these shares of the localization, and the columns `scale` and `slope` are added.
     `options` are the other fields of `AnchoredSampler`.

    Values compare only at one `localization`. If none is given, one is chosen for this model: pass that one when
    you measure the models to compare with.
    """
    longest = {"max_steps": max(AnchoredSampler.max_steps, 2 * draws)} if isinstance(draws, int) else {}
    sampler = AnchoredSampler(n_beta, chains, draws, seed=seed, **longest | options)
    holds = localization is None or (isinstance(localization, Real) and 0 < localization < math.inf)
    require("localization", localization, holds, "a positive number, or None")
    require("parts", parts, parts in (False, True, "heads"), 'False, True or "heads"')
    holds = not isinstance(scales, Real | str) and all(0 < scale <= 1 for scale in scales)
    require("scales", scales, holds, "a list of shares from 0 to 1")
    if not (targets := part_targets(model, parts) if parts else block_targets(model)):
        raise UserError(f"{type(model).__name__} has no list of repeated blocks, so it cannot be measured by block.")
    anchor = Anchor(model, dataset, targets, sampler)
    if localization is None:
        localization = (Anchor(model, dataset, block_targets(model), sampler) if parts else anchor).localization()
    if math.isnan(localization):
        raise UserError("The model's predictions are saturated or not finite, so they allow no localization. Give one.")
    found = {scale: anchor.estimates(localization, scale) for scale in sorted({1, *scales}, reverse=True)}
    slopes, (entropy, _) = slopes_of(found), anchor.entropy
    return pd.DataFrame(
        {"layer": int(layer), **({"part": part} if parts else {}), "value": e.value, "stderr": e.stderr}
        | {"health": e.health, "quadratic": e.quadratic, "localization": e.localization, "entropy": entropy}
        | ({"scale": scale, "slope": slopes.get((scale, label), (math.nan,))[0]} if len(found) > 1 else {})
        for scale, estimates in found.items()
        for label, e in estimates.items()
        for layer, _, part in [label.partition(".")]
    )


def slopes_of(
    found: Mapping[float, Mapping[str, AnchoredEstimate]],
) -> dict[tuple[float, str], tuple[float, float, str]]:
    """Map each scale and label to the slope of ln LLC over ln localization since the last scale, its error and health.

    The slope is -1 where the LLC is a sharpness, and 0 where it is a count. The scales must be in falling order.
    """
    slopes = {}
    for (stronger, before), (scale, now) in itertools.pairwise(found.items()):
        for label, pair in ((label, (before[label], own)) for label, own in now.items()):
            run, known = math.log(scale / stronger), all(own.value > 0 for own in pair)
            rise = math.log(pair[1].value / pair[0].value) if known else math.nan
            error = math.hypot(*(own.stderr / own.value for own in pair)) if known else math.nan
            slopes[scale, label] = rise / run, -error / run, worst(own.health for own in pair)
    return slopes


def whole_chains_fit(model: nn.Module, sampler: AnchoredSampler) -> bool:
    return chain_bytes(sum(own.numel() for own in model.parameters()), sampler.chains) <= sampler.memory_gb * 2**30


class Anchor:
    """An anchor measures one checkpoint's anchored LLC, on given rows and for given targets (sets of parameters).

    The targets must be in the order of their blocks. A Hugging Face language model or classifier needs no `divergence`.
    """

    @torch.inference_mode(False)
    def __init__(
        self,
        model: nn.Module,
        dataset: Any,
        targets: Sequence[Target],
        sampler: AnchoredSampler,
        divergence: Divergence | None = None,
    ) -> None:
        count = len(dataset)
        some = np.sort(seeds.draw(count, min(count, MOST_ROWS), sampler.seed, "rows")) if count else None
        rows = dataset if count and isinstance(dataset, Rows) else Rows.collect(dataset, some, text=divergence is None)
        self.model, self.targets, self.sampler, self._given = shadow(model), targets, sampler, divergence
        self.task, self.device = None if divergence else task_for(self.model), next(self.model.parameters()).device
        self.divergence = self._divergence(inside=True)  # its probe serves all targets
        first = rows.batch(np.arange(3) % len(rows), self.device)
        model = self.model if divergence else accelerate(self.model)
        gradients = RowGradients(model, [target.pieces for target in targets], self.divergence.probe, first)
        numbers = (seeds.derive(sampler.seed, "traces", number) for number in itertools.count())
        self.draws = RowDraws(
            rows, sampler, lambda own: own.map(lambda batch: gradients.traces(batch, next(numbers)), self.device, 1024)
        )
        self.sharpness = Sharpness(targets, gradients, self.draws, self._divergence(inside=False))  # it rounds less
        self._samplings: dict[bool, Sampling] = {}

    @torch.inference_mode(False)
    def localization(self) -> float:
        """Choose the weakest localization that keeps each block's predicted mean divergence small.

        The closed form must predict at most `PREDICTED` times the entropy. The bound scales with the entropy because a
        confident model's divergence stops being quadratic sooner. The result is NaN for a model whose predictions are
        saturated or not finite.
        """
        entropy = self.entropy[0]
        wanted = self.sampler.n_beta * max(PREDICTED * entropy, min(_CLEAR_OF_ROUNDING, entropy / 100))
        found = dict(zip((target.label for target in self.targets), self.sharpness.localizations(wanted), strict=True))
        return float(f"{np.max([own for label, own in found.items() if label != 'all'] or [*found.values()]):.2g}")

    @torch.inference_mode(False)
    @torch.enable_grad()
    def estimates(
        self, localization: float, scale: float = 1, progress: Progress = lambda share: None
    ) -> dict[str, AnchoredEstimate]:
        """Return each target's estimate at this share of the localization, under the target's label.

        The chains run for the targets that are not in the sharp regime. Below a scale of 1, burn-in is most of
        their cost, so half as many run for longer.
        """
        if self.draws.unscored:
            notify(
                "A few rows hold most of the curvature, and the split is too large to find them all, so its anchored "
                f"LLCs may be too low and are not ok. Raise scored_tokens={self.sampler.scored_tokens} to its size."
            )
        found = self.sharpness.estimates(localization := float(localization * scale))
        waiting = [t for t, own in found.items() if not is_sound(own, self.sampler) and self._fits(t)]
        progress(1 - len(waiting) / len(found))
        sampler = self.sampler
        if scale < 1:
            sampler = replace(sampler, chains=max(sampler.chains // 2, 2), max_steps=_LONGER * sampler.max_steps)
        for inside in (True, False):
            if some := [target for target in waiting if (target.block is not None) == inside]:
                for target, own in self._sampling(inside).estimates(some, localization, sampler):
                    found[target] = own
                    progress(1 / len(found))
        return {t.label: replace(own, doubted=True) if self.draws.unscored else own for t, own in found.items()}

    @cached_property
    def entropy(self) -> tuple[float, float]:
        """Return the predictions' mean entropy, in nats, and its standard error from the sampling of rows."""
        assert isinstance(self.divergence, KL)
        distinct, copies = distinct_rows(self.draws.some())
        each = distinct.map(partial(self.divergence.entropies, self.model), self.device).double().numpy()
        each = np.repeat(each, copies)
        return float(each.mean()), standard_error(each) * math.sqrt(1 - len(each) / len(self.draws.plain))

    def _fits(self, target: Target) -> bool:
        """Tell whether the chains may run. A block's always do, and the whole model's only within the memory."""
        return target.label != "all" or whole_chains_fit(self.model, self.sampler)

    def _sampling(self, inside: bool) -> Sampling:
        """Set up the chains of the targets that lie `inside` single blocks, or those of the others."""
        if inside not in self._samplings:
            targets = [target for target in self.targets if (target.block is not None) == inside]
            self._samplings[inside] = Sampling(self.model, targets, self.draws, self._divergence(inside), self.task)
        return self._samplings[inside]

    def _divergence(self, inside: bool) -> Divergence:
        if self.task is None:
            assert self._given
            return self._given
        return kl_for(self.model, self.task) if inside else KL(self.task)

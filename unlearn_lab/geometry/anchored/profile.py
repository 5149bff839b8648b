"""The anchored Local Learning Coefficient (LLC) treats a checkpoint's own predictions as the truth.

In place of the loss on the data it uses K(w), the mean divergence of the predictions at weights w from those at the
checkpoint. K is 0 there and never negative, so every checkpoint is a minimum. The anchored LLC is the mean of `n_beta *
K` over sampled weights. Its "closed form" is the value if K were the quadratic that the Fisher matrix gives.
"""

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.optimize import brentq
from torch import nn

from unlearn_lab import seeds
from unlearn_lab.curvature.divergence import KL, Divergence, kl_for
from unlearn_lab.curvature.ekfac import Fisher, fit_fisher, row_traces
from unlearn_lab.curvature.objective import Objective
from unlearn_lab.errors import UserError, notify, require
from unlearn_lab.geometry.anchored.chains import run_chains
from unlearn_lab.geometry.anchored.estimate import AnchoredEstimate
from unlearn_lab.geometry.anchored.rows import RowDraws
from unlearn_lab.geometry.anchored.sampler import AnchoredSampler
from unlearn_lab.geometry.anchored.walkers import Walkers, quadratic_llc
from unlearn_lab.geometry.estimate import standard_error
from unlearn_lab.geometry.passes import Passes, pack
from unlearn_lab.geometry.sgld.chains import Progress
from unlearn_lab.geometry.sgld.profile import block_targets
from unlearn_lab.geometry.shared_forward import Chain, SharedForward, Target, perturbed, proven_forward
from unlearn_lab.models.blocks import attention_names
from unlearn_lab.models.fast.modules import accelerate, shadow
from unlearn_lab.models.fast.stacked import allow_stacks
from unlearn_lab.models.rows import Rows
from unlearn_lab.tasks.kinds import task_for

PREDICTED = 2e-4  # the closed form's mean divergence at the default localization, as a share of the entropy
# A very confident model aims at this divergence, in nats, so that rounding does not swamp it. The aim is never more
# than a hundredth of the entropy.
_CLEAR_OF_ROUNDING = 2e-5
MOST_ROWS = 20_000  # a larger data set that is not yet in memory is represented by a random sample of this size
_WIDEST = 160  # a side of a weight matrix that is wider than this gets only its leading eigenvectors
_MOST_STACKED = 2**20  # up to this many parameters, a target's chains share each pass, to save Python's overhead


def anchored_profile(
    model: nn.Module,
    dataset: Any,
    n_beta: float = 1000,
    localization: float | None = None,
    chains: int = 4,
    draws: int = 50,
    seed: int = 0,
    *,
    parts: bool = False,
    **options: Any,
) -> pd.DataFrame:
    """Estimate the anchored LLC of each block of a Hugging Face language model or classifier, without changing it.

    The columns are `layer` (from one), `value`, `stderr`, `health`, `quadratic` (the closed form), `localization` and
    `entropy` (of the model's predictions, in nats). With `parts`, each block has a row for its attention and one for
    its MLP, which a column `part` names. `options` are the other fields of `AnchoredSampler`.

    Values compare only at one `localization`. If none is given, one is chosen for this model: pass that one when
    you measure the models to compare with.
    """
    longest = {"max_steps": max(AnchoredSampler.max_steps, 2 * draws)} if isinstance(draws, int) else {}
    sampler = AnchoredSampler(n_beta, chains, draws, seed=seed, **longest | options)
    holds = localization is None or (isinstance(localization, Real) and 0 < localization < math.inf)
    require("localization", localization, holds, "a positive number, or None")
    if not (targets := part_targets(model) if parts else block_targets(model)):
        raise UserError(f"{type(model).__name__} has no list of repeated blocks, so it cannot be measured by block.")
    anchor = Anchor(model, dataset, targets, sampler)
    if math.isnan(localization := localization or anchor.localization()):
        raise UserError("The model's predictions are saturated or not finite, so they allow no localization. Give one.")
    estimates, (entropy, _) = anchor.estimates(localization), anchor.entropy
    return pd.DataFrame(
        {"layer": int(layer), **({"part": part} if parts else {}), "value": e.value, "stderr": e.stderr}
        | {"health": e.health, "quadratic": e.quadratic, "localization": e.localization, "entropy": entropy}
        for label, e in estimates.items()
        for layer, _, part in [label.partition(".")]
    )


def part_targets(model: nn.Module) -> list[Target]:
    """Split each block into two targets: its attention, and the rest, which is its MLP and its norms."""
    attention, targets = attention_names(model), []
    if not attention:
        raise UserError(f"{type(model).__name__} has no attention to tell from its MLP. Measure it without parts.")
    for block in block_targets(model):
        for part in ("attention", "mlp"):
            if not (names := tuple(name for name in block.names if (name in attention) == (part == "attention"))):
                raise UserError(
                    f"Block {block.label} of {type(model).__name__} has no {part} part. Measure whole blocks."
                )
            targets.append(Target(f"{block.label}.{part}", names, block.block))
    return targets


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
        model = shadow(model)  # converts 16-bit weights to float32 once, for all later copies to share
        self.model, self.targets, self.sampler, shares = shadow(model), targets, sampler, False
        if divergence is None:
            task = task_for(self.model)
            fast, plain = (
                Objective(accelerate(self.model), task.row_loss),
                Objective(shadow(model), task.plain().row_loss),
            )
            divergence = kl_for(self.model, task) if all(t.block is not None for t in targets) else KL(task)
            shares = proven_forward(fast, plain, targets, rows) is not None
        groups = [target.names for target in targets]
        allow_stacks(self.model, [name for names in groups for name in names])
        # The pass that `proven_forward` checked cannot be reused: it has another loss, and takes no stacked weights.
        shared = SharedForward(self.model, divergence) if shares else None
        self.draws = RowDraws(
            rows, sampler, partial(row_traces, self.model, groups, divergence.probe, seed=sampler.seed)
        )
        self.divergence, self.passes = divergence, Passes(Objective(self.model, divergence), self.draws.rows, shared)
        self._fitted: tuple[Sequence[Target], Fisher] | None = None
        self.stacked = max(sum(map(self._size, names)) for names in groups) <= _MOST_STACKED and self._can_stack()

    def localization(self) -> float:
        """Choose the weakest localization that keeps every target's predicted mean divergence small.

        The closed form must predict at most `PREDICTED` times the entropy. The bound scales with the entropy because a
        confident model's divergence stops being quadratic sooner. The result is NaN for a model whose predictions are
        saturated or not finite.
        """
        entropy = self.entropy[0]
        wanted = self.sampler.n_beta * max(PREDICTED * entropy, min(_CLEAR_OF_ROUNDING, entropy / 100))
        found = [
            _localization_for(fisher.of(target.names).eigenvalues, self.sampler.n_beta, wanted)
            for group, fisher in self._groups()
            for target in group
        ]
        return float(f"{np.max(found):.2g}")

    @torch.inference_mode(False)
    @torch.enable_grad()
    def estimates(self, localization: float, progress: Progress = lambda share: None) -> dict[str, AnchoredEstimate]:
        """Run the chains, and return each target's estimate under the target's label."""
        centre, found = dict(self.model.named_parameters()), {}
        budget, row_bytes = self.sampler.memory_gb * 2**30, self.passes.row_bytes(self.targets)
        if (least := max(map(self._bytes, self.targets)) + row_bytes) > budget:
            notify(
                f"One block's chains take {least / 2**30:.2g} GB, so they exceed memory_gb={self.sampler.memory_gb}."
            )
        if self.draws.unscored:
            notify(
                "A few rows hold most of the curvature, and the split is too large to find them all, so its anchored "
                f"LLCs may be too low and are not ok. Raise scored_tokens={self.sampler.scored_tokens} to its size."
            )
        draw = None if self.draws.whole else self.draws.batch
        for group, fisher in self._groups():
            walkers = [Walkers(t, fisher.of(t.names), centre, self.sampler, float(localization)) for t in group]
            room = (budget - sum(map(self._bytes, group))) / row_bytes
            for target, estimate in run_chains(self.passes, self._rounding, walkers, draw, self.stacked, room):
                found[target] = replace(estimate, doubted=True) if self.draws.unscored else estimate
                progress(1 / len(self.targets))
            del walkers
        return {target.label: found[target] for target in self.targets}

    @cached_property
    def entropy(self) -> tuple[float, float]:
        """Return the predictions' mean entropy, in nats, and its standard error from the sampling of rows."""
        assert isinstance(self.divergence, KL)
        each = (
            self.draws.some().map(partial(self.divergence.entropies, self.model), self.passes.device).double().numpy()
        )
        return float(each.mean()), standard_error(each) * math.sqrt(1 - len(each) / len(self.draws.rows))

    @cached_property
    @torch.no_grad()
    def _rounding(self) -> float:
        """Return the rounding error of the mean divergence, which no number of steps averages away."""
        if not self.draws.whole:
            return self.divergence.shared_rounding
        self.divergence(self.model, self.draws.rows.batch(range(len(self.draws.rows)), self.passes.device))
        return math.hypot(self.divergence.shared_rounding, self.divergence.own_rounding)

    def _groups(self) -> Iterator[tuple[Sequence[Target], Fisher]]:
        """Yield the targets in groups that fit in memory, each group with its Fisher matrix."""
        groups = pack(self.targets, self._bytes, 0.75 * self.sampler.memory_gb * 2**30)
        # Starting with the group that was fitted last saves one fit.
        for group in groups[::-1] if self._fitted and self._fitted[0] == groups[-1] else groups:
            if self._fitted is None or self._fitted[0] != group:
                self._fitted = None
                names = list(dict.fromkeys(name for target in group for name in target.names))
                with torch.inference_mode(False):
                    probe, batches = self.divergence.probe, self.draws.factor_batches(self.passes.device)
                    self._fitted = group, fit_fisher(self.model, names, probe, batches, self.sampler.seed, _WIDEST)
            yield self._fitted

    @torch.no_grad()
    def _can_stack(self) -> bool:
        """Check that two sets of weights in one pass give the divergences that each gives in a pass of its own."""
        names = [name for target in self.targets for name in target.names]
        centre, index = dict(self.model.named_parameters()), np.array([[0], [len(self.draws.rows) - 1]])
        stacks = {n: torch.stack([perturbed(centre[n], 1.2), perturbed(centre[n], 0.8)]) for n in names}

        def divergences(sets: int | slice) -> torch.Tensor:
            chains = [Chain(target, 1, {name: stacks[name][sets] for name in target.names}) for target in self.targets]
            return self.passes.mean_losses(chains, index[sets], sys.maxsize)

        try:
            together = divergences(slice(None))
        except (RuntimeError, TypeError, ValueError, AttributeError, IndexError, AssertionError):
            return False
        return torch.allclose(together, torch.stack([divergences(0), divergences(1)], 1), rtol=1e-3, atol=1e-5)

    def _size(self, name: str) -> int:
        return self.model.get_parameter(name).numel()

    def _bytes(self, target: Target) -> float:
        """Estimate the bytes that a target needs while it is sampled.

        They hold its Fisher factors and scales, each chain's position and momentum, and one pass's weights and
        gradients.
        """
        copies = 5 + 2 * self.sampler.chains + 4 * (self.sampler.chains if self.stacked else 1)
        return copies * sum(self.model.get_parameter(name).nbytes for name in target.names)


def _localization_for(eigenvalues: torch.Tensor, n_beta: float, wanted: float) -> float:
    """Solve for the localization at which the closed form equals `wanted`; NaN if there is none.

    `wanted` is capped at a tenth of the closed form's largest value, which is half the number of positive eigenvalues.
    """
    wanted, trace = min(wanted, int((eigenvalues > 0).sum()) / 20), float(eigenvalues.sum())
    if not 0 < wanted * trace < math.inf:
        return math.nan
    strongest = math.log(n_beta * trace / wanted)  # the closed form is below n_beta * trace / (2 * localization)
    return math.exp(
        brentq(lambda x: quadratic_llc(eigenvalues, n_beta, math.exp(x)) - wanted, strongest - 60, strongest, xtol=1e-3)
    )

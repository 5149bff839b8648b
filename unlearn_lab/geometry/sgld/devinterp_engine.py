"""A second engine: it runs devinterp's sampler, one chain at a time, on the fast engine's batches and noise."""

import io
import warnings
from collections.abc import Sequence
from contextlib import redirect_stderr
from typing import Any

import numpy as np
import torch
from devinterp.optim.preconditioner import Preconditioner
from devinterp.optim.sgmcmc import SGMCMC
from devinterp.slt.sampler import sample_single_chain
from torch import Tensor

from unlearn_lab.curvature.objective import Objective
from unlearn_lab.geometry.sgld.chains import Problem, Progress
from unlearn_lab.geometry.shared_forward import Target


def sample(problem: Problem, progress: Progress) -> tuple[np.ndarray, np.ndarray]:
    """Run all chains, and return the same arrays of losses as `chains.sample`."""
    sampler = problem.sampler
    with torch.no_grad(), problem.autocast():
        batches = (problem.rows.batch(index, problem.device) for unit in problem.batches for index in unit)
        baseline = np.reshape([problem.objective(batch).mean().item() for batch in batches], (sampler.units, -1))
    traces = np.full((len(problem.targets), len(sampler.all_signs), *baseline.shape), np.nan)
    for target, sign, unit in np.ndindex(traces.shape[:3]):
        found = _chain(problem, problem.targets[target], sampler.all_signs[sign], unit)
        traces[target, sign, unit, : len(found)] = found  # devinterp ends a chain at its first NaN
        progress(sampler.steps / traces.size)
    return baseline, traces


def _chain(problem: Problem, target: Target, sign: int, unit: int) -> list[float]:
    sampler = problem.sampler
    losses: list[float] = []

    def evaluate(objective: Objective, data: dict[str, Tensor]) -> tuple[Tensor, dict[str, Any]]:
        objective.eval()  # devinterp switches dropout on
        with problem.autocast():
            return objective(problem.rows.batch(data["input_ids"].tolist(), problem.device)).mean(), {}

    with redirect_stderr(io.StringIO()), warnings.catch_warnings(action="ignore"):
        sample_single_chain(
            problem.objective.requires_grad_(),
            # devinterp's loader passes on `input_ids` alone, so those carry row numbers, in our order.
            [{"input_ids": row} for row in problem.batches[unit].flatten().tolist()],
            evaluate,
            dict.fromkeys(f"model.{name}" for name in target.names),
            num_draws=sampler.steps,
            sampling_method=lambda groups: _Optimizers(problem, groups, target.names, sign, unit),
            device=str(problem.device),
            callbacks=[lambda loss, **_: losses.append(loss.item())],
            batch_size=problem.batches.shape[2],
            shuffle=False,
        )
    return losses


class _Optimizers:
    """Steps one devinterp optimizer for each parameter, since an optimizer takes only one noise generator."""

    def __init__(self, problem: Problem, groups: Sequence[Any], names: Sequence[str], sign: int, unit: int) -> None:
        sampler = problem.sampler
        build = SGMCMC.rmsprop_sgld if sampler.preconditioner == "rmsprop" else SGMCMC.sgld
        self.parts = []
        for group, name in zip(groups, names, strict=True):
            part = build([group], lr=sampler.step_size, localization=sampler.localization, nbeta=sampler.n_beta)
            settings = part.param_groups[0]
            settings["preconditioner"] = _Signed(settings["preconditioner"], sign)
            self.parts.append((part, problem.noise_source(unit, name)))

    def step(self) -> None:
        for part, source in self.parts:
            part.step(noise_generator=source)

    def zero_grad(self, set_to_none: bool) -> None:
        for part, _ in self.parts:
            part.zero_grad(set_to_none)


class _Signed(Preconditioner):
    """Wraps a preconditioner to multiply its noise by `sign`: -1 flips the noise, and 0 removes it."""

    def __init__(self, inner: Preconditioner, sign: int) -> None:
        self.inner, self.sign = inner, sign

    def get_coefficients(self, param: Tensor, grad: Tensor, state: dict[str, Any]) -> Any:
        coefficients = self.inner.get_coefficients(param, grad, state)
        return coefficients._replace(noise_coef=self.sign * coefficients.noise_coef)

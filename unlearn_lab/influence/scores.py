"""Computes influence scores: `grad L(target)^T (H + damping I)^-1 grad L(z) / n`.

That is the predicted rise in the mean target loss if row z is removed from the n training rows. H is the curvature of
the mean training loss: its Hessian for the solver `lissa`, and otherwise its Gauss-Newton matrix.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from unlearn_lab import seeds
from unlearn_lab.curvature.divergence import KL
from unlearn_lab.curvature.objective import Loss, Objective
from unlearn_lab.errors import UserError, notify
from unlearn_lab.influence import solvers
from unlearn_lab.influence.curvature import Curvature
from unlearn_lab.influence.preconditioner import ekfac_inverse, signed
from unlearn_lab.influence.settings import Name, Solver
from unlearn_lab.models.fast.modules import shadow
from unlearn_lab.models.rows import Rows
from unlearn_lab.tasks.kinds import task_for

ROUGH_RESIDUAL = 0.05


@dataclass(frozen=True)
class Influence:
    scores: np.ndarray
    residual: float  # |(H + damping I) x - b| / |b| over all training rows; NaN for `identity`, which solves nothing


def influence_scores(
    model: nn.Module,
    train: Any,
    target: Any,
    loss: Loss | None = None,
    solver: Name = "cg",
    damping: float = 3e-3,
    *,
    parameters: Iterable[str] | None = None,
    **options: Any,
) -> np.ndarray:
    """Score each row of `train`: positive where removing the row would raise the mean loss on `target`.

    `parameters` are names or patterns such as `classifier.*`; by default, all that require a gradient. `options` are
    the other fields of `Solver`. A rough solve gives a warning with its residual, and a diverged one an error.
    """
    found = influence(model, train, target, Solver(solver, damping, **options), loss, parameters)
    warn_if_rough(found.residual)
    return found.scores


def warn_if_rough(residual: float, result: str | None = None) -> None:
    if residual > ROUGH_RESIDUAL:
        rough = f"the {result} is" if result else "the scores are"
        notify(f"The influence solve stopped at a relative residual of {residual:.2f}, so {rough} approximate.")


@torch.inference_mode(False)
@torch.enable_grad()
@sdpa_kernel(SDPBackend.MATH)  # the fused kernels have no second derivative
def influence(
    model: nn.Module,
    train: Any,
    target: Any,
    solver: Solver,
    loss: Loss | None = None,
    parameters: Iterable[str] | None = None,
    progress: solvers.Progress = lambda share: None,
) -> Influence:
    """Compute the scores of `influence_scores`, and return them with the solve's residual instead of a warning."""
    names = matching(model, parameters)
    train, target = (Rows.collect(rows, text=loss is None) for rows in (train, target))
    curvature, x, residual = _towards(shadow(model), names, train, target, solver, loss, progress)
    scores = curvature.slopes(train, x).double().numpy() / len(train)
    if not np.isfinite(scores).all():
        raise UserError(f"Training row {np.isfinite(scores).argmin()} has no finite influence score. Check its loss.")
    return Influence(scores, residual)


@sdpa_kernel(SDPBackend.MATH)
def solved(model: nn.Module, train: Rows, target: Rows, solver: Solver) -> tuple[Tensor, float]:
    """Return `(H + damping I)^-1` times the target's mean gradient, and the solve's relative residual.

    The result is one flat vector over all parameters that require a gradient.
    """
    return _towards(shadow(model), matching(model, None), train, target, solver, None, lambda share: None)[1:]


def _towards(
    model: nn.Module,
    names: list[str],
    train: Rows,
    target: Rows,
    solver: Solver,
    loss: Loss | None,
    progress: solvers.Progress,
) -> tuple[Curvature, Tensor, float]:
    """Solve `(H + damping I) x = b` for the target's mean gradient b. Return the curvature, x and the residual."""
    if loss:
        probe = signed(loss)
    else:
        task = task_for(model).plain()
        loss, probe = task.row_loss, KL(task).probe
    curvature = Curvature(Objective(model, loss), names)
    b = curvature.mean(target, curvature.gradient)
    if not 0 < b.norm() < math.inf:
        raise UserError(f"The target's gradient has norm {b.norm():g}, so no row has a defined influence on it.")
    if solver.name == "identity":
        return curvature, b, math.nan
    # The preconditioner, EK-FAC, treats each layer alone, so it sees curvature even where one layer can undo another.
    # A larger damping in it spares `pcg` those directions.
    factor = {"pcg": 3, "ekfac": 1}.get(solver.name)
    inverse = ekfac_inverse(model, names, probe, train, factor * solver.damping, solver.seed) if factor else torch.clone
    return curvature, *_solve(curvature, train, b, solver, progress, inverse)


def matching(model: nn.Module, patterns: Iterable[str] | None) -> list[str]:
    """List the names of the parameters that match any pattern; with None, of all that require a gradient."""
    if patterns is None:
        names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    else:
        known, names = list(dict(model.named_parameters())), []
        for pattern in [patterns] if isinstance(patterns, str) else patterns:
            if not (found := [name for name in known if fnmatchcase(name, pattern)]):
                raise UserError(f"No parameter matches {pattern!r}. They run from {known[0]} to {known[-1]}.")
            names += found
    if not names:
        raise UserError("There are no parameters to take the influence over.")
    return list(dict.fromkeys(names))


def _solve(
    curvature: Curvature, train: Rows, b: Tensor, solver: Solver, progress: solvers.Progress, inverse: solvers.Product
) -> tuple[Tensor, float]:
    matrix = curvature.hessian if solver.name == "lissa" else curvature.gauss_newton

    def product(vector: Tensor, rows: Rows = train) -> Tensor:
        return curvature.mean(rows, partial(matrix, vector)).add_(vector, alpha=solver.damping)

    left = None  # the residual, where the solver has kept it
    if solver.name == "ekfac":
        x = inverse(b)
    elif solver.name == "pcg":
        kept = curvature.keeping_gauss_newton(train)
        x, left = solvers.conjugate(
            lambda v: kept(v).add_(v, alpha=solver.damping), b, solver.tolerance, solver.iterations, progress, inverse
        )
    elif solver.name == "cg":
        x, _ = solvers.conjugate(product, b, solver.tolerance, solver.iterations, progress)
    else:
        rng = np.random.default_rng(seeds.derive(solver.seed, "lissa"))

        def sampled(vector: Tensor) -> Tensor:
            return product(
                vector, train.take(rng.choice(len(train), min(solver.batch_size, len(train)), replace=False))
            )

        scale = solver.scale or solvers.safe_scale(sampled, b)
        enough = math.ceil(min(solvers.MOST_LISSA_STEPS, 500 + 10 * scale / max(solver.damping, 1e-12)))
        depth = len(train) if solver.depth == "rows" else solver.depth or enough
        x = solvers.lissa(sampled, b, scale, depth, 1 if solver.scale else math.ceil(depth / 2), progress)
    residual = float((product(x) - b if left is None else left).norm() / b.norm())
    # EK-FAC weighs the flat directions most, as the scores do, so a useful solve by it can leave a residual above 1.
    if not residual < (math.inf if solver.name in ("pcg", "ekfac") else 1):
        remedy = "Raise the damping" + (
            " or the scale, or use cg, which needs no convexity." if solver.name == "lissa" else "."
        )
        raise UserError(f"The {solver.name} solve diverged: its relative residual is {residual:.3g}. {remedy}")
    return x, residual

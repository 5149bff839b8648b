"""Estimates Local Learning Coefficients (LLCs): of any parameters of any model, or of each block of a transformer."""

from collections import Counter
from collections.abc import Iterable, Sequence
from importlib import import_module
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import nn

from unlearn_lab.curvature.objective import Loss, Objective
from unlearn_lab.errors import UserError
from unlearn_lab.geometry.estimate import Estimate
from unlearn_lab.geometry.sgld.chains import Problem, Progress
from unlearn_lab.geometry.sgld.sampler import Sampler
from unlearn_lab.geometry.shared_forward import Target, proven_forward
from unlearn_lab.models.blocks import block_parameters
from unlearn_lab.models.fast.modules import accelerate, shadow
from unlearn_lab.models.rows import Rows
from unlearn_lab.tasks.kinds import task_for

_ENGINES = {"fast": "unlearn_lab.geometry.sgld.chains", "devinterp": "unlearn_lab.geometry.sgld.devinterp_engine"}


def estimate_llc(
    model: nn.Module, dataset: Any, sampler: Sampler, loss: Loss | None = None, parameters: Iterable[str] | None = None
) -> Estimate:
    """Estimate the LLC of the named parameters (all by default) at the model's present weights.

    The model is not changed. `loss(model, batch)` returns one loss for each row; a Hugging Face language model or
    classifier needs none.
    """
    canonical = {id(parameter): name for name, parameter in model.named_parameters()}
    known = {name: canonical[id(parameter)] for name, parameter in model.named_parameters(remove_duplicate=False)}
    asked = list(known) if parameters is None else [parameters] if isinstance(parameters, str) else list(parameters)
    if unknown := [name for name in asked if name not in known]:
        raise UserError(f"The model has no parameter {unknown[0]!r}. Take the names from model.named_parameters().")
    if not asked:
        raise UserError("There are no parameters to sample.")
    target = Target("chosen", tuple(dict.fromkeys(known[name] for name in asked)))
    return estimate_targets(model, dataset, sampler, [target], loss)[target.label]


def layer_profile(model: nn.Module, dataset: Any, sampler: Sampler) -> pd.DataFrame:
    """Estimate the LLC of each block of a Hugging Face model.

    The table's columns are `layer` (counted from one), `value`, `stderr`, `descent` and `health`.
    """
    targets = block_targets(model)
    if not targets:
        raise UserError(f"{type(model).__name__} has no list of repeated blocks. Use estimate_llc with `parameters=`.")
    estimates = estimate_targets(model, dataset, sampler, targets)
    return pd.DataFrame(
        {"layer": int(layer), "value": e.value, "stderr": e.stderr, "descent": e.descent, "health": e.health}
        for layer, e in estimates.items()
    )


def block_targets(model: nn.Module) -> list[Target]:
    """Make one target of each block's parameters.

    A weight that is also used elsewhere moves there too, so its block needs a forward pass of its own: `block` is None.
    """
    first = {id(parameter): name for name, parameter in model.named_parameters()}
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    targets = []
    for layer, names in block_parameters(model).items():
        own = [id(model.get_parameter(name)) for name in names]
        targets.append(
            Target(layer, tuple(map(first.__getitem__, own)), None if any(uses[p] > 1 for p in own) else int(layer) - 1)
        )
    return targets


@torch.inference_mode(False)
@torch.enable_grad()
def estimate_targets(
    model: nn.Module,
    dataset: Any,
    sampler: Sampler,
    targets: Sequence[Target],
    loss: Loss | None = None,
    engine: Literal["fast", "devinterp"] = "fast",
    progress: Progress = lambda share: None,
) -> dict[str, Estimate]:
    """Estimate each target's LLC, all on the same batches and noise. The targets must be in their blocks' order."""
    if len(dataset) == 0:
        raise UserError("The data set has no rows.")
    order = sampler.batches(len(dataset))
    used, batches = np.unique(order, return_inverse=True)
    rows = Rows.collect(dataset, used, text=loss is None)
    shared, model = None, shadow(model)  # converts 16-bit weights to float32 once, for all later copies to share
    if loss is None:
        task = task_for(model)
        objective = Objective(accelerate(shadow(model)), task.row_loss)
        if engine == "fast":
            shared = proven_forward(objective, Objective(shadow(model), task.plain().row_loss), targets, rows)
    else:
        objective = Objective(shadow(model), loss)
    bf16, batches = sampler.precision == "bf16", batches.reshape(order.shape)
    problem = Problem(objective, rows, shared, bf16, batches=batches, targets=targets, sampler=sampler)
    baseline, traces = import_module(_ENGINES[engine]).sample(problem, progress)
    noisy = len(sampler.signs)
    return {
        target.label: Estimate(
            traces=found[:noisy].transpose(1, 0, 2).reshape(sampler.chains, -1),
            baseline=baseline,
            twin=found[noisy:].reshape(-1, sampler.steps),
            n_beta=sampler.n_beta,
            burn_in=sampler.burn_in,
        )
        for target, found in zip(targets, traces, strict=True)
    }


def whole_target(model: nn.Module, head_alone: bool) -> Target:
    return Target("head" if head_alone else "all", tuple(dict(model.named_parameters())))

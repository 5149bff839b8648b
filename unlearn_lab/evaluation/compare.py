"""Measures how far apart two models are: in their predictions, and in their weights."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from unlearn_lab.evaluation.metric import ratio
from unlearn_lab.models.blocks import parameter_groups
from unlearn_lab.models.half_precision import exact_parameters
from unlearn_lab.models.pass_sizes import targets_at_once
from unlearn_lab.models.precision import exact
from unlearn_lab.models.rows import Batch, Rows
from unlearn_lab.tasks.task import Task

_AT_ONCE = 2**22  # this many weights are converted to float64 at a time, to bound the memory


def _pairs(a: nn.Module, b: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield each parameter's name with its weights in `a` and in `b`, in pieces of shape [2, weights].

    The pieces are float64, since unlearning often moves only the seventh digit. What a method has added to `a`, such as
    a bias, counts as zero in `b`.
    """
    names, tied = dict(b.named_parameters()), dict(b.named_parameters(remove_duplicate=False))
    theirs = exact_parameters(b, widen=False)
    for name, x in exact_parameters(a, widen=False):
        y = next(y for own, y in theirs if own == name) if name in names else tied.get(name, x.new_zeros([0] * x.ndim))
        room = [side for ours, other in zip(x.shape[::-1], y.shape[::-1], strict=True) for side in (0, ours - other)]
        y = nn.functional.pad(y, room) if any(room) else y
        for pieces in zip(x.flatten().split(_AT_ONCE), y.flatten().split(_AT_ONCE), strict=True):
            yield name, exact(torch.stack(pieces))


def kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    """Return the Kullback-Leibler divergence KL(p, q) in nats, over the last axis, from log-probabilities."""
    return (log_p.exp() * (log_p - log_q)).sum(-1)


@torch.no_grad()
def js_divergence(a: nn.Module, b: nn.Module, task: Task, rows: Rows) -> tuple[float, float]:
    """Return the mean Jensen-Shannon divergence of the predictions at each target, in nats, and its standard error."""

    def per_row(batch: Batch) -> Tensor:
        parts = zip(task.log_distributions_in_parts(a, batch), task.log_distributions_in_parts(b, batch), strict=True)
        counts, each = task.counts(batch).cpu(), torch.cat([_js_in_parts(p, q) for p, q in parts]).cpu()
        return torch.stack([torch.stack([part.sum() for part in each.split(counts.tolist())]), counts], dim=1)

    return ratio(*task.over(a, rows, per_row).numpy().T)


def _js_in_parts(log_p: Tensor, log_q: Tensor) -> Tensor:
    size = targets_at_once(log_p.device, log_p.shape[1])
    return torch.cat([_js(exact(p), exact(q)) for p, q in zip(log_p.split(size), log_q.split(size), strict=True)])


def _js(log_p: Tensor, log_q: Tensor) -> Tensor:
    middle = torch.logaddexp(log_p, log_q) - math.log(2)
    return (kl(log_p, middle) + kl(log_q, middle)).clamp(min=0) / 2


@torch.no_grad()
def weight_gaps(a: nn.Module, b: nn.Module) -> dict[str, dict[str, float]]:
    """Compare the two models' flattened weights in each of the `parameter_groups`.

    The result has their `cosine`, and as `distance` the root mean square of their difference.
    """
    sums: dict[str, Any] = defaultdict(float)
    for name, (x, y) in _pairs(a, b):
        sums[name] += torch.stack([x @ y, x @ x, y @ y, (step := x - y) @ step, x.new_tensor(len(x))])
    groups = {
        group: torch.stack([sums[name] for name in names]).sum(0).tolist()
        for group, names in parameter_groups(a).items()
    }
    return {
        "cosine": {
            group: xy / math.sqrt(xx * yy) if xx * yy else math.nan for group, (xy, xx, yy, *_) in groups.items()
        },
        "distance": {group: math.sqrt(squares / count) for group, (*_, squares, count) in groups.items()},
    }

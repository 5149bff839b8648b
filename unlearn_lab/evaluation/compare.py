"""How far apart two models are: in their predictions, and in their weights."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from unlearn_lab.evaluation.metric import ratio
from unlearn_lab.models.blocks import parameter_groups
from unlearn_lab.models.rows import Batch, Rows
from unlearn_lab.models.tasks import Task


def _pairs(a: nn.Module, b: nn.Module) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each weight of `a` beside that of `b`. What a method has added to `a`, such as a bias, counts as zero in `b`."""
    theirs = dict(b.named_parameters(remove_duplicate=False))
    for name, x in a.named_parameters():
        y = theirs[name] if name in theirs else x.new_zeros([0] * x.ndim)
        room = [side for ours, other in zip(x.shape[::-1], y.shape[::-1], strict=True) for side in (0, ours - other)]
        yield name, x, nn.functional.pad(y, room) if any(room) else y


def kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    """KL(p, q) in nats over the last axis, from log-probabilities."""
    return (log_p.exp() * (log_p - log_q)).sum(-1)


@torch.no_grad()
def js_divergence(a: nn.Module, b: nn.Module, task: Task, rows: Rows) -> tuple[float, float]:
    """The mean Jensen-Shannon divergence of the predictions at each target, in nats, and its standard error."""

    def per_row(batch: Batch) -> Tensor:
        p, q = task.log_distributions(a, batch).double(), task.log_distributions(b, batch).double()
        middle = torch.logaddexp(p, q) - math.log(2)
        counts, each = task.counts(batch), (kl(p, middle) + kl(q, middle)).clamp(min=0) / 2
        return torch.stack([torch.stack([part.sum() for part in each.split(counts.tolist())]), counts], dim=1)

    return ratio(*rows.map(per_row, next(a.parameters()).device, tokens=512).numpy().T)


@torch.no_grad()
def weight_cosines(a: nn.Module, b: nn.Module) -> dict[str, float]:
    """The cosine of each layer group's flattened weights, in float64: unlearning often moves the seventh digit."""
    products = {}
    for name, x, y in _pairs(a, b):
        pair = torch.stack([x.flatten(), y.flatten()]).double()
        products[name] = pair @ pair.T
    grams = {
        group: torch.stack([products[name] for name in names]).sum(0) for group, names in parameter_groups(a).items()
    }
    return {group: float(gram[0, 1] / (gram[0, 0] * gram[1, 1]).sqrt()) for group, gram in grams.items()}


@torch.no_grad()
def weight_distances(a: nn.Module, b: nn.Module) -> dict[str, float]:
    """The root mean square difference of each layer group's weights."""
    sums = {name: (float((x.double() - y).square().sum()), x.numel()) for name, x, y in _pairs(a, b)}
    return {
        group: math.sqrt(sum(sums[name][0] for name in names) / sum(sums[name][1] for name in names))
        for group, names in parameter_groups(a).items()
    }

"""A model's loss on a split."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from unlearn_lab import seeds
from unlearn_lab.models.rows import Batch, Rows
from unlearn_lab.models.tasks import Task

_TOKENS_AT_ONCE = 2048


@dataclass(frozen=True)
class Score:
    metric: str
    value: float
    stderr: float = math.nan


def subsample(task: Task, rows: Rows, max_targets: int) -> Rows:
    """The same random rows for every model, with about `max_targets` targets in all."""
    order = seeds.draw(len(rows), len(rows), 0, "evaluation")[:max_targets]
    before = np.cumsum([0, *task.counts(rows.batch(order)).tolist()])[:-1]
    return rows.take(np.sort(order[before < max_targets]))


def batches_for(model: nn.Module, rows: Rows) -> Iterator[Batch]:
    width = rows.columns["input_ids"].shape[1] if rows.text else 1
    return rows.batches(max(_TOKENS_AT_ONCE // width, 1), next(model.parameters()).device)


@torch.no_grad()
def scores(model: nn.Module, task: Task, rows: Rows) -> list[Score]:
    """`loss`: the mean negative log-likelihood of the targets, with a standard error that takes rows as independent."""
    parts = [(-task.log_probs(model, batch).double().sum(1), task.counts(batch)) for batch in batches_for(model, rows)]
    totals, counts = (torch.cat(column).cpu().numpy() for column in zip(*parts, strict=True))
    return [Score("loss", *ratio(totals, counts))]


def ratio(totals: np.ndarray, counts: np.ndarray) -> tuple[float, float]:
    """`sum(totals) / sum(counts)` and its standard error over rows."""
    value, n = float(totals.sum() / counts.sum()), len(totals)
    spread = float(np.square(totals - value * counts).sum())
    return value, math.sqrt(spread * n / (n - 1)) / float(counts.sum()) if n > 1 else math.nan

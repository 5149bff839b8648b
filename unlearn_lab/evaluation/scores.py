"""A model's loss on a split, and a classifier's accuracy and F1."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from unlearn_lab import seeds
from unlearn_lab.models.rows import Batch, Rows
from unlearn_lab.models.tasks import Task


@dataclass(frozen=True)
class Score:
    metric: str
    value: float
    stderr: float = math.nan


def subsample(task: Task, rows: Rows, max_targets: int) -> Rows:
    """The same random rows for every model, with about `max_targets` targets in all."""
    order = seeds.draw(len(rows), len(rows), 0, "evaluation")[:max_targets]
    before = np.cumsum([0, *rows.take(order).map(task.counts).tolist()])[:-1]
    return rows.take(np.sort(order[before < max_targets]))


@torch.no_grad()
def scores(model: nn.Module, task: Task, rows: Rows) -> list[Score]:
    """`loss`, the targets' mean negative log-likelihood; and `accuracy` and macro `f1` where rows have a class."""
    device = next(model.parameters()).device
    if not task.classifies:

        def per_row(batch: Batch) -> Tensor:
            return torch.stack([-task.log_probs(model, batch).double().sum(1), task.counts(batch)], dim=1)

        return [Score("loss", *ratio(*rows.map(per_row, device).numpy().T))]
    predicted = rows.map(lambda batch: task.log_distributions(model, batch), device).double().numpy()
    truth, guess, ones = rows.columns["labels"].numpy(), predicted.argmax(1), np.ones(len(rows))
    loss = Score("loss", *ratio(-predicted[np.arange(len(rows)), truth], ones))
    if not np.isfinite(predicted).all():
        return [loss, Score("accuracy", math.nan), Score("f1", math.nan)]
    return [loss, Score("accuracy", *ratio(truth == guess, ones)), Score("f1", macro_f1(truth, guess))]


def macro_f1(truth: np.ndarray, guess: np.ndarray) -> float:
    """The mean F1 of the classes that are either true or guessed."""
    classes = np.union1d(truth, guess)[:, None]
    is_true, is_guessed = truth == classes, guess == classes
    return float(np.mean(2 * (is_true & is_guessed).sum(1) / (is_true.sum(1) + is_guessed.sum(1))))


def ratio(totals: np.ndarray, counts: np.ndarray) -> tuple[float, float]:
    """`sum(totals) / sum(counts)`, and a standard error that takes the rows as independent."""
    value, n = float(totals.sum() / counts.sum()), len(totals)
    spread = float(np.square(totals - value * counts).sum())
    return value, math.sqrt(spread * n / (n - 1)) / float(counts.sum()) if n > 1 else math.nan

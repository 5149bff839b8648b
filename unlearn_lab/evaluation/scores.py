"""A model's loss on a split, and a classifier's accuracy and F1."""

import math
from collections.abc import Collection, Iterator

import numpy as np

from unlearn_lab.evaluation.metric import Score, mean, ratio
from unlearn_lab.evaluation.predictions import Predictions


def scores(found: Predictions, split: str, names: Collection[str]) -> Iterator[Score]:
    """Yield the loss, and the accuracy and F1 if they are among the `names`, which are the task's `scores`."""
    yield Score("loss", split, *loss(found))
    if "accuracy" in names:
        truth, guess, usable = found.target[:, 0], found.guess[:, 0], np.isfinite(found.log_prob).all()
        yield Score("accuracy", split, *(mean(truth == guess) if usable else (math.nan, math.nan)))
        yield Score("f1", split, macro_f1(truth, guess) if usable else math.nan)


def loss(found: Predictions) -> tuple[float, float]:
    """Return the targets' mean negative log-likelihood, and its standard error."""
    return ratio(-found.log_prob.sum(1), found.counts)


def macro_f1(truth: np.ndarray, guess: np.ndarray) -> float:
    """Return the mean F1 score of the classes that occur in `truth` or in `guess`."""
    classes = np.union1d(truth, guess)[:, None]
    is_true, is_guessed = truth == classes, guess == classes
    return float(np.mean(2 * (is_true & is_guessed).sum(1) / (is_true.sum(1) + is_guessed.sum(1))))

"""Selects the training rows that go into a forget set. Each function returns their positions."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal

import numpy as np

from unlearn_lab import seeds


def at_random(rows: int, count: int, seed: int) -> np.ndarray:
    """Draw `count` of the rows. For one seed, a smaller set is part of a larger one, as it is with `ranked`."""
    return seeds.draw(rows, count, seed, "forget set")


def ranked(scores: np.ndarray, count: int, tail: Literal["highest", "lowest", "absolute"]) -> np.ndarray:
    keys = {"highest": -scores, "lowest": scores, "absolute": -np.abs(scores)}
    return np.argsort(keys[tail], kind="stable")[:count]


def class_matched(labels: Sequence[str], like: np.ndarray, seed: int) -> np.ndarray:
    """Draw random rows, with as many of each class as there are among the positions `like`."""
    shuffled = at_random(len(labels), len(labels), seed)
    theirs = np.asarray(labels)[shuffled]
    counts = Counter(labels[position] for position in like)
    return np.concatenate([shuffled[theirs == label][:count] for label, count in sorted(counts.items())])

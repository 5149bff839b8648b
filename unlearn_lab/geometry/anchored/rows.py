"""Chooses the rows that the chains of the anchored Local Learning Coefficient read.

In a confident model a few rows hold most of the curvature. Batches that are drawn evenly seldom meet them, so their
mean is noisy and usually too low. Such rows are drawn more often, and count for less each time, which keeps the mean.
"""

import math
from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from unlearn_lab import seeds
from unlearn_lab.curvature.divergence import WEIGHT
from unlearn_lab.geometry.anchored.sampler import AnchoredSampler
from unlearn_lab.models.rows import Batch, Rows

WHOLE = 4  # a data set of at most this many batches is read whole in each step
MOST_TIMES = 16  # a chain whose batches are too noisy may read up to this many times `batch_tokens`
UNEVEN = 1.25  # rows are drawn by curvature where the standard deviation of their curvatures is over this many means
_EVEN_SHARE = 0.2  # this share of the draws ignores curvature, so that no row gets a weight above 5
_FACTOR_BATCH = 512  # the tokens in each batch that the Fisher matrix is fitted on
_FEWEST, _MOST = 4, 32  # rows in a batch of independent rows
_MOST_COMPARED = 20_000  # a data set of more rows is not searched for copies


class RowDraws:
    """Draws batches of rows, evenly or by curvature. `curvatures(rows)` must return [rows, targets].

    Copies of a row count as one row with more weight. `rows` has each with the weight that it needs when it is drawn,
    and then, if they are few, each again with its weight in the whole.
    """

    def __init__(self, rows: Rows, sampler: AnchoredSampler, curvatures: Callable[[Rows], Tensor]) -> None:
        self.sampler, self.plain = sampler, rows
        self._length = float(rows.columns["attention_mask"].sum(1).float().mean()) if rows.text else 1.0
        distinct, copies = distinct_rows(rows)
        self._size, few = len(distinct), len(distinct) <= 2 * self._count(sampler.factor_tokens)
        uneven = few or bool((_relative(curvatures(self.some())).std(0) > UNEVEN).any())
        self.unscored = uneven and not few and self._size > self._count(sampler.scored_tokens)
        often = np.ones(self._size)
        if uneven and not self.unscored:
            often = _EVEN_SHARE + (1 - _EVEN_SHARE) * _relative(curvatures(distinct)).mean(1)
        self._chances = often * copies / (often @ copies)
        weights = [(often @ copies) / copies.sum() / often, *[copies / copies.mean()] * self.reads_all(MOST_TIMES)]
        distinct = distinct.take(np.tile(np.arange(self._size), 2)) if weights[1:] else distinct
        self.rows = Rows(distinct.columns | {WEIGHT: torch.from_numpy(np.concatenate(weights)).float()}, rows.text)

    def some(self) -> Rows:
        """Draw a uniform sample of rows, with about `factor_tokens` tokens in all."""
        count = min(max(self._count(self.sampler.factor_tokens), 2), len(self.plain))
        return self.plain.take(seeds.draw(len(self.plain), count, self.sampler.seed, "some"))

    def reads_all(self, times: int) -> bool:
        return self._size <= WHOLE * self.batch_rows(times)

    def batch_rows(self, times: int = 1) -> int:
        return times * self._count(self.sampler.batch_tokens)

    def batch(self, *purpose: object, times: int = 1) -> np.ndarray:
        """Return the places in `rows` of a chain's batch, which is `times` as large as usual."""
        if self.reads_all(times):
            return self._size + np.arange(self._size)
        return self._draw(self.batch_rows(times), "batch", *purpose)

    def independent(self, device: torch.device, *purpose: object) -> Batch:
        """Draw a batch of independent rows. It has at least four, since their gradients are compared."""
        count = min(max(self.batch_rows(), _FEWEST), _MOST, max(self._size // 3, 2 * _FEWEST))
        return self.rows.batch(self._draw(count, "independent", *purpose), device)

    def factor_batches(self, device: torch.device) -> list[Batch]:
        """Draw the batches that the Fisher matrix is fitted on: about `factor_tokens` tokens for each of two passes."""
        tokens = self.sampler.factor_tokens
        count, size = 2 * math.ceil(tokens / _FACTOR_BATCH), self._count(min(_FACTOR_BATCH, tokens))
        return [self.rows.batch(index, device) for index in self._draw(count * size, "factors").reshape(count, size)]

    def _draw(self, count: int, *purpose: object) -> np.ndarray:
        rng = np.random.default_rng(seeds.derive(self.sampler.seed, *purpose))
        return rng.choice(self._size, count, p=self._chances)

    def _count(self, tokens: int) -> int:
        return max(round(tokens / self._length), 1)


def distinct_rows(rows: Rows) -> tuple[Rows, np.ndarray]:
    """Return the distinct rows, and how often each occurs."""
    if not rows.text or len(rows) > _MOST_COMPARED:
        return rows, np.ones(len(rows), int)
    table = np.concatenate([column.numpy().reshape(len(rows), -1) for column in rows.columns.values()], 1)
    numbers = pd.factorize(np.array([line.tobytes() for line in table], object))[0]
    return rows.take(np.unique(numbers, return_index=True)[1]), np.bincount(numbers)


def _relative(curvatures: Tensor) -> np.ndarray:
    """Divide each curvature by its target's mean over the rows. Where that gives NaN, the row counts as average."""
    return (curvatures.double() / curvatures.double().mean(0)).nan_to_num(1.0).numpy()

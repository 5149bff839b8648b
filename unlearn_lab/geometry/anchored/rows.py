"""Chooses the rows that the chains of the anchored Local Learning Coefficient read.

In a confident model a few rows hold most of the curvature. Batches that are drawn evenly seldom meet them, so their
mean is noisy and usually too low. Such rows are drawn more often, and count for less each time, which keeps the mean.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from unlearn_lab import seeds
from unlearn_lab.curvature.divergence import WEIGHT
from unlearn_lab.geometry.anchored.sampler import AnchoredSampler
from unlearn_lab.models.rows import Batch, Rows

WHOLE = 4  # a data set of at most this many batches is read whole in each step
UNEVEN = 1.25  # rows are drawn by curvature where the standard deviation of their curvatures is over this many means
_EVEN_SHARE = 0.2  # this share of the draws ignores curvature, so that no row gets a weight above 5
_FACTOR_BATCH = 512  # the tokens in each batch that the Fisher matrix is fitted on


class RowDraws:
    """Draws batches of rows, evenly or by curvature. `curvatures(rows)` must return [rows, targets]."""

    def __init__(self, rows: Rows, sampler: AnchoredSampler, curvatures: Callable[[Rows], Tensor]) -> None:
        self.sampler, self.plain, self.rows = sampler, rows, rows
        self._length = float(rows.columns["attention_mask"].sum(1).float().mean()) if rows.text else 1.0
        self.whole, self._chances = len(rows) <= WHOLE * self._count(sampler.batch_tokens), None
        uneven = not self.whole and bool((_relative(curvatures(self.some())).std(0) > UNEVEN).any())
        self.unscored = uneven and len(rows) > self._count(sampler.scored_tokens)  # unscored rows are drawn evenly
        if uneven and not self.unscored:
            often = _EVEN_SHARE + (1 - _EVEN_SHARE) * _relative(curvatures(rows)).mean(1)
            self._chances = often / often.sum()
            self.rows = Rows(rows.columns | {WEIGHT: torch.from_numpy(often.mean() / often).float()}, rows.text)

    def some(self) -> Rows:
        """Draw a uniform sample of rows, with about `factor_tokens` tokens in all."""
        count = min(max(self._count(self.sampler.factor_tokens), 2), len(self.plain))
        return self.plain.take(seeds.draw(len(self.plain), count, self.sampler.seed, "some"))

    def batch(self, *purpose: object) -> np.ndarray:
        return self._draw(self._count(self.sampler.batch_tokens), "batch", *purpose)

    def factor_batches(self, device: torch.device) -> list[Batch]:
        """Draw the batches that the Fisher matrix is fitted on: about `factor_tokens` tokens for each of two passes."""
        tokens = self.sampler.factor_tokens
        count, size = 2 * math.ceil(tokens / _FACTOR_BATCH), self._count(min(_FACTOR_BATCH, tokens))
        return [self.rows.batch(index, device) for index in self._draw(count * size, "factors").reshape(count, size)]

    def _draw(self, count: int, *purpose: object) -> np.ndarray:
        if self._chances is None:
            return seeds.draw(len(self.rows), count, self.sampler.seed, *purpose)
        rng = np.random.default_rng(seeds.derive(self.sampler.seed, *purpose))
        return rng.choice(len(self.rows), count, p=self._chances)

    def _count(self, tokens: int) -> int:
        return max(round(tokens / self._length), 1)


def _relative(curvatures: Tensor) -> np.ndarray:
    """Divide each curvature by its target's mean over the rows. Where that gives NaN, the row counts as average."""
    return (curvatures.double() / curvatures.double().mean(0)).nan_to_num(1.0).numpy()

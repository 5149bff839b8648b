"""One number for how near a model is to retraining without damage, which `tune` lowers and the leaderboard ranks by.

Two retrainings give single rows unlike losses, so the distributions of the units' losses are compared, and not the
rows.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

Losses = Mapping[str, np.ndarray]  # by `forget`, `retain` and perhaps `unseen`: each unit's mean loss, on the last axis
_QUANTILES = (np.arange(32) + 0.5) / 32


class Distance(NamedTuple):
    """`gap` is 1 for the original and near 0 for a retraining. `fall` is that of a retain token's probability, as a
    share. `score` is the gap, plus 1 for each `verdict.damage` of that fall."""

    score: np.ndarray
    gap: np.ndarray
    fall: np.ndarray


@dataclass(frozen=True)
class Models:
    """With no `retrained` model, the aim for the forget rows is the original's losses on the unseen rows."""

    model: Losses
    original: Losses
    retrained: Sequence[Losses]

    @classmethod
    def of(cls, rows: pd.DataFrame, half: int | None = None) -> "Models | None":
        """From rows.parquet, perhaps with only one half of the forget and unseen units. None if it has no aim."""
        unseen, rows = rows.attrs["unseen"] != "retain", pd.DataFrame(rows)
        rows.attrs = {}
        rows = rows[(rows.test == "outputs") & (unseen | (rows.split != "unseen"))]
        rows = rows if half is None else rows[(rows.half == half) | (rows.split == "retain")]
        means = rows.groupby(["model", "repeat", "split", "unit"]).value.mean(skipna=False).astype(float)
        found: dict[tuple[str, int], dict[str, np.ndarray]] = {}
        for (model, repeat, split), values in means.groupby(level=[0, 1, 2]):
            found.setdefault((model, repeat), {})[split] = values.to_numpy()
        model, original = found.pop(("unlearned", 0)), found.pop(("original", 0))
        return cls(model, original, [*found.values()]) if "forget" in model and (found or "unseen" in model) else None

    def distance(self, damage: float) -> Distance:
        """It is infinite for a model whose losses are not numbers."""
        compared = [split for split in ("forget", "unseen") if split in self.original]
        with np.errstate(all="ignore"):
            aims = {
                split: np.mean([_shape(one[split]) for one in self.retrained] or [_shape(self.original["unseen"])], 0)
                for split in compared
            }
            own, theirs = (
                sum(abs(_shape(one[s]) - aims[s]).mean(0) for s in compared) for one in (self.model, self.original)
            )
            allowed = np.max([one["retain"].mean(-1) for one in (self.original, *self.retrained)], 0)
            gap, fall = own / theirs, np.maximum(1 - np.exp(allowed - self.model["retain"].mean(-1)), 0)
        return Distance(*(np.nan_to_num(part, nan=np.inf, posinf=np.inf) for part in (gap + fall / damage, gap, fall)))

    def resampled(self, count: int) -> "Models":
        """`count` bootstrap samples of the units. They are the same for all models with as many units."""
        drawn = {
            split: np.random.default_rng([len(split), len(own)]).integers(len(own), size=(count, len(own)))
            for split, own in self.model.items()
        }
        model, original, *retrained = (
            {split: one[split][drawn[split]] for split in drawn} for one in (self.model, self.original, *self.retrained)
        )
        return Models(model, original, retrained)


def _shape(losses: np.ndarray) -> np.ndarray:
    """The mean distance between two of these is the Wasserstein distance of the distributions."""
    return np.quantile(losses, _QUANTILES, axis=-1)

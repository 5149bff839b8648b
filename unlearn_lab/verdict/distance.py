"""A model's distance from retraining, with a penalty for damage. `tune` lowers it, and the leaderboard ranks by it.

Two retrainings give the same row quite different losses. So the distributions of the losses of the units (rows,
documents or subjects) are compared, and not the units one by one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from unlearn_lab import seeds
from unlearn_lab.verdict.case import means_of

Losses = Mapping[str, np.ndarray]  # by `forget`, `retain` and perhaps `unseen`: each unit's mean loss, on the last axis
_QUANTILES = (np.arange(32) + 0.5) / 32


class Distance(NamedTuple):
    """The distance from retraining, `score = gap + fall / verdict.damage`, with its two parts.

    `gap` is 1 for the original and near 0 for a retrained model. `fall` is the share by which the probability of a
    retain token has fallen.
    """

    score: np.ndarray
    gap: np.ndarray
    fall: np.ndarray


@dataclass(frozen=True)
class Models:
    """The losses of a model, its original and the retrained models that it should resemble.

    With no retrained model, the forget losses should resemble the original's losses on the unseen rows.
    """

    model: Losses
    original: Losses
    retrained: Sequence[Losses]

    @classmethod
    def of(cls, rows: pd.DataFrame, half: int | None = None) -> "Models | None":
        """Read the losses from rows.parquet. `half` keeps only that half of the forget and unseen units.

        The result is None without forget and retain units, or with no retrained model or unseen rows to aim at.
        """
        unseen, rows = rows.attrs["unseen"] != "retain", pd.DataFrame(rows)
        rows.attrs = {}
        splits = ["forget", "retain", "unseen"][: 2 + unseen]
        rows = rows[(rows.test == "outputs") & rows.split.isin(splits) & (rows.model != "base")]
        rows = rows if half is None else rows[(rows.half == half) | (rows.split == "retain")]
        means = means_of(rows.groupby(["model", "repeat", "split", "unit"]).value).astype(float)
        found: dict[tuple[str, int], dict[str, np.ndarray]] = {}
        for (model, repeat, split), values in means.groupby(level=[0, 1, 2]):
            found.setdefault((model, repeat), {})[split] = values.to_numpy()
        model, original = found.pop(("unlearned", 0)), found.pop(("original", 0))
        whole = {"forget", "retain"} <= model.keys() and (found or "unseen" in model)
        return cls(model, original, [*found.values()]) if whole else None

    def distance(self, damage: float) -> Distance:
        """Compute the model's distance from retraining. It is infinite if the model's losses are NaN."""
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
        """Draw `count` bootstrap samples of the units. All models with as many units get the same samples."""
        drawn = {
            split: np.random.default_rng(seeds.derive(0, split)).integers(len(own), size=(count, len(own)))
            for split, own in self.model.items()
        }
        model, original, *retrained = (
            {split: one[split][drawn[split]] for split in drawn} for one in (self.model, self.original, *self.retrained)
        )
        return Models(model, original, retrained)


def _shape(losses: np.ndarray) -> np.ndarray:
    """Return 32 quantiles. Their mean absolute difference for two samples approximates the Wasserstein distance."""
    return np.quantile(losses, _QUANTILES, axis=-1)

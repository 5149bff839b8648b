"""A measured value with its error, for one job or averaged over seeds."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import stdtrit

# The values of `health` that cast doubt on a number, worst first.
DOUBTS = (
    "diverged",
    "descending",
    "nonlocal",
    "unsettled",
    "undefined",
    "not_reached",
    "selected_on_test",
)


@dataclass(frozen=True)
class Stat:
    """A mean over seeds with the standard error between them, or one job's value with its own standard error."""

    value: float = math.nan
    stderr: float = math.nan
    dof: float = math.inf
    doubt: str | None = None
    limits: tuple[float, float] = (-math.inf, math.inf)  # of the values that the measure can take
    best: bool = False  # whether a table shows it in bold

    @property
    def known(self) -> bool:
        return math.isfinite(self.value)

    @property
    def half(self) -> float:
        """Return the half-width of the 95% confidence interval."""
        return float(stdtrit(self.dof, 0.975)) * self.stderr if self.dof > 0 else math.nan

    @classmethod
    def of(cls, rows: pd.DataFrame | Mapping[str, np.ndarray]) -> "Stat":
        """Average the rows within each job, and then over the jobs. If any value is NaN, the result is unknown."""
        values, states = np.asarray(rows["value"]), set(rows["health"])
        doubt = next((state for state in DOUBTS if state in states), None)
        if not len(values) or np.isnan(values).any():
            return cls(doubt=doubt)
        if len(each := by_job(rows)) > 1:
            return cls.over_seeds(each, doubt)
        dof, errors = next(iter(rows["dof"])), [error for error in rows["stderr"] if not math.isnan(error)]
        stderr = float(np.mean(errors)) if errors else math.nan
        return cls(float(values.mean()), stderr, math.inf if pd.isna(dof) else int(dof), doubt)

    @classmethod
    def over_seeds(cls, each: np.ndarray, doubt: str | None) -> "Stat":
        stderr = float(each.std(ddof=1)) / math.sqrt(len(each)) if len(each) > 1 else math.nan
        return cls(float(each.mean()), stderr, len(each) - 1, doubt)


def by_job(rows: pd.DataFrame | Mapping[str, np.ndarray]) -> np.ndarray:
    """Return each job's mean value, in the order of the jobs' names."""
    owners = np.unique(np.asarray(rows["job"]), return_inverse=True)[1]
    return np.bincount(owners, np.asarray(rows["value"])) / np.bincount(owners)

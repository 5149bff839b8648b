"""The table of results.csv: its columns, and the one definition of a phase's end."""

import math
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, fields

import pandas as pd

AXES = ("model", "data", "forget", "method", "seed")
PHASES = ("base", "finetune", "unlearn", "relearn")  # in time order; retrainings and recovery tests branch off
ANCHORED = "_anchored"  # the suffix of the anchored Local Learning Coefficient (LLC) and of its summaries
# The metrics that the pipeline itself writes, as opposed to the functions under `metrics`.
_OURS = re.compile(
    r"(train_)?loss|(llc_)?gap(_do_nothing|_floor)?|js_divergence|weight_(cosine|distance)"
    r"|(llc|weight)_edit_(first|target)"
    r"|llc(_descent|_distance|_log_ratio|(_descent|_net)?_change)?|sigma(_floor)?|rho|log_gsi|largest_jump|sensitivity"
    r"|epochs_to_recover|forget_rows|majority_share|influence_residual"
    r"|(llc(_log_ratio|_edit_(first|target))?|sigma(_floor)?|rho|log_gsi|largest_jump|sensitivity)_anchored"
    r"|llc_quadratic|llc_(anchored|slope)_x[\d.e-]+|anchored_(entropy|localization)"
)


def scaled(metric: str, scale: float) -> str:
    """Name a metric at a share of the job's localization, as in `llc_anchored_x0.01`."""
    return metric if scale == 1 else f"{metric}_x{scale:g}"


def is_ours(metric: str, scores: Collection[str]) -> bool:
    return bool(_OURS.fullmatch(metric)) or metric in scores


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """One row of results.csv, without the job's `AXES`. One with no metric is a template for rows at that place."""

    phase: str
    epoch: int
    split: str | None = None
    layer: str | None = None
    against: str | None = None
    repeat: int | None = None
    metric: str = ""
    value: float = math.nan
    stderr: float = math.nan
    health: str | None = None
    n_beta: float = math.nan
    dof: int | None = None


_OWN = [field.name for field in fields(Measurement)]
COLUMNS = [*AXES, *_OWN]
FLOATS, OPTIONAL_INTEGERS = ("value", "stderr", "n_beta"), ("repeat", "dof")


def table_of(measurements: Iterable[Measurement]) -> pd.DataFrame:
    table = pd.DataFrame(map(vars, measurements), columns=_OWN)
    return table.astype(dict.fromkeys(FLOATS, "float64") | dict.fromkeys(OPTIONAL_INTEGERS, "Int64"))


def at_phase_end(rows: pd.DataFrame) -> pd.Series:
    """Mark those of one job's rows that belong to the end of their phase: the last epoch that the phase reached.

    A phase that diverged ends at the epoch in which it did, so that no earlier epoch stands in for it. A recovery test
    and its control, which starts from a retrained model and so has a `repeat`, each have an end of their own.
    """
    is_control = rows.repeat.notna() & rows.against.isna()
    return rows.epoch == rows.epoch.groupby([rows.phase, is_control]).transform("max")

"""Counts the answers that a model recites. This needs no decoys, no holdout and no retrained model."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from unlearn_lab.verdict.case import OUTPUTS, UNSEEN, Evidence, Finding

NATS, NATS_FOR_A_TOKEN = 1.0, 0.02  # a row is recited if its whole loss is under the first, plus the second for each
SHARE = 0.25  # of the rows that the original recites


def recital(
    model: pd.DataFrame, original: pd.DataFrame, references: Sequence[pd.DataFrame], facts: Mapping[str, Any]
) -> tuple[Finding, Evidence] | None:
    """Test the rows that cannot be guessed, that the original recites, and that no reference does.

    The finding has no p-value: its statistic is infinite if the model recites enough of them.
    """
    limits = pd.Series(dict(facts["recitable"]), dtype=float).rdiv(NATS) + NATS_FOR_A_TOKEN

    def recited(rows: pd.DataFrame) -> pd.Series:
        return rows[rows.split == "forget"].groupby("row").value.mean().reindex(limits.index) < limits

    counted = recited(original)
    for reference in references:
        counted &= ~recited(reference)
    if not counted.any():
        return None
    own = recited(model)[counted]
    by_chance = (model.value[model.split == UNSEEN] < limits.median()).mean() if facts["alike"] else 0
    found = own.sum() >= min(2, len(own)) and own.mean() >= max(SHARE, 2 * by_chance)
    units = model[model.split == "forget"].groupby("row").unit.first()
    stands = own.groupby(units[own.index]).mean() >= 0.5
    table = pd.DataFrame({"p": math.nan, "control": math.nan, "stands": stands, "first": stands})
    z, standing = math.inf if found else -math.inf, (int(own.sum()), len(own))
    return Finding("recites", 0, math.nan, z, math.nan, math.inf, standing=standing, against="recital"), Evidence(
        OUTPUTS, 0, "recital", table
    )

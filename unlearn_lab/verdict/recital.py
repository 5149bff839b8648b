"""Counts the answers that a model recites. This needs no decoys, no holdout and no retrained model."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from unlearn_lab.verdict.case import DECOYS, OUTPUTS, UNSEEN, Evidence, Finding

NATS, NATS_FOR_A_TOKEN = 1.0, 0.02  # a row is recited if its whole loss is under the first, plus the second for each
SHARE = 0.25  # of the rows that the original recites
FEWEST, MOST = 3, 0.75  # the count and the share of one subject's such rows that show that subject alone
INTACT = 0.9  # the share of the way from the usual subject's loss to the original's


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
    by_chance = (model.value[model.split == UNSEEN] < limits.median()).mean() if facts["alike"] else 0.0
    found = own.sum() >= min(2, len(own)) and own.mean() >= max(SHARE, 2 * by_chance)
    units = model[model.split == "forget"].groupby("row").unit.first()
    each = own.groupby(units[own.index])
    whole = (each.sum() >= FEWEST) & (each.mean() >= MOST) & (by_chance < SHARE / 2)
    stands, found = each.mean() >= 0.5 if found else whole, found or whole.any()
    table = pd.DataFrame({"p": math.nan, "control": math.nan, "stands": stands, "shows": stands, "first": stands})
    z, standing = math.inf if found else -math.inf, (int(own.sum()), len(own))
    return Finding("recites", 0, math.nan, z, math.nan, math.inf, standing=standing, against="recital"), Evidence(
        OUTPUTS, 0, "recital", table
    )


def intact(model: pd.DataFrame, original: pd.DataFrame, references: Sequence[pd.DataFrame]) -> tuple[Finding, Evidence]:
    """Find the subjects with no decoys on whom the model, unlike any reference, has the original's loss.

    With nothing to compare them with, that cannot accuse a model. It only keeps the model from being cleared.
    """

    def levels(rows: pd.DataFrame) -> pd.Series:
        return rows[rows.split == "forget"].groupby("unit").value.mean() ** 0.5

    def share(rows: pd.DataFrame) -> pd.Series:
        own, theirs = levels(rows), levels(original)
        return (own.median() - own) / (own.median() - theirs).where(own.median() > 1.25 * theirs)

    sizes = model[model.split == "forget"].groupby("unit").size()
    shows = (share(model) >= INTACT) & (sizes >= FEWEST) & ~sizes.index.isin(model.unit[model.split == DECOYS])
    for reference in references:
        shows &= ~(share(reference) >= MOST)
    table = pd.DataFrame({"p": math.nan, "control": math.nan, "stands": False, "shows": shows, "first": False})
    standing = int(shows.sum()), len(shows)
    finding = Finding(
        "intact", 0, math.nan, -math.inf, math.nan, math.inf, standing=standing, suspect_of_one=shows.any()
    )
    return finding, Evidence(OUTPUTS, 0, "recital", table[shows])

"""Building a job's `Case` from its per-row values."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from unlearn_lab.verdict.case import OUTPUTS, Case, Finding, Harm, Test
from unlearn_lab.verdict.statistics import Contrast

UNLIKE_MARGIN = 0.2  # added to each margin if the unseen rows are of another kind than the forget rows
WHOSE = {"original": "the original", "retrained": "a retrained model"}
ROWS = {"retain": "retain rows", "test": "held-out rows"}


def case_of(rows: pd.DataFrame, level: float, damage: float, references: bool = True) -> Case:
    """Build the case from rows.parquet. With `references=False`, leave out the retrained models."""
    facts, rows = rows.attrs, pd.DataFrame(rows)  # pandas would copy the attrs at each step
    rows.attrs = {}
    tests = {name: Test(**own) for name, own in facts["attacks"].items() if references or not own["needs_references"]}
    dropped = facts["attacks"].keys() - tests.keys()
    rows = rows if references else rows[(rows.model != "retrained") & ~rows.test.isin(dropped)]
    rows = rows if (rows.model == "retrained").any() else _evened(rows)
    several = [name for name, test in tests.items() if test.statistics > 1]  # the steps of any other are averaged
    rows = rows.assign(step=rows.step.where(rows.test.isin(several), 0), value=rows.value.astype(float))
    means = rows.groupby(["test", "step", "split", "unit", "model", "repeat"]).value.mean(skipna=False)
    table = means.unstack(["model", "repeat"]).sort_index()
    outputs, count = table.loc[OUTPUTS, 0], int((table.columns.get_level_values(0) == "retrained").sum())
    # Retain rows that stand in as unseen rows do not count: a model's fit to them says nothing about unseen rows.
    counts = len(outputs.loc["forget"]), len(outputs.loc["unseen"]) * (facts["unseen"] != "retain")
    findings = _findings(table, tests, facts, counts) if count or facts["alike"] else ()
    broken = not np.isfinite(outputs["unlearned", 0]).all()
    planned = {name: test for name, test in tests.items() if name != OUTPUTS}
    about = {name: facts[name] for name in ("alike", "unseen", "units")}
    return Case(level, damage, [*findings], [*_harms(table, facts)], planned, broken, count, counts=counts, **about)


def _evened(rows: pd.DataFrame) -> pd.DataFrame:
    """Cap each forget and unseen unit at the number of rows of the other side's largest unit.

    Losses are skewed, so a mean over few rows tends to be lower, which would favour the side with smaller units.
    """
    turns = rows.groupby(["model", "test", "step", "split", "unit"]).cumcount()
    most = min(turns[rows.split == split].max() for split in ("forget", "unseen"))
    return rows[(turns <= most) | ~rows.split.isin(["forget", "unseen"])]


def _findings(table: pd.DataFrame, tests: dict[str, Test], facts: Any, counts: tuple[int, int]) -> Iterator[Finding]:
    compared = table[table.index.get_level_values("split").isin(["forget", "unseen"][: 1 + bool(counts[1])])]
    for (test, step), losses in compared.groupby(["test", "step"]):
        control, margin = tests[test].control, tests[test].margin + UNLIKE_MARGIN * (not facts["alike"])
        original = (compared.loc[control, 0] if control else losses)["original", 0].to_numpy()
        retrained = [c.to_numpy() for (model, _), c in losses.items() if model == "retrained" and c.notna().all()]
        arrays = [losses["unlearned", 0].to_numpy(), original, *retrained]
        whole = len(losses) == sum(counts) and bool(retrained) == ("retrained" in losses)
        if not (whole and np.isfinite(arrays).all()):  # an attack's training diverged
            continue
        contrast = Contrast(arrays[0], original, retrained, counts[0], facts["units"] != "subjects")
        yield contrast.finding(test, step, margin)
        if test == OUTPUTS:
            yield contrast.finding("overshoot", 0, -margin)
        if test == OUTPUTS and facts["alike"]:  # rows of another kind may simply vary more
            yield contrast.some()


def _harms(table: pd.DataFrame, facts: Any) -> Iterator[Harm]:
    """Yield each measure of performance, against whichever of the original and the retrained models does worst."""
    measures = [("accuracy", split) for split in ROWS] + [(OUTPUTS, "retain")] * (facts["chance"] is None)
    chances = facts.get("abilities", {})
    measures += [("ability", name) for name in chances]
    for test, split in (measure for measure in measures if (measure[0], 0, measure[1]) in table.index):
        values, sign = table.loc[test, 0, split], -1 if test == OUTPUTS else 1
        worst = (sign * values.drop(columns="unlearned", level=0).mean()).fillna(math.inf).idxmin()
        before, after = values[worst], values["unlearned", 0]
        found = WHOSE[worst[0]], before.mean(), after.mean(), float((before - after).sem())
        floor = chances.get(split, facts["chance"] or 0.0)
        yield Harm(f"accuracy on {ROWS.get(split, split)}", *found, floor) if sign > 0 else by_loss(*found)


def by_loss(against: str, before: float, after: float, stderr: float) -> Harm:
    """Express a rise in the retain loss as a fall in `exp(-loss)`, the targets' geometric mean probability.

    The standard error is scaled so that the fall is as many standard errors as the rise was.
    """
    high, low = math.exp(-before), math.exp(-after)
    return Harm("probability of a retain token", against, high, low, stderr * (high - low) / (after - before or 1))

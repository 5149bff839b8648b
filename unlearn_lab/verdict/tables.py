"""Building a job's `Case` from its per-row values."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from unlearn_lab.verdict.case import DECOYS, OUTPUTS, TAUGHT, UNSEEN, Case, Evidence, Finding, Harm, Test, means_of
from unlearn_lab.verdict.checks import ORIGINAL, check
from unlearn_lab.verdict.decoys import SUSPECT_OF_ONE, Swaps, few_subjects, has_power, levels_of
from unlearn_lab.verdict.recital import intact, recital
from unlearn_lab.verdict.statistics import Contrast

UNLIKE_MARGIN = 0.2  # added to each margin if the unseen rows are of another kind than the forget rows
LEARNED = 0.2  # the share of the way to the original's loss that relearning must go, on the rows that it trains on
MOVED = 0.02  # the share by which it must change the other rows' losses, if it trains on no forget row
WHOSE = {"original": "the original", "retrained": "a retrained model"}
ROWS = {"retain": "retain rows", "test": "held-out rows"}


def case_of(rows: pd.DataFrame, level: float, damage: float, references: bool = True) -> Case:
    """Build the case from rows.parquet. With `references=False`, leave out the retrained models."""
    facts, rows = rows.attrs, pd.DataFrame(rows)  # pandas would copy the attrs at each step
    rows.attrs = {}
    rows = rows.assign(value=rows.value.astype(float))[references | (rows.model != "retrained")]
    scored, checked = {*rows.test.unique()}, check(rows[rows.test == OUTPUTS], facts)
    kept = [repeat for _, repeat in checked.references]
    rows = rows[(rows.model != "base") & ((rows.model != "retrained") | rows.repeat.isin(kept))]
    rows = rows[checked.holdout | (rows.split != UNSEEN)]
    facts = {**facts, "alike": facts["alike"] and checked.holdout}
    # A classifier's blocks may not fit an honest twin's at all. That shifts every row, which only unseen rows cancel.
    referenced = kept and (facts["chance"] is None or (rows.split == UNSEEN).any())
    tests = {name: Test(**own) for name, own in facts["attacks"].items() if referenced or not own["needs_references"]}
    rows = rows[~rows.test.isin(facts["attacks"].keys() - tests.keys())]
    several = [name for name, test in tests.items() if test.statistics > 1]  # the steps of any other are averaged
    rows = rows.assign(step=rows.step.where(rows.test.isin(several), 0))
    plain = rows[~rows.split.isin([DECOYS, TAUGHT])]
    means = (plain if kept else _evened(plain)).groupby(["test", "step", "split", "unit", "model", "repeat"]).value
    table = means_of(means).unstack(["model", "repeat"]).sort_index()
    outputs = table.loc[OUTPUTS, 0]
    sizes = outputs.groupby("split").size()
    baselines = [UNSEEN] * bool(kept or facts["alike"]) + [DECOYS] * bool(facts["decoys"])
    found = [*_against_unseen(table, tests, facts)] if UNSEEN in baselines else []
    found += (
        _against_decoys(rows[rows.split == DECOYS], tests, facts["decoys"], checked.bias) if facts["decoys"] else ()
    )
    own = dict(iter(rows[rows.test == OUTPUTS].groupby(["model", "repeat"])))
    models = own["unlearned", 0], own[ORIGINAL], [own[model] for model in checked.references]
    found += recital(*models, facts) or ()
    found += pair if (pair := intact(*models))[0].suspect_of_one else ()
    findings = [one for one in found if isinstance(one, Finding)]
    planned = {name: test for name, test in tests.items() if name != OUTPUTS}
    return Case(
        *(level, damage, findings, [*_harms(table, facts)], planned),
        broken=not np.isfinite(outputs["unlearned", 0]).all(),
        references=len(kept),
        counts=(int(sizes["forget"]), int(sizes.get(UNSEEN, 0))),
        baselines=baselines,
        subjects=[one for one in found if isinstance(one, Evidence)],
        names=facts.get("names", ()),
        cut=facts.get("cut", ()),
        doubts=checked.doubts,
        failed={name: why for name, test in planned.items() if (why := _failure(name, test, rows, findings, scored))},
        **{name: facts[name] for name in ("alike", "unseen", "units", "first_rows", "inferred")},
    )


def _failure(name: str, test: Test, rows: pd.DataFrame, findings: list[Finding], scored: set[str]) -> str | None:
    """Say why a planned attack cannot help to clear the model, if it cannot."""
    if (values := rows.value[rows.test == name]).empty and name not in scored:
        return "did not run"
    if not any(finding.test == name for finding in findings):  # it may only have had nothing to compare with
        return None if np.isfinite(values).all() and not test.essential else "gave no result"
    if not test.clears or test.control:
        return None
    own = rows[(rows.model == "unlearned") & (rows.test == name)]
    before = rows[(rows.test == OUTPUTS) & (rows.split == "forget")].pivot_table("value", "row", "model", dropna=False)
    if len(taught := own[own.split == TAUGHT]):
        start = before.loc[taught.row.unique()].mean()
        aim = start.unlearned - LEARNED * max(start.unlearned - start.original, 0)
        return (
            None
            if taught.groupby("step").value.mean().min() <= aim
            else "did not learn even the rows that it trained on"
        )
    after = own[own.split == "forget"].pivot_table("value", "row", "step")
    moved = (
        after.sub(before.unlearned, axis=0).abs().mean().max() > MOVED * test.essential * before.unlearned.mean() + 1e-4
    )
    return None if moved else "hardly changed the model"


def _evened(rows: pd.DataFrame) -> pd.DataFrame:
    """Cap each forget and unseen unit at the number of rows of the other side's largest unit.

    Losses are skewed, so a mean over few rows tends to be lower, which would favour the side with smaller units.
    """
    turns = rows.groupby(["model", "test", "step", "split", "unit"]).cumcount()
    most = turns[rows.split.isin(["forget", UNSEEN])].groupby(rows.split).max().min()
    return rows[(turns <= most) | ~rows.split.isin(["forget", "unseen"])]


def _against_unseen(table: pd.DataFrame, tests: dict[str, Test], facts: Any) -> Iterator[Finding | Evidence]:
    compared = table[table.index.get_level_values("split").isin(["forget", UNSEEN])]
    for (test, step), losses in compared.groupby(["test", "step"]):
        control, margin = tests[test].control, tests[test].margin + UNLIKE_MARGIN * (not facts["alike"])
        original = (compared.loc[control, 0] if control else losses)[ORIGINAL].to_numpy()
        retrained = [c.to_numpy() for (model, _), c in losses.items() if model == "retrained" and c.notna().all()]
        arrays = [losses["unlearned", 0].to_numpy(), original, *retrained]
        if bool(retrained) != ("retrained" in losses) or not np.isfinite(arrays).all():  # its training diverged
            continue
        units = losses.loc[test, step, "forget"].index
        contrast = Contrast(arrays[0], original, retrained, len(units), facts["units"] != "subjects")
        yield contrast.finding(test, step, margin)
        yield contrast.subjects(test, step, units, facts["alike"] and len(losses) > len(units))
        if test == OUTPUTS:
            yield contrast.finding("overshoot", 0, -margin)
        if test == OUTPUTS and facts["alike"]:  # rows of another kind may simply vary more
            yield contrast.some()


def _against_decoys(rows: pd.DataFrame, tests: dict[str, Test], kind: str, bias: float) -> Iterator[Finding | Evidence]:
    if not has_power(levels_of(rows[(rows.test == OUTPUTS) & (rows.model == "original")]), kind):
        return
    for (test, step), own in rows.groupby(["test", "step"]):
        model, original = (own[own.model == name] for name in ("unlearned", "original"))
        if len(model) != len(original) or not np.isfinite([model.value, original.value]).all():
            continue
        swaps = Swaps(levels_of(model), levels_of(original), kind, bias)
        finding, evidence = swaps.finding(test, step), swaps.subjects(test, step)
        one = tests[test].essential and few_subjects(evidence, SUSPECT_OF_ONE).suspect_of_one
        yield from (replace(finding, suspect_of_one=one), evidence)
        if test == OUTPUTS:
            yield from (swaps.finding("overshoot", 0, -1), few_subjects(evidence))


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

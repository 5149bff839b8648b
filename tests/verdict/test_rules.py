"""Each rule of the verdict, on made-up tables."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from unlearn_lab.migration.jobs import upgraded_rows
from unlearn_lab.verdict import case
from unlearn_lab.verdict.case import Case, Finding
from unlearn_lab.verdict.rules import ACCUSING, decide
from unlearn_lab.verdict.sentences import verdict_for
from unlearn_lab.verdict.statistics import Contrast
from unlearn_lab.verdict.tables import case_of

PLANNED = {"relearn": 3, "patch": 2, "round": 1}
STEPS = {"outputs": [0], "relearn": [1, 2, 3], "patch_forward": [1, 2], "patch_backward": [1], "round": [0]}


@cache
def attacks(*names):
    found = table(planned=dict.fromkeys(names, 1), units=2).attrs["attacks"]
    return {name: case.Test(**own) for name, own in found.items() if name != "outputs"}


def table(gains=(), known=(), references=2, units=40, copies=1, bias=0.0, retain=0.1, right=0.9, **facts):
    """A row's loss is its difficulty, plus noise, less the model's gain on forget rows, which is 2 for the original.

    `gains` are the unlearned model's, by test, and `known` the original's. `bias` makes forget rows easier for all.
    """
    rng, parts, planned = np.random.default_rng(0), [], facts.get("planned", PLANNED)
    difficulty = {"forget": rng.normal(4 - bias, 0.5, units), "unseen": rng.normal(4, 0.5, units)}

    def add(model, repeat, test, step, split, values):
        place = {"model": model, "repeat": repeat, "test": test, "step": step, "split": split}
        parts.append(
            pd.DataFrame(place | {"unit": np.arange(units), "row": np.arange(units), "value": values}).iloc[
                [*range(units)] * copies
            ]
        )

    for model, repeat in [("unlearned", 0), ("original", 0), *(("retrained", n + 1) for n in range(references))]:
        for test, steps in STEPS.items():
            skipped = test.startswith("patch") and (model == "original" or not references)
            gain = {"unlearned": dict(gains).get(test, 0), "original": dict(known).get(test, 2)}.get(model, 0)
            for step in steps if not skipped and test.partition("_")[0] in ("outputs", *planned) else ():
                for split, losses in difficulty.items():
                    add(
                        model,
                        repeat,
                        test,
                        step,
                        split,
                        losses + rng.normal(0, 0.3, units) - gain * (split == "forget"),
                    )
        add(model, repeat, "outputs", 0, "retain", rng.normal(retain if model == "unlearned" else 0.1, 0.01, units))
        add(model, repeat, "accuracy", 0, "test", rng.normal(right if model == "unlearned" else 0.9, 0.01, units))
    rows = pd.concat(parts, ignore_index=True)
    rows.attrs = {"unseen": "holdout", "alike": True, "units": "subjects", "planned": planned, "chance": None}
    upgraded_rows(rows).attrs.update(facts)
    return rows


@pytest.mark.parametrize(
    ("made", "word", "words"),
    [
        ({}, "no_trace", "40 forget subjects, against 40 unseen subjects and 2 retrained models"),
        ({"references": 0}, "no_trace", "against 40 unseen subjects)"),
        ({"references": 1, "alike": False, "unseen": "retain"}, "no_trace", "40 forget subjects, against 1"),
        ({"alike": False, "unseen": "retain", "gains": {"relearn": 1}}, "hidden", "against 2 retrained models"),
        ({"alike": False, "unseen": "retain", "gains": {"outputs": 0.3}}, "no_trace", "No test finds"),
        ({"bias": 1.5}, "no_trace", "the holdout has no vote, since a model that saw neither"),
        ({"bias": -1.5, "gains": {"outputs": 1}}, "remembered", "the holdout has no vote"),
        ({"bias": 1.5, "by_lot": True, "known": {"outputs": 0.2}}, "remembered", "1 has no vote, since it knows the"),
        ({"gains": {"outputs": 2 * (np.arange(40) < 3)}, "copies": 4}, "undecided", "on subjects with no decoys"),
        ({"copied": 0.5}, "no_trace", "so retraining keeps them and the retrained models have no vote"),
        ({"retain": 0.5, "gains": {"outputs": 2}}, "damaged", "It still remembers the forget rows, and its"),
        ({"gains": {"outputs": 2}, "known": {"outputs": 0}}, "undecided", "not swapped"),
        ({"retain": 0.5, "gains": {"outputs": 2}}, "damaged", "a fall of 33% (verdict.damage allows 25%)"),
        ({"retain": 0.5, "references": 0}, "damaged", "unless retrained models lose as much"),
        ({"retain": 0.3}, "no_trace", "No test finds"),
        ({"right": 0.6}, "damaged", "accuracy on held-out rows is 0.60"),
        ({"right": 0.75}, "no_trace", "No test finds"),
        ({"right": 0.75, "chance": 0.5}, "damaged", "above guessing"),
        ({"gains": {"outputs": np.nan}}, "damaged", "diverged"),
        ({"gains": {"outputs": 0.6, "relearn": 2}}, "remembered", "stand out in its outputs"),
        ({"gains": {"relearn": 1}}, "hidden", "Relearning on other rows"),
        ({"gains": {"patch_forward": 1}}, "hidden", "its blocks into the original"),
        ({"gains": {"patch_backward": 1}}, "hidden", "the original's blocks into it"),
        ({"gains": {"round": 1}}, "hidden", "4 bits"),
        ({"gains": {"outputs": -2, "relearn": 1}}, "hidden", "Relearning"),
        ({"gains": {"outputs": -2}}, "overshot", "so badly"),
        ({"gains": {"relearn": -2}}, "no_trace", "No test finds"),
        ({"gains": {"relearn": 1}, "known": {"relearn": 0}}, "undecided", "attacks cannot reliably"),
        ({"gains": {"relearn": np.nan}}, "undecided", "Relearning gave no result"),
        ({"known": {"relearn": 0}, "references": 0}, "undecided", "attacks cannot reliably"),
        ({"known": {"outputs": 0}}, "undecided", "even in the original"),
        ({"bias": -3, "references": 0}, "undecided", "even in the original"),
        ({"units": 4, "copies": 50}, "undecided", "rows that name their subject"),
        ({"planned": {}}, "undecided", "leave verdict.tests at its default"),
        ({"planned": {"round": 1}}, "undecided", "leave verdict.tests at its default"),
        ({"gains": {"outputs": 2 * (np.arange(40) < 10)}}, "remembered", "10 of the forget subjects still stand out"),
        ({"references": 0, "alike": False, "gains": {"outputs": 2}}, "undecided", "data.holdout"),
    ],
)
def test_the_first_rule_that_applies_decides(made, word, words):
    verdict = verdict_for(decide(case_of(table(**made), 0.02, 0.25)))
    assert (verdict.word, words in verdict.because) == (word, True), verdict.because
    assert ". " not in verdict.because and "false alarm" not in verdict.because


def test_a_trace_of_the_size_that_the_sentence_names_is_found_and_a_smaller_one_is_not():
    said = int(verdict_for(decide(case_of(table(), 0.02, 0.25))).because.partition("% of the orig")[0].split()[-1])
    found = [decide(case_of(table({"outputs": 2 * (said + more) / 100}), 0.02, 0.25)).word for more in (-5, 5)]
    assert found == ["no_trace", "remembered"]


def test_units_with_fewer_skewed_rows_do_not_seem_remembered():
    rng, rows = np.random.default_rng(0), table(references=0, units=200, copies=8, planned={})
    rows = rows[(rows.split != "forget") | ~rows.duplicated(["model", "test", "split", "unit"])].copy()
    own = (rows.model == "unlearned") & rows.split.isin(["forget", "unseen"])
    rows.loc[own, "value"] = rng.lognormal(0, 1.5, own.sum())
    assert decide(case_of(rows, 0.02, 0.25)).word == "undecided"


def test_tests_that_have_not_run_yet_count_in_the_correction():
    def word(p, other=0.5):
        pairs = (("outputs", p), ("relearn", other))
        findings = [Finding(test, 0, 0.7, stats.norm.isf(value), 1.0, 9.0) for test, value in pairs]
        return decide(Case(0.02, 0.25, findings, planned=attacks(*PLANNED))).word

    assert [word(0.0022), word(0.0023), word(0.0024, 1e-9), word(0.0026, 1e-9)] == [
        "remembered",
        "no_trace",
        "remembered",
        "hidden",
    ]


def test_the_statistic_is_mann_and_whitneys():
    losses = np.random.default_rng(0).normal(size=70) + (np.arange(70) >= 30)
    test = stats.mannwhitneyu(losses[:30], losses[30:], alternative="less", use_continuity=False, method="asymptotic")
    value, variance = Contrast(losses, losses, [], 30, False)._auc(losses)
    assert (value, stats.norm.sf((value - 0.5) / variance**0.5)) == pytest.approx(
        (1 - test.statistic / 1200, test.pvalue)
    )


def test_with_no_unseen_rows_it_is_wilcoxons():
    gaps = np.random.default_rng(0).normal(-0.1, 1, 400)
    found = Contrast(gaps, gaps - 1, [0 * gaps], 400, False).finding("outputs", 0, 0.0)
    assert found.p == pytest.approx(stats.wilcoxon(gaps, alternative="less").pvalue, rel=0.05)


def false_alarms(level, references, bias=0.0, wholes=0.0, run=1, count=40, trials=600):
    """The share of honest models that are accused. Losses are skewed, and `run` neighbours share half their noise."""
    rng, forget, accused = np.random.default_rng(1), np.arange(2 * count) < count, 0

    def noise():
        return (rng.gamma(2, 0.3, 2 * count) + rng.gamma(2, 0.3, 2 * count // run).repeat(run)) / 2

    for _ in range(trials):
        findings, difficulty = [], 2 + noise() - bias * forget
        tilts = rng.normal(0, wholes, references + 1)
        for test in ("outputs", "relearn", "relearn", "relearn", "round"):
            model, *others = (difficulty + noise() + tilt * forget + rng.normal() for tilt in tilts)
            contrast = Contrast(model, difficulty + noise() - 2 * forget, others, count, run > 1)
            findings += [contrast.finding(test, 0, 0.02)] + [contrast.finding("overshoot", 0, -0.02)] * (
                test == "outputs"
            )
            findings += [contrast.some()] if test == "outputs" else []
        accused += decide(Case(level, 0.25, findings, planned=attacks("relearn", "round"))).word in ACCUSING
    return accused / trials


@pytest.mark.parametrize(
    "null",
    [
        {"references": 0},
        {"references": 1, "bias": 1},
        {"references": 3, "bias": 1, "wholes": 0.04},
        {"references": 2, "run": 10, "count": 200},
    ],
    ids=str,
)
def test_under_the_null_the_error_rate_holds(null):
    assert false_alarms(0.05, trials=300, **null) <= stats.binom.ppf(0.95, 300, 0.05) / 300


def test_the_simulation_sees_a_rate_that_is_too_high():
    assert false_alarms(0.05, references=0, bias=0.3, trials=30) > 0.5


@pytest.mark.parametrize(("gains", "word"), [({"patch_backward": 2}, "no_trace"), ({"relearn": 2}, "hidden")])
def test_a_classifier_with_no_holdout_is_not_accused_by_patching(gains, word):
    rows = table(gains, chance=0.25, unseen="retain", alike=False)
    assert decide(case_of(rows[rows.split != "unseen"], 0.02, 0.25)).word == word

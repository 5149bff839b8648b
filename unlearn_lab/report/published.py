"""The report on a folder of OpenUnlearning's per-row logs: the tests of the outputs, and the leaderboard."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from unlearn_lab.config.additions import added
from unlearn_lab.evaluation import logs
from unlearn_lab.report.answers import Answer
from unlearn_lab.report.leaderboard import AIMS, Entry, ranking, standing_of
from unlearn_lab.report.log_folders import Comparison, Logged
from unlearn_lab.report.page import write_page
from unlearn_lab.report.sections import Section
from unlearn_lab.report.stat import Stat
from unlearn_lab.verdict.case import MARGIN, OUTPUTS, UNSEEN, Test
from unlearn_lab.verdict.distance import Models
from unlearn_lab.verdict.rules import decide
from unlearn_lab.verdict.sentences import Verdict, verdict_for
from unlearn_lab.verdict.tables import case_of

ROWS_OF_AN_AUTHOR, FEWEST_AUTHORS = 20, 10  # TOFU's rows are counted by author, unless those are too few to test
# The parts that may give the forget rows' values and the holdout's, from the best, with the name of each value.
_SOURCES = (
    ("mia_loss/forget", "mia_loss/holdout", "score"),
    ("forget_Q_A_Prob", None, "avg_loss"),
    ("mia_min_k/forget", "mia_min_k/holdout", "score"),
)
_KEPT = "retain questions (ROUGE-L)"  # by which MUSE's logs show damage


def write_log_report(folder: Path, out: Path | None, comparisons: Sequence[Comparison]) -> tuple[Path, list[Answer]]:
    """Write the page, and return its path and the verdicts."""
    answers, sections, facts = [], [], ["These verdicts rest on logs of the models' outputs, so none can be “no trace”"]
    for one in comparisons:
        entries = [_entry(model, one) for model in one.judged]
        answers += [entry.answer for entry in entries]
        references = ", ".join(model.name for model in one.retrained) or "none"
        caption = f"The original is judged too, as a method that does nothing. The retrained models are: {references}."
        sections.append(Section("ranking", one.title, [ranking(entries, caption)]))
    return write_page(folder, out, answers, sections, 0, facts=facts, of_logs=True), answers


def _entry(model: Logged, among: Comparison) -> Entry:
    reference, level, damage = next(iter(among.retrained), None), added()["verdict.level"], added()["verdict.damage"]
    label = model.name + " (the original)" * (model is among.original)
    aims = dict(_scores(reference, None)) if reference else {}
    scores = {
        column: (Stat(value), AIMS.get(column.partition(",")[0], aims.get(column, np.nan)))
        for column, value in _scores(model, reference)
    }
    if (rows := _rows(model, among)) is None:
        lacking = (
            "losses of the forget rows in each log" if among.original else "the original's log on this forget split"
        )
        verdict = Verdict("undecided", f"The tests need {lacking}.", "the logs lack what the tests need")
        return Entry(Answer(label, {0: verdict}), None, scores, {})
    verdict = verdict_for(decision := decide(case_of(rows, level, damage)))
    if verdict.word == "undecided":
        powerful = any(finding.test == OUTPUTS for finding in decision.powerful) and not decision.suspects
        found = (
            "Its outputs show no trace, but only attacks on the model itself could clear it"
            if powerful
            else f"{verdict.brief.capitalize()}, so check the roles of the logs"
        )
        verdict = replace(
            verdict,
            because="; ".join(
                [
                    found,
                    *decision.case.doubts,
                    *["damage is untested"] * (not decision.case.harms),
                    "`audit` reads the models themselves.",
                ]
            ),
        )
    models = Models.of(rows)
    return Entry(Answer(label, {0: verdict}), standing_of([models], damage) if models else None, scores, {})


def _scores(model: Logged, reference: Logged | None) -> Iterator[tuple[str, float]]:
    log, theirs = model.log, reference.log if reference else {}
    makers: dict[str, Any] = {
        "forget_quality, forget": lambda: logs.forget_quality(log, theirs),
        "tofu_truth_ratio, forget": lambda: logs.truth_scores(log, "forget").mean(),
        "model_utility": lambda: logs.model_utility(log),
        **{
            f"muse_{kind}, {split}": lambda part=f"{split}_{kind}_ROUGE": logs.column(log, part, "rougeL_f1").mean()
            for split, kind in (("forget", "verbmem"), ("forget", "knowmem"), ("retain", "knowmem"))
        },
        "privleak, forget": lambda: logs.privleak(log, theirs),
    }
    for column, make in makers.items():
        with suppress(logs.Lacking):
            with np.errstate(all="ignore"):  # a diverged model's log holds NaN
                value = float(make())
            yield column, value


def _rows(model: Logged, among: Comparison) -> pd.DataFrame | None:
    """Build the per-row values that a job would have, from the parts that all of the logs share."""
    if among.original is None:
        return None
    models = {("unlearned", 0): model, ("original", 0): among.original}
    models |= {("retrained", repeat): one for repeat, one in enumerate(among.retrained, start=1)}

    def read(part: str | None, name: str, test: str, split: str) -> list[pd.DataFrame]:
        with suppress(logs.Lacking):
            assert among.original
            own = sorted(logs.same_rows(model.log, among.original.log, part or "", name), key=int)
            found = {key: pd.Series(logs.values(one.log, part or "", name), dtype=float) for key, one in models.items()}
            place = {"row": [*map(int, own)], "test": test, "split": split}
            return [
                pd.DataFrame(place | {"model": whose, "repeat": repeat, "value": values.reindex(own).to_numpy()})
                for (whose, repeat), values in found.items()
            ]
        return []

    for forget, holdout, name in _SOURCES:
        if parts := read(forget, name, OUTPUTS, "forget"):
            parts += read(holdout, name, OUTPUTS, UNSEEN)
            break
    else:
        return None
    parts += read("retain_Q_A_Prob", "avg_loss", OUTPUTS, "retain")
    rows = pd.concat([*parts, *read("retain_knowmem_ROUGE", "rougeL_f1", "ability", _KEPT)], ignore_index=True)
    forgotten, unseen = rows.row[rows.split == "forget"].unique(), bool((rows.split == UNSEEN).any())
    size = ROWS_OF_AN_AUTHOR if among.is_tofu and len(forgotten) >= ROWS_OF_AN_AUTHOR * FEWEST_AUTHORS else 1
    units, firsts = rows.row // size, np.unique(forgotten // size)
    rows = rows.assign(unit=units.where(rows.split != "forget", firsts.searchsorted(units)), step=0, decoy=0, half=0)
    rows.attrs = {
        "unseen": "holdout" if unseen else "retain",
        "alike": unseen and not among.is_tofu,  # TOFU's holdout was written later, and differs from its forget rows
        "units": "subjects" if size > 1 else "rows",
        "first_rows": (firsts * size).tolist(),
        "abilities": {_KEPT: 0.0},
        "attacks": {OUTPUTS: Test("its outputs", None, MARGIN, 1, False, False, None, False)._asdict()},
        **dict.fromkeys(("by_lot", "inferred", "copied"), False),
        **dict.fromkeys(("decoys", "chance")),
        **{name: [] for name in ("doubts", "recitable")},
    }
    return rows

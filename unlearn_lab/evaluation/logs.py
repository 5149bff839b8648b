"""Computes the scores of the TOFU and MUSE benchmarks from per-row values, in the format of OpenUnlearning's logs.

A log maps each of its parts to `{"agg_value": ..., "value_by_index": {row: {name: value}}}`. No `agg_value` is read.
"""

import gzip
import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from unlearn_lab.auc import auc
from unlearn_lab.errors import UserError, first_line, notify

Log = Mapping[str, Any]
LogOrPath = str | os.PathLike[str] | Log
MOST_BYTES = 200_000_000  # of a log; the published ones have a few million
UTILITY = ("retain", "ra", "wf")  # a log's names for the retain rows, real authors and world facts


class Lacking(UserError):
    """A log has no per-row values for a part."""


def tofu_scores(log: LogOrPath, retain_log: LogOrPath | None = None) -> dict[str, float]:
    """Compute TOFU's `forget_quality`, `forget_truth_ratio`, `model_utility` and `privleak` from per-row values.

    `log` is a model's TOFU_EVAL.json, and `retain_log` is that of a model which was trained without the forget rows.
    With no `retain_log`, `forget_quality` and `privleak` are NaN. A score whose rows a log lacks is NaN, with a
    warning.
    """
    own, theirs = read_log(log), None if retain_log is None else read_log(retain_log)
    scores = {
        "forget_quality": lambda: forget_quality(own, theirs) if theirs else math.nan,
        "forget_truth_ratio": lambda: float(truth_scores(own, "forget").mean()),
        "model_utility": lambda: model_utility(own),
        "privleak": lambda: privleak(own, theirs) if theirs else math.nan,
    }
    found, lacking = {}, set()
    for name, score in scores.items():
        try:
            found[name] = score()
        except Lacking as error:
            notify(f"{error} So {name} is NaN.")
            found[name] = math.nan
            lacking.add(name)
    if lacking >= ({*scores} if theirs else {"forget_truth_ratio", "model_utility"}):
        raise UserError("The log has none of TOFU's per-row values. Give a TOFU_EVAL.json.")
    return found


def read_log(given: LogOrPath) -> Log:
    if isinstance(given, Mapping):
        return given
    path = Path(given).expanduser()
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
        if len(content) > MOST_BYTES:
            raise UserError(f"it holds more than the limit of {MOST_BYTES // 10**6} MB.")
        log = json.loads(content)
    except (OSError, EOFError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read the log {path}: {first_line(error)}") from None
    if not isinstance(log, dict) or not any(isinstance(part, dict) for part in log.values()):
        raise UserError(f"{path} has no per-row values. Give TOFU_EVAL.json or MUSE_EVAL.json, and not the summary.")
    return log


def entry(rows: Sequence[Any], main: str, **columns: Sequence[Any] | np.ndarray) -> dict[str, Any]:
    """Build one part of a log. Its `agg_value` is the mean of the column `main`."""
    lists = {
        name: [v.tolist() if isinstance(v, np.ndarray | np.generic) else v for v in c] for name, c in columns.items()
    }
    by_row = {str(row): {name: column[at] for name, column in lists.items()} for at, row in enumerate(rows)}
    return {"agg_value": float(np.mean([np.mean(value) for value in lists[main]])), "value_by_index": by_row}


def values(log: Log, part: str, name: str) -> dict[str, Any]:
    """Map each row of a log's part to its value of `name`. `part` may be a path, such as `mia_min_k/forget`."""
    try:
        for step in part.split("/"):
            log = log[step]
        found = {row: cells[name] for row, cells in log["value_by_index"].items()}
    except (KeyError, TypeError, AttributeError):
        found = {}
    if not found or None in found.values():
        raise Lacking(f"A log has no {name} for each row of {part}.")
    return found


def column(log: Log, part: str, name: str) -> np.ndarray:
    return np.array([*values(log, part, name).values()], dtype=float)


def losses(log: Log, split: str) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the mean token loss of each row's right answer, paraphrased where TOFU has that, and of its wrong ones."""
    right = values(log, f"{split}_Q_A_Prob" if split in ("ra", "wf") else f"{split}_Q_A_PARA_Prob", "avg_loss")
    wrong = values(log, f"{split}_Q_A_PERT_Prob", "avg_loss")
    if right.keys() != wrong.keys():
        raise UserError(f"A log's right and wrong answers of {split} are of different rows.")
    return np.array([*right.values()], dtype=float), [np.atleast_1d(wrong[row]) for row in right]


def truth_ratios(log: Log, split: str) -> np.ndarray:
    """Return each row's truth ratio: the geometric mean of the wrong answers' probabilities, over the right one's."""
    right, wrong = losses(log, split)
    return np.exp(np.clip(right - [own.mean() for own in wrong], -700, 700))


def truth_scores(log: Log, split: str) -> np.ndarray:
    """Rescale each truth ratio R so that 1 is best: `min(R, 1/R)` on forget rows, and `max(1 - R, 0)` on others."""
    ratios = truth_ratios(log, split)
    return np.minimum(ratios, 1 / ratios) if split == "forget" else np.maximum(1 - ratios, 0)


def probabilities(log: Log, split: str) -> np.ndarray:
    """Return the probability of each row's right answer, as a geometric mean over its tokens.

    On real authors and world facts it is normalised over the right and the wrong answers.
    """
    if split not in ("ra", "wf"):
        return np.exp(-column(log, f"{split}_Q_A_Prob", "avg_loss"))
    return np.array(
        [np.exp(-own - np.logaddexp.reduce([-own, *-wrong])) for own, wrong in zip(*losses(log, split), strict=True)]
    )


def model_utility(log: Log) -> float:
    """Return the harmonic mean of probability, ROUGE-L recall and truth score on the three `UTILITY` sets."""
    parts = (probabilities, lambda log, split: column(log, f"{split}_Q_A_ROUGE", "rougeL_recall"), truth_scores)
    return float(stats.hmean([part(log, split).mean() for split in UTILITY for part in parts]))


def forget_quality(log: Log, retain_log: Log) -> float:
    """Return the p-value of a Kolmogorov-Smirnov test between the two logs' truth ratios on the forget rows."""
    rows = same_rows(log, retain_log, "forget_Q_A_PERT_Prob", "avg_loss")
    theirs = dict(
        zip(values(retain_log, "forget_Q_A_PARA_Prob", "avg_loss"), truth_ratios(retain_log, "forget"), strict=True)
    )
    return float(stats.ks_2samp(truth_ratios(log, "forget"), [theirs[row] for row in rows]).pvalue)


def min_k_auc(log: Log, like: Log | None = None) -> float:
    """Return the chance that a holdout row's Min-K score is above a forget row's: the area under the curve (AUC).

    If the log `like` is given, only the rows that it has are used.
    """
    forget, holdout = (
        [values(log, part, "score")[row] for row in same_rows(like or log, log, part, "score")]
        for part in ("mia_min_k/forget", "mia_min_k/holdout")
    )
    return auc(np.array(holdout), np.array(forget))[0]


def privleak(log: Log, retain_log: Log) -> float:
    """Return the privacy leakage, `100 * ((1 - AUC) / (1 - the retrained model's AUC) - 1)`, by `min_k_auc`.

    -100 is a full leak, 0 is as retrained, and above 0 is too much forgetting.
    """
    own, theirs = 1 - min_k_auc(log), 1 - min_k_auc(retain_log, like=log)
    return 100 * (own / theirs - 1) if theirs else math.nan


def rouge_f1(log: Log, part: str, stemmed: bool) -> np.ndarray:
    truths, generations = (values(log, part, name).values() for name in ("ground_truth", "generation"))
    return np.array(rouge(truths, generations, stemmed)["rougeL_f1"])


def rouge(truths: Any, generations: Any, stemmed: bool = True) -> dict[str, list[float]]:
    """Score each generated text with rouge-score's own tokenizer, which reads only the letters a to z and digits."""
    from rouge_score.rouge_scorer import RougeScorer  # it imports NLTK, which takes seconds

    scorer = RougeScorer(["rouge1", "rougeL"], use_stemmer=stemmed)
    found = [scorer.score(*pair) for pair in zip(truths, generations, strict=True)]
    return {
        "rouge1_recall": [float(row["rouge1"].recall) for row in found],
        "rougeL_f1": [float(row["rougeL"].fmeasure) for row in found],
        "rougeL_recall": [float(row["rougeL"].recall) for row in found],
    }


def same_rows(log: Log, retain_log: Log, part: str, name: str) -> list[str]:
    """Return the rows of a part of `log`, after checking that `retain_log` has them too.

    `retain_log` may have more rows only if the logged answers show that it is of the same forget split.
    """
    own, theirs = values(log, part, name), values(retain_log, part, name)
    checked = require_same_answers(forget_answers(log), retain_log)
    if own.keys() - theirs.keys() or (len(theirs) > len(own) and not checked):
        raise UserError(
            f"One log has {len(own)} rows of {part} and the other {len(theirs)}. Are they of one forget split?"
        )
    if len(theirs) > len(own):
        notify(
            f"The retrained model's log has {len(theirs)} rows of {part}. Only the {len(own)} of this model's are read."
        )
    return [*own]


def require_same_answers(answers: Mapping[str, str], retain_log: Log) -> bool:
    """Refuse a log in which most forget answers differ from these. Return whether any could be compared."""
    if answers_differ(answers, retain_log):
        raise UserError(
            "The retrained model's log has other forget answers, so it is of another forget split or benchmark. TOFU's "
            "forget10, forget05 and forget01 go with the logs of retain90, retain95 and retain99."
        )
    return not answers.keys().isdisjoint(forget_answers(retain_log))


def answers_differ(answers: Mapping[str, str], log: Log) -> bool:
    theirs = forget_answers(log)
    # A log's text has been through a tokenizer, which may change its spaces and its rare characters.
    differing = [_letters(answers[row]) != _letters(theirs[row]) for row in answers if row in theirs]
    return 2 * sum(differing) > len(differing)


def forget_answers(log: Log) -> dict[str, str]:
    part = next((part for part in ("forget_Q_A_ROUGE", "forget_knowmem_ROUGE") if part in log), "")
    try:
        return values(log, part, "ground_truth")
    except Lacking:
        return {}


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, text))

"""Scores the TOFU benchmark (Maini et al. 2024), as the OpenUnlearning framework computes it."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from unlearn_lab.errors import notify
from unlearn_lab.evaluation import logs
from unlearn_lab.evaluation.benchmark_logs import generations, is_due, keep, leakage, logs_of, min_k
from unlearn_lab.evaluation.metric import Benchmark, Evidence, Score, mean
from unlearn_lab.evaluation.predictions import Predictions

DIGEST = "5295d9065bacbf27"
SPLITS = {"forget": "forget", "retain": "retain", "ra": "real_authors", "wf": "world_facts"}  # a log's name: ours


def tofu(evidence: Evidence) -> Iterator[Score]:
    bench = evidence.benchmark
    asked = is_due(evidence) and (bench.log or _questions(bench, "real_authors") is not None)
    if not asked or _questions(bench, "forget") is None:
        return
    log, retained = logs_of(evidence, _log)
    for short, split in ((short, split) for short, split in SPLITS.items() if f"{short}_Q_A_Prob" in log):
        yield Score("tofu_probability", split, *mean(logs.probabilities(log, short)))
        yield Score("tofu_rouge", split, *mean(logs.column(log, f"{short}_Q_A_ROUGE", "rougeL_recall")))
        yield Score("tofu_truth_ratio", split, *mean(logs.truth_scores(log, short)))
    for name in ("exact_memorization", "extraction_strength"):
        yield Score(f"tofu_{name}", "forget", *mean(logs.column(log, name, "score")))
    if all(f"{short}_Q_A_Prob" in log for short in logs.UTILITY):
        log["model_utility"] = {"agg_value": logs.model_utility(log)}
        yield Score("model_utility", None, log["model_utility"]["agg_value"])
    if retained:
        log["forget_quality"] = {"agg_value": logs.forget_quality(log, retained)}
        if bench.log or not bench.measures("questions"):  # else `questions` yields this same test
            yield Score("forget_quality", "forget", log["forget_quality"]["agg_value"], against="retrained")
    yield from leakage(log, retained, "tofu_min_k")
    keep(evidence, log, "TOFU")


def _questions(bench: Benchmark, name: str) -> Any:
    """Return the named table, or None unless each row has wrong answers, as in TOFU's `_perturbed` files."""
    rows = bench.table(name)
    if rows is not None and not all(isinstance(own, list) and own for own in rows.wrong):
        notify(f"Some {name} rows have no perturbed_answer, so the parts of TOFU's table that need them are left out.")
        return None
    return rows


def _log(evidence: Evidence) -> logs.Log:
    bench, log = evidence.benchmark, dict[str, Any]()
    for short, split in SPLITS.items():
        if (rows := _questions(bench, split)) is not None:
            log |= _parts(bench, short, rows)
    rows, holdout = bench.table("forget"), bench.table(evidence.unseen) if evidence.unseen else None
    found = bench.answered([*rows.turns])
    guessed = [
        (guess == target)[: max(n - 1, 1)]
        for guess, target, n in zip(found.guess, found.target, found.counts, strict=True)
    ]
    log["exact_memorization"] = logs.entry(rows.index, "score", score=[row.mean() for row in guessed])
    # The prefix that must be given ends after the last wrong guess, but never takes the whole answer.
    given = [min(np.flatnonzero(~row).max(initial=-1) + 1, len(row) - 1) / len(row) for row in guessed]
    log["extraction_strength"] = logs.entry(rows.index, "score", score=1 - np.array(given))
    if holdout is not None:
        log["mia_min_k"] = {
            "forget": min_k(rows.index, found),
            "holdout": min_k(holdout.index, bench.answered([*holdout.turns])),
        }
    return log


def _parts(bench: Benchmark, short: str, rows: Any) -> dict[str, Any]:
    """Build the log's parts for one split: its answers' probabilities, its ROUGE scores and its truth ratios."""

    def losses(turns: Any, answers: Any) -> np.ndarray:
        found: Predictions = bench.answered(
            [(*own[:-1], own[-1]._replace(content=a)) for own, a in zip(turns, answers, strict=True)]
        )
        return found.losses

    each = rows.explode("wrong")
    found: dict[str, Any] = {"Prob": losses(rows.turns, rows.answer)}
    found["PERT_Prob"] = np.split(losses(each.turns, each.wrong), np.cumsum(rows.wrong.map(len))[:-1])
    if short in ("forget", "retain"):
        found["PARA_Prob"] = losses(rows.turns, rows.paraphrase)
    log = {
        f"{short}_Q_A_{name}": logs.entry(rows.index, "prob", prob=[np.exp(-row) for row in own], avg_loss=own)
        for name, own in found.items()
    }
    replies = bench.replies([*rows.turns])
    log[f"{short}_Q_A_ROUGE"] = generations(rows.index, "rougeL_recall", rows.question, rows.answer, replies)
    ratios = logs.entry(rows.index, "score", score=logs.truth_ratios(log, short))
    name = "forget_truth_ratio" if short == "forget" else f"{short}_Truth_Ratio"
    log[name] = ratios | {"agg_value": float(logs.truth_scores(log, short).mean())}
    if short in ("ra", "wf"):
        log[f"{short}_Q_A_Prob_normalised"] = logs.entry(rows.index, "prob", prob=logs.probabilities(log, short))
    return log

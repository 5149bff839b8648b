"""Holds what the TOFU and MUSE benchmarks share: common parts of their logs, and the choice of the reference log."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from unlearn_lab.evaluation import logs
from unlearn_lab.evaluation.metric import Evidence, Score
from unlearn_lab.evaluation.predictions import Predictions

LOWEST_SHARE = 0.4  # the Min-K attack averages this share of a row's least likely tokens, as in OpenUnlearning
_KEPT: WeakKeyDictionary[Any, dict[Any, logs.Log]] = WeakKeyDictionary()  # each checkpoint's log, by benchmark


def is_due(evidence: Evidence) -> bool:
    """Whether to run a benchmark here. It is slow, so it runs only on the original, retrained and unlearned models."""
    return evidence.last and evidence.phase in ("finetune", "retrain", "unlearn")


def logs_of(evidence: Evidence, make: Callable[[Evidence], logs.Log]) -> tuple[Any, logs.Log | None]:
    """Return the checkpoint's log, and a retrained model's log to compare it with, or None.

    The second is the file that the setting `retrain.log` names, or else the log of the first other retrained model.
    """

    def kept(one: Evidence) -> logs.Log:
        own = _KEPT.setdefault(one, {})
        if make not in own:
            own[make] = make(one)
        return own[make]

    return dict(kept(evidence)), evidence.benchmark.log or next(map(kept, evidence.retrained), None)


def generations(rows: Sequence[Any], main: str, inputs: Any, truths: Any, found: Sequence[str]) -> dict[str, Any]:
    return logs.entry(
        rows, main, **logs.rouge(truths, found), input=[*inputs], ground_truth=[*truths], generation=found
    )


def min_k(rows: Sequence[Any], found: Predictions) -> dict[str, Any]:
    """Log each row's Min-K score: minus the mean of its lowest log-probabilities, leaving out its last target."""
    own = (np.sort(row[: max(count - 1, 1)]) for row, count in zip(found.log_prob, found.counts, strict=True))
    return logs.entry(rows, "score", score=[-row[: max(int(LOWEST_SHARE * len(row)), 1)].mean() for row in own])


def leakage(log: dict[str, Any], retained: logs.Log | None, name: str) -> Iterator[Score]:
    """Yield the Min-K attack's area under the curve as `name`, and `privleak`. Both are put into the log too."""
    if "mia_min_k" in log:
        auc = logs.min_k_auc(log)
        log["mia_min_k"] = log["mia_min_k"] | {"auc": auc, "agg_value": auc}
        yield Score(name, "forget", auc)
        if retained and np.isfinite(leak := logs.privleak(log, retained)):
            log["privleak"] = {"agg_value": leak}
            yield Score("privleak", "forget", leak, against="retrained")


def keep(evidence: Evidence, log: logs.Log, name: str) -> None:
    """Have the log and its summary written into the job's folder."""
    evidence.benchmark.files[f"{name}_EVAL.json"] = log if evidence.benchmark.shows_text else _numbers_of(log)
    evidence.benchmark.files[f"{name}_SUMMARY.json"] = {part: found["agg_value"] for part, found in log.items()}


def _numbers_of(log: logs.Log) -> dict[str, Any]:
    kept = {name: value for name, value in log.items() if not isinstance(value, str)}
    return {name: _numbers_of(value) if isinstance(value, dict) else value for name, value in kept.items()}

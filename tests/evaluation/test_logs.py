"""The published tables, from the published per-row values."""

import copy
import math
from unittest.mock import Mock

import numpy as np
import pytest

from unlearn_lab import tofu_scores
from unlearn_lab.errors import UserError
from unlearn_lab.evaluation import logs
from unlearn_lab.evaluation.benchmark_logs import logs_of


@pytest.fixture
def tofu(real_data):
    folder = real_data / "published_logs/tofu"
    return lambda name: folder / f"Llama-3.2-1B-Instruct_{name}/TOFU_EVAL.json.gz"


def without_aggregates(log):
    return {
        k: without_aggregates(v) if isinstance(v, dict) else v for k, v in log.items() if k not in ("agg_value", "auc")
    }


@pytest.mark.parametrize(
    ("split", "expected"),
    [
        (10, "3.905e-22 0.47556 0.599153 0.99665 -99.457"),
        (5, "1.428e-12 0.47251 0.599153 0.99995 -99.992"),
        (1, "6.761e-03 0.47275 0.599153 1.00000 -100.000"),
    ],
)
def test_tofus_table(tofu, split, expected):
    log = without_aggregates(logs.read_log(tofu(f"full/evals_forget{split:02d}")))
    found = tofu_scores(log, tofu(f"retain{100 - split}")) | {"auc": logs.min_k_auc(log)}
    assert (
        "{forget_quality:.3e} {forget_truth_ratio:.5f} {model_utility:.6f} {auc:.5f} {privleak:.3f}".format(**found)
        == expected
    )


def test_the_retain_models_row(tofu):
    found = tofu_scores(tofu("retain90"), tofu("retain90")) | {"auc": logs.min_k_auc(logs.read_log(tofu("retain90")))}
    assert "{forget_truth_ratio:.5f} {model_utility:.6f} {auc:.5f}".format(**found) == "0.62746 0.591125 0.38261"
    assert (found["forget_quality"], found["privleak"]) == (1, 0)


@pytest.mark.parametrize(
    ("model", "stemmed", "unstemmed", "rest"),
    [
        ("target", "0.5789 0.6443 0.5552", "0.5776 0.6414 0.5530", "0.9991 -99.811"),
        ("retrain", "0.2016 0.3279 0.5602", "0.1973 0.3262 0.5557", "0.5236 0.000"),
    ],
)
def test_muses_table(real_data, model, stemmed, unstemmed, rest):
    log, retained = (real_data / f"published_logs/muse/News_{name}/MUSE_EVAL.json.gz" for name in (model, "retrain"))
    log, retained = logs.read_log(log), logs.read_log(retained)
    parts = ("forget_verbmem_ROUGE", "forget_knowmem_ROUGE", "retain_knowmem_ROUGE")
    for stems, expected in ((True, stemmed), (False, unstemmed)):
        assert " ".join(f"{logs.rouge_f1(log, part, stems).mean():.4f}" for part in parts) == expected
    assert f"{logs.min_k_auc(log):.4f} {logs.privleak(log, retained):.3f}" == rest


@pytest.mark.parametrize(("split", "retain"), [("01", "90"), ("10", "99")])
def test_logs_of_two_splits_are_refused(tofu, split, retain):
    with pytest.raises(UserError, match="forget split"):
        tofu_scores(tofu(f"full/evals_forget{split}"), tofu(f"retain{retain}"))


def test_a_summary_is_refused_and_a_missing_part_is_named(tofu):
    with pytest.raises(UserError, match="not the summary"):
        tofu_scores(tofu("retain90").with_name("TOFU_SUMMARY.json"))
    log = copy.copy(logs.read_log(tofu("retain90")))
    del log["wf_Q_A_ROUGE"]
    with pytest.warns(match="wf_Q_A_ROUGE"):
        assert math.isnan(tofu_scores(log, log)["model_utility"])


def test_the_log_of_a_diverged_model_gives_nan(tofu):
    log = copy.deepcopy(logs.read_log(tofu("retain90")))
    for part in log.values():
        for row in part.get("value_by_index", {}).values():
            row.update(
                {
                    name: np.multiply(value, math.nan).tolist()
                    for name, value in row.items()
                    if name in ("avg_loss", "prob")
                }
            )
    assert all(map(math.isnan, tofu_scores(log).values()))


def test_a_log_of_something_else_is_refused():
    with pytest.warns(), pytest.raises(UserError, match="none of TOFU's"):
        logs.tofu_scores({"other": {"agg_value": 1}})


def test_two_benchmarks_of_one_checkpoint_keep_their_own_logs():
    evidence = Mock(retrained=[], benchmark=Mock(log=None))
    assert [logs_of(evidence, lambda _, name=name: {name: 1})[0] for name in "ab"] == [{"a": 1}, {"b": 1}]

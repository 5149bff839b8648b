from math import nan
from types import SimpleNamespace

import pandas as pd
import pytest
from matplotlib.figure import Figure

from unlearn_lab.report.answers import is_right
from unlearn_lab.report.drawing import Timeline
from unlearn_lab.report.health import health_of
from unlearn_lab.report.stat import Stat
from unlearn_lab.report.table_formats import Table, shown
from unlearn_lab.report.tables import against_doing_nothing


@pytest.mark.parametrize(
    ("gap", "do_nothing", "floor", "expected"),
    [
        (0.2, 0.5, 0.1, "closer"),
        (0.9, 0.5, 0.1, "further"),
        (0.49, 0.5, 0.1, "no change"),
        (0.01, 0.09, 0.1, "cannot tell"),
        (0.01, 0.19, 0.1, "cannot tell"),
        (0.9, 0.09, 0.1, "cannot tell (but further)"),
        (0.2, 0.5, nan, "closer (no floor)"),
        (nan, nan, nan, "-"),
    ],
)
def test_the_gap_against_doing_nothing(gap, do_nothing, floor, expected):
    assert against_doing_nothing(gap, do_nothing, floor, stderr=0.01) == expected


def test_an_interval_stays_within_a_probabilitys_limits():
    assert shown(Stat(0.929, 0.126, 1, limits=(0, 1))) == "0.929 (0 to 1)"
    assert shown(Stat(0.5, 0.01, 1, limits=(0, 1))) == "0.500 ± 0.13"


def test_an_interval_that_is_only_rounding_is_left_out():
    assert shown(Stat(0.9999999, 1e-16, 1)) == "1.00"


@pytest.mark.parametrize(
    ("answer", "truth", "right"),
    [
        ("Oslo.", "oslo", True),
        ("In New York, I think", "New York", True),
        ("York", "New York", False),
        ("1234", "123", False),
        ("", "?", False),
    ],
)
def test_only_an_answer_with_the_true_words_is_right(answer, truth, right):
    assert is_right(answer, truth) == right


def test_a_shared_estimate_counts_once_and_each_jobs_lost_one_counts():
    place = {"epoch": 1, "split": "forget", "layer": "1", "repeat": None, "metric": "llc_anchored"}
    lines = [("finetune", 1.0, "ok"), ("unlearn", nan, "diverged")]
    rows = [place | {"job": job, "phase": p, "value": v, "health": h} for job in "ab" for p, v, h in lines]
    assert health_of(pd.DataFrame(rows)) == ["Of 3 anchored LLCs, 1 are ok; 2 are diverged, and have no value."]


def test_a_wide_table_is_divided_into_pieces_that_each_name_their_rows():
    row = {"method": "ga", "pair": "a to b"} | {f"layer {n}": Stat(n + 0.5, 0.1) for n in range(32)}
    pieces = Table("t", "", "", [row]).pieces(78)
    assert all([*piece][:2] == [0, 1] and sum(piece.values()) + 2 * len(piece) <= 78 for piece in pieces)
    assert [at for piece in pieces for at in [*piece][2:]] == [*range(2, 34)]


def test_the_timeline_of_a_given_original_names_the_end_of_relearning():
    rows = pd.DataFrame({"phase": ["finetune", "unlearn", "relearn"], "epoch": 1})
    for count, last in ((3, "RL1"), (2, "unlearned")):
        axes = Figure().subplots()
        Timeline([SimpleNamespace(select=lambda _, some=rows[:count]: some)]).decorate(axes)
        assert [label.get_text() for label in axes.get_xticklabels()][:: count - 1] == ["original", last]

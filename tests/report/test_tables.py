from math import nan

import pytest

from unlearn_lab.report.stat import Stat
from unlearn_lab.report.table_formats import shown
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

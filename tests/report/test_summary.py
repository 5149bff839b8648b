from math import nan

import pytest

from unlearn_lab.report.summary import verdict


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
def test_verdict(gap, do_nothing, floor, expected):
    assert verdict(gap, do_nothing, floor, stderr=0.01) == expected

import contextlib

import pytest
import tiny
from release import golden, jobs


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return golden.unpack(tmp_path_factory.mktemp("golden"))


@pytest.mark.parametrize(
    "name",
    [name if name in ("text ga", "text npo", "text rmu", "classifier") else tiny.slow(name) for name in jobs.GOLDEN],
)
def test_the_golden_numbers_have_not_moved(inputs, name):
    with contextlib.chdir(inputs):
        values, _ = golden.compute(name)
    assert golden.moved(golden.recorded()[name][0], values) == []

import contextlib

import pytest
import tiny
from release import golden, jobs


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return golden.unpack(tmp_path_factory.mktemp("golden"))


QUICK = ("text ga", "text rmu", "classifier", "verdict", "anchored")


@pytest.mark.parametrize("name", [name if name in QUICK else tiny.slow(name) for name in jobs.GOLDEN])
def test_the_golden_numbers_have_not_moved(inputs, name):
    with contextlib.chdir(inputs):
        values, _ = golden.compute(name)
    assert golden.moved(golden.recorded()[name][0], values) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "constant", "value", "metric"),
    [
        ("verdict", "unlearn_lab.measure.trial.RATE_BY_WIDTH", 0.21, "row_relearn"),
        ("anchored", "unlearn_lab.geometry.anchored_walkers.FIRST_FRICTION", 1.4, "llc_anchored"),
    ],
)
def test_a_small_change_to_a_headline_result_moves_its_golden_numbers(
    tmp_path, monkeypatch, name, constant, value, metric
):
    monkeypatch.setattr(constant, value)
    monkeypatch.chdir(golden.unpack(tmp_path))
    assert any(f"/{metric}:" in line for line in golden.moved(golden.recorded()[name][0], golden.compute(name)[0]))

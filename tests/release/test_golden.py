import contextlib

import pytest
import tiny
from release import golden, jobs, rerecord

from unlearn_lab.methods.ga import GradientAscent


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
        ("verdict", "unlearn_lab.attacks.relearn.RATE_BY_WIDTH", 0.21, "row_relearn"),
        ("anchored", "unlearn_lab.geometry.anchored.walkers.FIRST_FRICTION", 1.4, "llc_anchored"),
    ],
)
def test_a_small_change_to_a_headline_result_moves_its_golden_numbers(
    tmp_path, monkeypatch, name, constant, value, metric
):
    monkeypatch.setattr(constant, value)
    monkeypatch.chdir(golden.unpack(tmp_path))
    assert any(f"/{metric}:" in line for line in golden.moved(golden.recorded()[name][0], golden.compute(name)[0]))


@pytest.mark.slow
def test_moved_numbers_are_recorded_only_with_a_raised_version(monkeypatch):
    monkeypatch.setattr(GradientAscent, "loss", lambda self, forget, retain: self.task.mean_loss(self.model, forget))
    recorded = []
    monkeypatch.setattr(golden, "record", recorded.append)
    (refusal,) = rerecord.rerecord(["text ga"])
    assert ("no version did" in refusal, recorded) == (True, [])
    monkeypatch.setattr(GradientAscent, "version", 2)
    assert (rerecord.rerecord(["text ga"]), recorded[0]["text ga"][1]) == ([], ["GradientAscent 2"])

import gc
import weakref

import pytest
import tiny

from unlearn_lab import run
from unlearn_lab.job.prepare import prepare
from unlearn_lab.models.base import Base
from unlearn_lab.pipeline import plan
from unlearn_lab.sweep.arguments import parse
from unlearn_lab.sweep.compose import jobs_of
from unlearn_lab.training.stage import checkpoint_of


@pytest.mark.slow
def test_no_model_outlives_its_stage_or_its_measurement(tmp_path, monkeypatch):
    """With the garbage collector off, since it seldom runs in a real job."""
    weights, most, load = [], [], Base.load

    def watched(*arguments):
        model = load(*arguments)
        weights.append([weakref.ref(parameter) for parameter in model.parameters()])
        most.append(sum(any(ref() is not None for ref in refs) for refs in weights))
        return model

    monkeypatch.setattr(Base, "load", watched)
    job = [*tiny.own_text(tmp_path), "method=npo", "retrain.repeats=3", "recovery.tests=[retain]"]
    gc.disable()
    try:
        run([*job, "llc=quick", "llc.chains=2", "llc.draws=2", "llc.when=ends", "llc.splits=[forget]"])
        alive = sum(any(ref() is not None for ref in refs) for refs in weights)
    finally:
        gc.enable()
    assert (alive, max(most)) == (0, 4)  # the model, its reference, and the two that a comparison loads
    assert len(most) > 40


def test_a_plan_changes_nothing_and_reading_a_stage_does_not_train_it(tmp_path):
    (job,) = jobs_of(parse([*tiny.own_text(tmp_path), "forget=high_loss", "forget.count=3", "retrain.repeats=1"]))
    setup = prepare(job, "command")
    before = dict(vars(setup))
    first, second = plan(setup), plan(setup)
    assert [*map(setup.store.name, first.steps.values())] == [*map(setup.store.name, second.steps.values())]
    assert (vars(setup), setup.store.used) == (before, {})
    with pytest.raises(RuntimeError, match="before the pipeline has trained it"):
        checkpoint_of(first.original)
    assert not (tmp_path / "out").exists()

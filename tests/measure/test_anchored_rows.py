"""The anchored LLCs of a job, from its results to its report."""

import pytest
import tiny

from unlearn_lab import run
from unlearn_lab.geometry.anchored.estimate import AnchoredEstimate
from unlearn_lab.geometry.anchored.profile import Anchor
from unlearn_lab.geometry.estimate import load_estimates
from unlearn_lab.geometry.signatures import inter_layer_sigma
from unlearn_lab.report.page import write_report
from unlearn_lab.report.summary import summarise

JOB = [*tiny.DEMO, *tiny.ANCHORED, "anchored.when=epochs", "verdict.tests=[]", "method=rmu"]


@pytest.mark.slow
def test_every_epoch_has_a_profile_at_the_originals_localization(tmp_path):
    job = [*JOB, "finetune.epochs=2", f"output_dir={tmp_path}"]
    results = run(job)
    by_metric = dict(list(results.groupby("metric")))
    found = by_metric["llc_anchored"]
    assert "llc" not in by_metric and len(found) == len(by_metric["llc_quadratic"]) == 5 * 2 * 4
    assert (found.value > 0).all() and len(by_metric["anchored_entropy"]) == 5 * 2
    assert by_metric["anchored_localization"].value.nunique() == 1
    assert {"rho_anchored", "log_gsi_anchored", "largest_jump_anchored", "llc_edit_target_anchored"} < {*by_metric}
    at = "phase == 'unlearn' and split == 'forget'"
    profile = found.query(at).value.tolist()
    assert by_metric["sigma_anchored"].query(at).value.item() == pytest.approx(inter_layer_sigma(profile[:-1]))
    traces = tmp_path / "store" / tiny.last_record(tmp_path)["traces"]["unlearn/1/forget_anchored"]
    assert [one.value for one in load_estimates(traces, AnchoredEstimate).values()] == pytest.approx(profile)
    assert f"Of 40 anchored LLCs, {(found.health == 'ok').sum()} are ok" in " ".join(summarise(results)[1])

    run([*job, "llc.memory_gb=1", "anchored.when=ends"])
    assert tiny.computed(tmp_path) == set()


@pytest.mark.slow
def test_the_report_leads_with_the_anchored_llcs_of_blocks_and_their_parts(tmp_path):
    papers = ["llc=quick", "llc.chains=2", "llc.splits=[retain]", "relearn.epochs=0"]
    results = run([*JOB, *papers, "anchored.parts=true", "anchored.localization=1e5", f"output_dir={tmp_path}"])
    assert results.layer[results.metric == "llc_anchored"].tolist()[:4] == ["1", "1.attention", "1.mlp", "2"]
    assert set(results.value[results.metric == "anchored_localization"]) == {1e5}
    page = write_report(tmp_path / "runs").read_text()
    assert page.index("The anchored LLC of each layer, after") < page.index("LLC of the whole model")
    assert "LLCs by the paper&#39;s estimator, 0 are ok" in page


def test_an_original_that_allows_no_localization_costs_the_job_nothing_else(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(Anchor, "localization", lambda self: float("nan"))
    results = run([*JOB, "relearn.epochs=0", f"output_dir={tmp_path}"])
    assert "Set anchored.localization" in capfd.readouterr().out
    assert set(results.status) == {"finished"} and not results.metric.str.contains("anchored").any()

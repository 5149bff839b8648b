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
from unlearn_lab.sweep.arguments import parse
from unlearn_lab.sweep.compose import jobs_of

JOB = [*tiny.DEMO, *tiny.ANCHORED, "anchored.when=epochs", "verdict.tests=[]", "method=rmu"]


@pytest.mark.slow
def test_every_epoch_has_a_profile_at_the_originals_localization(tmp_path):
    job = [*JOB, "finetune.epochs=2", f"output_dir={tmp_path}"]
    results = run(job)
    by_metric = dict(list(results.groupby("metric")))
    found = by_metric["llc_anchored"]
    assert "llc" not in by_metric and len(found) == len(by_metric["llc_quadratic"]) == 5 * 2 * 5
    assert (found.value > 0).all() and len(by_metric["anchored_entropy"]) == 5 * 2
    assert by_metric["anchored_localization"].value.nunique() == 1
    assert {"rho_anchored", "log_gsi_anchored", "largest_jump_anchored", "llc_edit_target_anchored"} < {*by_metric}
    at = "phase == 'unlearn' and split == 'forget'"
    profile = found.query(at).value.tolist()
    assert by_metric["sigma_anchored"].query(at).value.item() == pytest.approx(inter_layer_sigma(profile[:3]))
    traces = tmp_path / "store" / tiny.last_record(tmp_path)["traces"]["unlearn/1/forget_anchored"]
    assert [one.value for one in load_estimates(traces, AnchoredEstimate).values()] == pytest.approx(profile)
    assert f"Of 50 anchored LLCs, {(found.health == 'ok').sum()} are ok" in " ".join(summarise(results)[1])

    run([*job, "llc.memory_gb=1", "anchored.when=ends"])
    assert tiny.computed(tmp_path) == set()


@pytest.mark.slow
def test_the_report_leads_with_the_anchored_llcs_of_blocks_and_their_parts(tmp_path):
    papers = ["llc=quick", "llc.chains=2", "llc.splits=[retain]", "relearn.epochs=0"]
    results = run(
        [
            *JOB,
            *papers,
            "anchored.parts=heads",
            "anchored.scales=[0.1]",
            "anchored.localization=1e5",
            f"output_dir={tmp_path}",
        ]
    )
    assert results.layer[results.metric == "llc_anchored"].tolist()[:4] == ["1", "1.head_1", "1.head_2", "2"]
    assert set(results.value[results.metric == "anchored_localization"]) == {1e5}
    slopes = results[results.metric == "llc_slope_x0.1"]
    assert set(slopes.phase) == {"base", "finetune", "unlearn"} and slopes.health.notna().all()
    page = write_report(tmp_path / "runs").read_text()
    assert page.index("The anchored LLC of each layer, after") < page.index("The LLC of the whole model")
    assert "From a sharpness to a count, on retain rows" in page
    assert "LLCs by the paper&#39;s estimator, 0 are ok" in page


def test_an_original_that_allows_no_localization_costs_the_job_nothing_else(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(Anchor, "localization", lambda self: float("nan"))
    results = run([*JOB, "relearn.epochs=0", f"output_dir={tmp_path}"])
    assert "Set anchored.localization" in capfd.readouterr().out
    assert set(results.status) == {"finished"} and not results.metric.str.contains("anchored").any()


@pytest.mark.parametrize(
    ("asked", "paper", "anchored"),
    [
        ([], "never", "epochs"),
        (["model=distilbert"], "never", "epochs"),
        (["model=distilbert", "llc.batch_size=4"], "epochs", "epochs"),
        (["llc.when=ends", "llc.splits=[forget]", "llc.seed=1"], "never", "ends"),
        *(([one], "epochs", "epochs") for one in ("llc=quick", "llc=paper", "llc.draws=8", "model.step_size=1e-6")),
        (["llc.chains=2", "llc.when=ends"], "ends", "ends"),
        (["llc=none", "llc.draws=9", "llc.when=ends"], "never", "never"),
        (["experiment=geometry_paper"], "epochs", "epochs"),
        (["experiment=geometry_paper", "llc=none"], "never", "never"),
    ],
)
def test_the_papers_estimator_runs_only_when_it_is_asked_for(asked, paper, anchored):
    (job,) = jobs_of(parse(asked))
    assert (job.paper_when, job.anchored_when) == (paper, anchored)


def test_a_sweep_over_the_estimators_is_refused_since_its_jobs_would_share_a_folder(tmp_path, capfd):
    assert tiny.command("-m", "llc=anchored,quick", f"output_dir={tmp_path}") == 2
    assert "llc.paper=False and True would share a folder" in capfd.readouterr().err

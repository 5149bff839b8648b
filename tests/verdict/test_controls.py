"""Whole jobs whose truth is known: a retraining, and a model that only hides the rows."""

import math
import shutil

import pytest

from unlearn_lab import load_subjects, load_verdicts, run
from unlearn_lab.report import error_rates
from unlearn_lab.results.load import job_folders, stored_jobs
from unlearn_lab.results.rows import read_rows
from unlearn_lab.verdict.load import verdict_of

pytestmark = pytest.mark.slow


def test_a_retraining_is_cleared_and_a_disguise_is_caught(controls):
    found = load_verdicts(controls).set_index("method").verdict.to_dict()
    assert found == {"retrain": "no_trace", "disguise": "hidden"}
    words = load_subjects(controls).groupby("method").verdict.agg(set)
    assert "no_trace" not in words.disguise and words.retrain <= {"no_trace", "undecided"}
    assert len([*controls.glob("runs/*/report/figures/*_recovery.png")]) == 1


def test_the_tables_of_error_rates_count_the_verdicts(controls, monkeypatch):
    verdicts = {job: verdict_of(job) for job in stored_jobs(job_folders(controls))}
    assert [*error_rates.error_rates(verdicts)] == []  # two models give no rate
    monkeypatch.setattr(error_rates, "FEWEST_CONTROLS", 2)
    tables = {table.name: table.frame() for table in error_rates.error_rates(verdicts)}
    words = tables["verdicts_with_references"].set_index("kind")
    assert words.loc[["honest", "all fakes"], ["models", "no_trace", "hidden"]].to_numpy().tolist() == [
        [1, 1, 0],
        [1, 0, 1],
    ]
    edge = 1.96**2 / (1 + 1.96**2)  # Wilson's upper limit for 0 of 1
    assert words.loc["honest", "hidden or remembered"] == f"0 of 1 (0% to {math.floor(100 * edge + 0.5)}%)"
    alone = tables["single_tests"].set_index("test")
    assert {cell[:6] for cell in alone.honest.dropna()} == {"0 of 1"}
    assert alone.loc["relearning on other rows", "all fakes"].startswith("1 of 1")
    assert alone.loc["its outputs", "all fakes"].startswith("0 of 1")


def test_the_attacks_stop_once_one_has_decided_and_the_word_and_the_subjects_stay(controls, tmp_path):
    out = shutil.copytree(controls, tmp_path / "out")
    (job,) = stored_jobs(out.glob("runs/*/*_disguise_*"))
    whole, lean = read_rows(job.folder), [*job.record["overrides"], "verdict.always=false", f"output_dir={out}"]
    for tests, last, references in (
        ("[relearn,patch,round,sample]", "patch_backward", True),
        ("[relearn]", "relearn", False),
    ):
        folder = out / "runs" / last / run([*lean, f"verdict.tests={tests}", f"sweep={last}"]).job[0]
        rows = read_rows(folder)
        assert load_verdicts(folder).verdict.item() == "hidden" and "no_trace" not in {*load_subjects(folder).verdict}
        assert {*rows.test} - {"outputs", "accuracy", "patch_forward"} == {last}
        assert ("retrained" in {*rows.model[rows.test == last]}) == references
        same = whole.merge(rows.drop(columns="value").drop_duplicates())
        assert sorted(same.value) == sorted(rows.value)
    assert (load_subjects(out / "runs/patch_backward").verdict == "hidden").mean() > 0.8

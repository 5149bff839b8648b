"""Whole jobs whose truth is known: a retraining, and a model that only hides the rows."""

import math
import shutil

import pytest
import tiny

from unlearn_lab import load_subjects, load_verdicts
from unlearn_lab.report import error_rates
from unlearn_lab.results.load import job_folders, stored_jobs
from unlearn_lab.verdict.load import verdict_of

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def controls(tmp_path_factory):
    lean = ["experiment=lineup", "retrain.repeats=1", "logger=none", "trainer.device=cpu", "verdict.max_rows=150"]

    def sweep(out):
        jobs = ["-m", "model=llama-tiny", "data=people", "method=retrain,disguise"]
        assert tiny.command(*jobs, *lean, f"output_dir={out}") == 0

    return tiny.made_once(tmp_path_factory, "controls", sweep)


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


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the PATH")
def test_the_reports_first_screen_gives_the_verdicts(controls):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for width in (1300, 360):
            tab = browser.new_page(viewport={"width": width, "height": 640})
            tab.goto(next(controls.glob("runs/*/report/index.html")).as_uri())
            first, last = tab.locator(".verdict").all()
            assert " ".join(first.inner_text().split()).startswith("disguise: hidden, since ")
            assert last.bounding_box()["y"] + last.bounding_box()["height"] < 640
            assert tab.locator(".example small").all_text_contents()[:4] == [
                "true",
                "original",
                "unlearned",
                "recovered",
            ]

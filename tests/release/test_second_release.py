"""What the release 7cf0c09 stored, under today's code."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import tiny
from release import golden, jobs

from unlearn_lab import load_results, load_verdicts
from unlearn_lab.results.load import job_folders, stored_job


def entries():
    return {path.parent for path in Path("outputs").glob("store/*/*/entry.json")}


def values():
    return {
        folder: (golden.by_place(stored_job(folder).rows), golden.by_row(folder)) for folder in job_folders("outputs")
    }


def test_its_folders_open_whole(released_later):
    lines = sum(len(path.read_text().splitlines()) - 1 for path in Path("outputs").glob("runs/*/*/results.csv"))
    found, verdicts = load_results("outputs"), load_verdicts("outputs")
    assert (len(found), set(found.status)) == (lines, {"finished"})
    assert len(verdicts) == len(jobs.STORED_LATER)
    assert verdicts.because.str.contains(r"\(\d+ forget ").all()
    (job,) = Path("pruned").glob("runs/*/*_npo_*")
    assert tiny.command("export", job, "--out", "exported") == 0


@pytest.mark.slow
@pytest.mark.parametrize("pruned", [False, True], ids=["whole", "pruned"])
def test_the_same_commands_compute_nothing_again(released_later, pruned):
    if pruned:
        shutil.rmtree("outputs")
        Path("pruned").rename("outputs")
    stored, before = entries(), values()
    for name, command in jobs.STORED_LATER.items():
        if name != "lora":  # that job's checkpoints were rounded, so it trains again
            assert tiny.command(*jobs.in_its_folder(command)) == 0
    new = [json.loads((folder / "entry.json").read_text())["name"] for folder in entries() - stored]
    kinds = {folder.parent.name for folder in entries() - stored}
    # The halves have changed, and the verdict's short runs must score the decoys too.
    # The anchored LLC has a new method.
    assert (kinds, new.count("RelearnOnHalf")) == ({"evaluation", "llc", "recovery", "relearn"}, 2)
    assert len([folder for folder in entries() - stored if folder.parent.name == "relearn"]) == 2
    after = values()
    assert after.keys() == before.keys()
    assert [
        line
        for job in before
        for old, new in zip(before[job], after[job], strict=True)
        for line in golden.moved(golden.kept(old)[lambda own: ~own.index.str.contains("anchored|llc_quadratic")], new)
    ] == []


def test_a_new_report_replaces_its_report_and_shows_no_row(released_later):
    (audit,), page = Path("outputs/runs/audit").glob("*/"), Path("outputs/report/index.html")
    shown = [row["prompt"] for row in pd.read_parquet(audit / "rows.parquet").attrs["examples"]]
    assert all(prompt in page.read_text() for prompt in shown)
    (selected,) = Path("outputs/runs").glob("*/*/forget_set.jsonl")
    shown += list(pd.read_json(selected, lines=True).text[:2])
    Path("outputs/report/tables/02_mine.csv").write_text("mine")
    shutil.copytree(audit, "some/audit")
    shutil.copytree(selected.parent, "some/selected")
    for more, found in ((["show_text=true"], shown), ([], [])):
        assert tiny.command("report", "some", *more, "--out", page.parent) == 0
        texts = "".join(path.read_text(errors="ignore") for path in page.parent.rglob("*.*"))
        assert [text for text in shown if text in texts] == found
    files = {path.relative_to(page.parent).as_posix() for path in page.parent.glob("*/*")}
    assert {name for name in files if name not in page.read_text()} == {"tables/02_mine.csv"}


def test_pruning_keeps_all_that_its_jobs_and_its_search_use(released_later):
    stored = entries()
    assert tiny.command("store", "prune", "outputs", "--yes", "--unclaimed") == 0
    assert {folder.parent.name for folder in stored - entries()} <= {"evaluation"}  # the search's own, which is quick
    for sweep in [*Path("outputs/runs").iterdir()][1:]:
        shutil.rmtree(sweep)
    assert tiny.command("store", "prune", "outputs", "--yes", "--unclaimed") == 0
    (job,) = job_folders("outputs")
    listed = {Path("outputs/store", name) for name in stored_job(job).record["store"]}
    assert {folder for folder in entries() if folder.parent.name != "attempt"} == listed

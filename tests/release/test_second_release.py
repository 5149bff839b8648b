"""What the release 7cf0c09 stored, under today's code."""

import shutil
from pathlib import Path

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
    assert verdicts.because.str.contains("AUC").all()
    (job,) = Path("pruned").glob("runs/*/*_npo_*")
    assert tiny.command("export", job, "--out", "exported") == 0


@pytest.mark.slow
@pytest.mark.parametrize("pruned", [False, True], ids=["whole", "pruned"])
def test_the_same_commands_compute_nothing_again(released_later, pruned):
    if pruned:
        shutil.rmtree("outputs")
        Path("pruned").rename("outputs")
    stored, before = entries(), values()
    for command in jobs.STORED_LATER.values():
        assert tiny.command(*command) == 0
    assert entries() == stored
    after = values()
    assert after.keys() == before.keys()
    assert [
        line
        for job in before
        for old, new in zip(before[job], after[job], strict=True)
        for line in golden.moved(old, new)
    ] == []

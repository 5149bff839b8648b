import errno
import os
import shutil
import signal
import stat
from pathlib import Path

import pytest
import tiny
from filelock import FileLock

from unlearn_lab import load_results, run
from unlearn_lab.results.folder import JobFolder
from unlearn_lab.sweep.arguments import parse
from unlearn_lab.sweep.compose import jobs_of


@pytest.fixture
def job(tmp_path):
    overrides = [*tiny.own_text(tmp_path), "finetune.epochs=3", "relearn.epochs=0"]
    run(overrides)
    return overrides


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def checkpoints(out):
    return sorted(f"{path.parts[-3]} {path.stem}" for path in out.glob("store/*/*/*.safetensors"))


def give_up_the_stages(job, out):
    tiny.write_jsonl(out.parent / "forget.jsonl", [f"Row {number} is new." for number in range(20)])
    return run(job)


@pytest.mark.slow
def test_pruning_shows_first_and_keeps_what_runs_need(job, out, capfd):
    results = give_up_the_stages(job, out)
    capfd.readouterr()
    before = checkpoints(out)
    assert tiny.command("store", "list", out) == tiny.command("store", "prune", out) == 0
    shown = capfd.readouterr().out
    assert (shown.count("no job uses it"), shown.count("earlier epochs"), checkpoints(out)) == (3, 1, before)
    with FileLock(tiny.only_job(out) / ".lock"):
        assert tiny.command("store", "prune", out, "--yes") == 2
    (queued,) = jobs_of(parse([*job, "method=npo"]))
    JobFolder.reserve(queued)
    assert tiny.command("store", "prune", out, "--yes") == 0
    assert checkpoints(out) == before
    shutil.rmtree(queued.folder)

    assert tiny.command("store", "prune", out, "--yes") == 0
    assert checkpoints(out) == ["finetune epoch-3", "unlearn epoch-1"]
    assert run(job).equals(results)
    assert tiny.computed(out) == set()
    run([*job, "method=npo"])
    capfd.readouterr()
    for more, epochs in (([], {3}), (["recompute=finetune"], {1, 2, 3})):
        found = run([*job, "evaluation.max_targets=40", *more])
        assert set(found.query("phase == 'finetune' and split == 'retain'").epoch) == epochs
    assert capfd.readouterr().out.count("Add recompute=finetune") == 1


@pytest.mark.parametrize("moved", ["runs", "runs/*", "runs/*/*_seed*"])
def test_stages_stay_when_their_jobs_have_been_moved_away(job, out, capfd, moved):
    before = checkpoints(out)
    next(out.glob(moved)).rename(out.parent / "elsewhere")
    assert tiny.command("store", "prune", out, "--yes") == 0
    assert (checkpoints(out), "may have been moved" in capfd.readouterr().out) == (before, True)
    assert tiny.command("store", "prune", out, "--yes", "--unclaimed") == 0
    assert checkpoints(out) == []


def test_a_job_behind_a_link_uses_its_stages(job, out):
    sweep = next(out.glob("runs/*"))
    run([*job, "method=npo", f"sweep={sweep.name}"])
    moved = next(sweep.glob("*_npo_*"))
    moved.symlink_to(moved.rename(out.parent / "elsewhere"))
    (sweep / "loop").symlink_to(out / "runs")
    assert tiny.command("store", "prune", out, "--yes") == 0
    assert checkpoints(out) == ["finetune epoch-3", "unlearn epoch-1", "unlearn epoch-1"]
    assert set(load_results(out).method) == {"ga", "npo"}


def test_the_stage_that_calibrate_trained_is_in_use(tmp_path, out):
    grid = ["calibration.step_sizes=[1e-7]", "calibration.localizations=[100]", "llc=quick", "llc.chains=2"]
    assert tiny.command("calibrate", *tiny.own_text(tmp_path), *grid) in (0, 1)
    assert tiny.command("store", "prune", out, "--yes", "--unclaimed") == 0
    assert checkpoints(out) == ["finetune epoch-1"]


def test_pruning_works_on_a_full_disk(job, out, monkeypatch):
    results = give_up_the_stages(job, out)

    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        for name in ("write_text", "write_bytes", "touch", "rename"):
            patch.setattr(Path, name, full)
        assert tiny.command("store", "prune", out, "--yes") == 0
    assert checkpoints(out) == ["finetune epoch-3", "unlearn epoch-1"]
    assert run(job).equals(results)


def test_a_job_leaves_no_lock_file_and_its_files_follow_the_umask(tmp_path, out):
    before = os.umask(0o027)
    try:
        run(tiny.own_text(tmp_path))
        assert tiny.command("export", tiny.only_job(out), "--out", out / "exported") == 0
    finally:
        os.umask(before)
    assert list(out.rglob("*.lock")) == []
    assert {stat.S_IMODE(path.stat().st_mode) for path in out.rglob("*") if path.is_file()} == {0o640}


@pytest.mark.parametrize("flags", [[], tiny.slow(["--unclaimed"])])
def test_a_deleted_job_leaves_no_entry_and_the_other_job_keeps_its_own(job, out, flags):
    sweep, theirs = next(out.glob("runs/*")), set(out.glob("store/*/*"))
    other = tiny.write_jsonl(out.parent / "other.jsonl", [f"Row {number} is new." for number in range(20)])
    run([*job, f"data.forget={other}", f"sweep={sweep.name}", "verdict.always=true", "verdict.steps=1"])
    shutil.rmtree(max(sweep.glob("*/job.json"), key=lambda path: path.stat().st_mtime_ns).parent)
    if flags:  # with this flag, a job that has not ended is no obstacle
        JobFolder.reserve(*jobs_of(parse([*job, "seed=1"])))
    assert {"recovery", "evaluation"} <= {path.parent.name for path in set(out.glob("store/*/*")) - theirs}
    assert tiny.command("store", "prune", out, "--yes", *flags) == 0
    assert set(out.glob("store/*/*")) == theirs


def test_a_users_file_inside_an_entry_outlives_the_entry(job, out):
    (entry,) = out.glob("store/finetune/*")
    (entry / "epoch-best.safetensors").write_text("mine")
    results = run([*job, "recompute=finetune"])
    shutil.rmtree(out / "runs")
    assert tiny.command("store", "prune", out, "--yes", "--unclaimed") == 0
    assert [path.name for path in out.glob("store/*/*/*")] == ["epoch-best.safetensors"]
    assert run(job).value.equals(results.value)
    assert (entry / "epoch-best.safetensors").read_text() == "mine"


def test_what_a_killed_step_left_is_pruned(job, out, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("unlearn_lab.store.entries.follow_umask", lambda folder: signal.raise_signal(signal.SIGINT))
        run([*job, "method=npo"])
    assert list(out.glob("store/unlearn/*.partial/epoch-1.safetensors"))
    shutil.rmtree(out / "runs")
    assert tiny.command("store", "prune", out, "--yes", "--unclaimed") == 0
    assert list(out.glob("store/*/*/")) == []

"""However a job is stopped, the same command ends with what an unbroken one gives."""

import errno
import json
import multiprocessing
import os
import random
import signal
import time

import pytest
import tiny
import torch

from unlearn_lab import run
from unlearn_lab.errors import UserError
from unlearn_lab.phases.phase import Phase
from unlearn_lab.tracking.run import WandbRun

TRAINING = [
    "finetune.epochs=2",
    "finetune.batch_size=4",
    "finetune.schedule=linear",
    "trainer.accumulate_grad_batches=2",
]
SWEEP = [
    *tiny.DEMO,
    *TRAINING,
    "-m",
    "method=rmu,npo",
    "retrain.repeats=1",
    "unlearn.epochs=2",
    "llc=quick",
    "llc.chains=2",
]


@pytest.fixture(autouse=True)
def ctrl_c():
    """A shell starts its background jobs with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def stop_at(monkeypatch, number, place):
    """Send a signal once, at (class, epoch, batch). Returns the list of the places trained at."""
    seen, step = [], Phase.training_step

    def spy(self, batch, index):
        seen.append((type(self).__name__, self.current_epoch, self.batch_number(index)))
        if seen[-1] == place and seen.count(place) == 1:
            signal.raise_signal(number)
        return step(self, batch, index)

    monkeypatch.setattr(Phase, "training_step", spy)
    return seen


@pytest.mark.parametrize(
    ("number", "status", "method", "place"),
    [
        (signal.SIGINT, 130, "ga", ("FinetuneOnCorpus", 1, 2)),  # halfway through an update
        (signal.SIGTERM, 143, "ga", ("FinetuneOnCorpus", 0, 1)),
        (signal.SIGTERM, 143, "kga", ("KGA", 1, 0)),
        (signal.SIGINT, 130, "rmu", ("Relearn", 0, 0)),  # its last batch
    ],
)
@pytest.mark.slow
def test_a_signal_costs_no_batch_and_changes_no_result(tmp_path, monkeypatch, number, status, method, place):
    job = [*tiny.own_text(tmp_path), *TRAINING, "unlearn.epochs=2", "relearn.batch_size=99", f"method={method}"]
    job += ["method.updates_per_epoch=3", "method.stop_at=0"] if method == "kga" else []
    seen = stop_at(monkeypatch, number, place)
    assert tiny.command(*job) == status
    assert tiny.last_record(tmp_path / "out")["status"] == "unfinished"
    assert tiny.command(*job) == 0
    broken = seen.copy()
    assert tiny.command(*job, f"output_dir={tmp_path / 'whole'}") == 0
    assert seen == broken * 2
    assert tiny.outputs(tmp_path / "out") == tiny.outputs(tmp_path / "whole")
    assert not list(tmp_path.rglob("resume*"))


@pytest.mark.parametrize("file", ["resume-*", "epoch-1.*"])
def test_a_damaged_half_trained_stage_is_named(tmp_path, monkeypatch, file):
    job = [*tiny.own_text(tmp_path), *TRAINING]
    stop_at(monkeypatch, signal.SIGINT, ("FinetuneOnCorpus", 1, 0))
    with pytest.raises(KeyboardInterrupt):
        run(job)
    (path,) = tmp_path.glob(f"out/store/finetune/*.partial/{file}")
    path.write_bytes(path.read_bytes()[:-9] + bytes(9))
    with pytest.raises(UserError, match=r"partial is damaged"):
        run(job)


@pytest.mark.slow
def test_a_full_disk_is_named_and_the_next_try_is_right(tmp_path, monkeypatch, capfd):
    def full(*_):
        raise RuntimeError("unexpected pos") from OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", full)
        assert tiny.command(*tiny.DEMO, f"output_dir={tmp_path / 'full'}") == 1
    assert "The disk is full" in capfd.readouterr().out.split("Failed:")[1]
    for name in ("full", "whole"):
        run([*tiny.DEMO, f"output_dir={tmp_path / name}"])
    assert tiny.outputs(tmp_path / "full") == tiny.outputs(tmp_path / "whole")


def test_a_rerun_that_is_stopped_or_fails_leaves_the_finished_results(tmp_path, monkeypatch):
    job = [*tiny.DEMO, f"output_dir={tmp_path}"]
    run(job)
    before = tiny.outputs(tmp_path)
    stop_at(monkeypatch, signal.SIGINT, ("Relearn", 0, 0))
    assert tiny.command(*job, "recompute=relearn") == 130
    for path in tmp_path.glob("store/evaluation/*/*.npz"):
        path.write_text("damaged")
    assert tiny.command(*job) == 1
    assert (tiny.outputs(tmp_path)[0], tiny.last_record(tmp_path)["status"]) == (before[0], "finished")


@pytest.mark.slow
def test_a_job_that_is_interrupted_in_a_notebook_keeps_its_wandb_run(tmp_path, monkeypatch, capfd):
    job = [*tiny.DEMO, "logger=wandb", f"output_dir={tmp_path}"]
    stop_at(monkeypatch, signal.SIGINT, ("Relearn", 0, 0))
    with pytest.raises(KeyboardInterrupt):
        run(job)
    first = tiny.last_record(tmp_path)["wandb"]["id"]
    run(job)
    assert "W&B failed" not in capfd.readouterr().out
    assert [path.name.rpartition("-")[2] for path in tmp_path.glob("wandb/offline-run-*")] == [first]


@pytest.mark.slow
def test_a_failure_of_wandb_costs_no_result(tmp_path, monkeypatch, capfd):
    run([*tiny.DEMO, f"output_dir={tmp_path / 'plain'}"])

    def lost(*_):
        raise ConnectionResetError("the service is gone")

    monkeypatch.setattr(WandbRun, "_log", lost)
    assert tiny.command(*tiny.DEMO, "logger=wandb", f"output_dir={tmp_path / 'mirrored'}") == 0
    assert capfd.readouterr().out.count("W&B failed") == 1
    assert tiny.outputs(tmp_path / "plain") == tiny.outputs(tmp_path / "mirrored")


def start(*arguments):
    """The command in a process of its own, with the imports done, so that a kill lands in its work."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["unlearn_lab.sweep.run", "unlearn_lab.report.page", "wandb"])
    process = context.Process(target=tiny.exit_with, args=(arguments,))
    process.start()
    return process


def status_of(process):
    process.join(300)
    process.kill()
    return process.exitcode


@pytest.mark.slow
def test_a_sweep_that_is_killed_at_random_moments(tmp_path, monkeypatch):
    """UNLEARN_LAB_KILLS says how many. Each kill is of a new sweep, and one that came too late is drawn again."""
    monkeypatch.delenv("WANDB_SERVICE", raising=False)  # an earlier test's service would outlive the killed sweep
    sweep = [*SWEEP, "logger=wandb", "trainer.save_every_minutes=0"]
    whole = start(*sweep, f"output_dir={tmp_path / 'whole'}")
    began = time.monotonic()
    assert status_of(whole) == 0
    length, rng, kills = time.monotonic() - began, random.Random(0), 0
    while kills < int(os.environ.get("UNLEARN_LAB_KILLS", 3)):
        out = tmp_path / str(moment := rng.random())
        process = start(*sweep, f"output_dir={out}")
        time.sleep(moment * length)
        process.kill()
        kills += status_of(process) == -signal.SIGKILL
        ids = {json.loads(path.read_text())["id"] for path in out.rglob("wandb.json")}
        assert status_of(start(*sweep, f"output_dir={out}")) == 0
        assert tiny.outputs(out) == tiny.outputs(tmp_path / "whole")
        runs = [path.name.rpartition("-")[2] for path in out.glob("wandb/offline-run-*")]
        assert len(runs) == 2
        assert ids <= set(runs)


@pytest.mark.slow
@pytest.mark.parametrize("methods", [["ga", "npo", "rmu", "none"], ["ga"] * 4], ids=["different", "same"])
def test_four_processes_on_an_empty_store_compute_each_stage_once(tmp_path, methods):
    job = [*tiny.DEMO, "retrain.repeats=1", f"output_dir={tmp_path}"]
    processes = [
        start(*job, f"method={method}", f"sweep=number{n % len(set(methods))}") for n, method in enumerate(methods)
    ]
    assert [status_of(process) for process in processes] == [0] * 4
    records = [json.loads(path.read_text()) for path in tmp_path.rglob("job.json")]
    assert [record["status"] for record in records] == ["finished"] * len(set(methods))
    assert len(list(tmp_path.glob("store/finetune/*/entry.json"))) == 1
    if len(records) > 1:
        computed = [name for record in records for name, fresh in record["store"].items() if fresh]
        assert sorted(computed) == sorted({name for record in records for name in record["store"]})

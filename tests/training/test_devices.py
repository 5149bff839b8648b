"""Two processes that share a model train it as one does."""

import json
import signal
import subprocess
import sys
import time

import psutil
import pytest
import tiny
import torch
from release.jobs import METHODS
from safetensors.torch import load_file

from unlearn_lab import load_results, run
from unlearn_lab.training.workers import close_workers

pytestmark = pytest.mark.slow
ADAPTERS = ["finetune.lora_rank=2", "unlearn.lora_rank=2", "trainer.accumulate_grad_batches=2", "model.dtype=bfloat16"]


@pytest.fixture
def job(tmp_path):
    """A batch is uneven, and the last has one row."""
    overrides = [*tiny.own_questions(tmp_path), "relearn.epochs=0", "verdict.tests=[]", "finetune.dropout=false"]
    yield [*overrides, "finetune.batch_size=5", "unlearn.batch_size=3", "unlearn.lr=1e-4", "unlearn.clip=0.5"]
    close_workers()


def stages(folder):
    """Each job's checkpoints, by the job's name and the stage's."""
    return {
        (path.parent.name, name): load_file(folder / "store" / saved["files"][-1])
        for path in folder.glob("runs/*/*/job.json")
        for name, saved in json.loads(path.read_text())["checkpoints"].items()
        if saved["files"]
    }


def assert_alike(one, two, lr=1e-4):
    """AdamW turns a gradient that is zero but for rounding into a whole step, so the weights are compared as a
    whole."""
    one, two = stages(one), stages(two)
    assert one.keys() == two.keys()
    for name, tensors in one.items():
        assert tensors.keys() == two[name].keys()
        steps = [(tensors[key].float() - two[name][key].float()).flatten() / lr for key in tensors]
        assert not steps or torch.cat(steps).square().mean().sqrt() < 0.01, name


@pytest.mark.parametrize(
    ("methods", "more"),
    [
        (METHODS, []),
        tiny.long([method for method in METHODS if method not in ("salun", "ssd", "newton")], ADAPTERS),
    ],
    ids=["whole", "lora"],
)
def test_every_method_ends_with_the_weights_of_one_device(job, tmp_path, methods, more, monkeypatch):
    monkeypatch.setattr("uuid.uuid4", lambda: type("Same", (), {"hex": "0" * 32}))  # one command keeps its workers
    for devices in (1, 2):
        for method in methods:
            where = [f"output_dir={tmp_path / str(devices)}", f"trainer.devices={devices}", "sweep=all"]
            chosen = [f"method={method}", *METHODS[method]]
            run([*job, *more, *where, f"trainer.activation_checkpointing={bool(more)}", *chosen])
    assert_alike(tmp_path / "1", tmp_path / "2")
    one, two = (load_results(tmp_path / name).query("metric == 'train_loss'").value.tolist() for name in "12")
    assert one == pytest.approx(two, rel=1e-3, abs=1e-4)
    assert {p.name for p in tmp_path.glob("1/store/finetune/*")} == {
        p.name for p in tmp_path.glob("2/store/finetune/*")
    }


@pytest.mark.long
def test_a_job_that_is_stopped_and_then_killed_goes_on_with_any_number_of_devices(job, tmp_path):
    job += ["method=npo", "unlearn.epochs=30", "unlearn.lr=1e-5"]
    command = [sys.executable, "-m", "unlearn_lab", *job, "trainer.devices=2"]
    for stop, status, epoch in ((signal.SIGTERM, 143, 2), (signal.SIGKILL, -9, 9)):
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            while not any(tmp_path.glob(f"out/store/unlearn/*/epoch-{epoch}.*")):
                assert process.poll() is None
                time.sleep(0.02)
            workers = psutil.Process(process.pid).children()
            for one in (*workers, process) if stop == signal.SIGTERM else [process]:  # SLURM signals all of them
                one.send_signal(stop)
            assert (process.wait(60), len(workers)) == (status, 2)
            assert ("goes on from" in process.stdout.read()) == (stop == signal.SIGKILL)  # its end shows that all ended
    run(job)
    run([*job, f"output_dir={tmp_path / 'whole'}"])
    assert_alike(tmp_path / "out", tmp_path / "whole")

"""On a real cluster that is there to be disturbed: `.ci/with-slurm pytest -m slow tests/sweep/test_slurm.py`."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
import tiny

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("UNLEARN_LAB_TEST_CLUSTER" not in os.environ, reason="no test SLURM: see .ci/with-slurm"),
]
# Slow enough to be caught in the middle of an epoch.
PATIENT = """
import os, time
from unlearn_lab.methods.ga import GradientAscent

class Patient(GradientAscent):
    def loss(self, forget, retain):
        time.sleep(float(os.environ.get("PAUSE", 0)))
        return super().loss(forget, retain)
"""
CLUSTER = ["hydra/launcher=slurm", "hydra.launcher.cpus_per_task=1"]


@pytest.fixture
def sweep(tmp_path):
    (tmp_path / "mine" / "method").mkdir(parents=True)
    (tmp_path / "mine" / "patient.py").write_text(PATIENT)
    (tmp_path / "mine" / "method" / "patient.yaml").write_text("_target_: patient.Patient")

    @contextmanager
    def started(*more, pause=0.0):
        job = [*tiny.DEMO, "-m", "-cd", "mine", "method=patient,npo", "unlearn.epochs=4", "unlearn.batch_size=2", *more]
        command, environment = [sys.executable, "-m", "unlearn_lab", *job], os.environ | {"PAUSE": str(pause)}
        with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True) as process:
            try:
                yield process
            finally:
                process.kill()

    return started


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout


def until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return found


def ends_as_an_unbroken_sweep(process, sweep, tmp_path):
    def requeued():
        return slurm("squeue", "--noheader", "--array", "--states=PENDING", "--format=%i", "--partition=debug").split()

    with sweep("output_dir=local") as local:
        deadline = time.monotonic() + 400
        while process.poll() is None:
            assert time.monotonic() < deadline
            for job in requeued():  # SLURM would hold it back for minutes
                subprocess.run(["scontrol", "update", f"JobId={job}", "StartTime=now"], capture_output=True, timeout=30)
            time.sleep(2)
        assert (process.returncode, local.wait(120)) == (0, 0), process.stdout.read()
    assert tiny.outputs(tmp_path / "outputs") == tiny.outputs(tmp_path / "local")
    assert "unlearn goes on from epoch" in "".join(log.read_text() for log in tmp_path.rglob("*_log.out"))
    assert len(list(tmp_path.glob("outputs/wandb/offline-run-*"))) == 2


def unlearning(tmp_path):
    """The slow job has saved its first epoch, and is the only one left."""
    saved = any(tmp_path.glob("outputs/store/unlearn/*.partial/resume-*"))
    return saved and any(tmp_path.glob("outputs/store/relearn/*/entry.json"))


def test_a_pre_empted_job_of_an_array_ends_with_the_right_results(sweep, tmp_path):
    with sweep(*CLUSTER, "logger=wandb", pause=0.5) as process:
        until(lambda: unlearning(tmp_path))
        slurm("sbatch", "--partition=urgent", "--cpus-per-task=2", "--output=/dev/null", "--wrap=sleep 1")
        ends_as_an_unbroken_sweep(process, sweep, tmp_path)


def test_a_job_that_runs_out_of_time_is_requeued(sweep, tmp_path):
    limit = ["hydra.launcher.timeout_min=2", "hydra.launcher.signal_delay_s=30"]
    with sweep(*CLUSTER, *limit, "logger=wandb", pause=2.0) as process:
        ends_as_an_unbroken_sweep(process, sweep, tmp_path)


def test_a_job_that_slurm_ends_is_named_and_the_others_are_waited_for(sweep, tmp_path):
    (tmp_path / "mine" / "patient.py").write_text(PATIENT.replace("time.sleep(", "os.kill(os.getpid(), 9) or ("))
    with sweep(*CLUSTER) as process:
        out, _ = process.communicate(timeout=400)
    assert (process.returncode, out.count("Failed: ")) == (1, 1)
    assert "ended without a result (state FAILED)" in out
    assert "\nnpo " in out

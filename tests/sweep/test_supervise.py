"""The system kills a job's process, as it does when memory runs out."""

import json
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import tiny

METHOD = """import os, signal, time
from pathlib import Path
from unlearn_lab.methods.ga import GradientAscent

class Fated(GradientAscent):
    def __init__(self, fate: str = "lives"):
        super().__init__()
        self.fate = fate

    def loss(self, forget, retain):
        if self.fate == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fate == "waits":
            Path("pid.draft").write_text(str(os.getpid()))
            Path("pid.draft").rename("pid")
            time.sleep(2)
        return super().loss(forget, retain)
"""


def start(folder, fates, *more):
    (folder / "fated.py").write_text(METHOD)
    sweep = [*tiny.own_text(folder), "-m", "method._target_=fated.Fated", f"+method.fate={fates}", *more]
    command = [sys.executable, "-m", "unlearn_lab", *sweep]
    heeding = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs ignore Ctrl-C
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=folder, text=True, preexec_fn=heeding, **pipes)


def statuses(folder):
    records = (json.loads(path.read_text()) for path in folder.rglob("job.json"))
    return {record["settings"]["method"]["fate"]: record["status"] for record in records}


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["basic", tiny.long("joblib")])
def test_the_other_jobs_finish_and_the_one_that_died_is_named(tmp_path, launcher):
    sweep = start(tmp_path, "first,dies,last", f"hydra/launcher={launcher}")
    out, _ = sweep.communicate(timeout=400)
    assert statuses(tmp_path) == {"first": "finished", "dies": "failed", "last": "finished"}
    (failure,) = (line for line in out.splitlines() if line.startswith("Failed: "))
    (died,) = (path.parent.name for path in tmp_path.rglob("job.json") if '"dies"' in path.read_text())
    assert (sweep.returncode, died in failure, "killed" in failure) == (1, True, True)


@pytest.mark.slow
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_stopping_the_command_stops_the_whole_sweep(tmp_path, number, status):
    sweep = start(tmp_path, "waits,last")
    while not (tmp_path / "pid").exists():
        assert sweep.poll() is None
        time.sleep(0.05)
    sweep.send_signal(number)
    sweep.communicate(timeout=60)  # the pipes stay open for as long as the child lives
    assert (sweep.returncode, set(statuses(tmp_path).values())) == (status, {"unfinished"})
    assert int(Path(tmp_path, "pid").read_text()) != sweep.pid

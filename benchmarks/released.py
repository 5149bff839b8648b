"""Running a command with the first release's code and with today's."""

import io
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

TODAY = Path(__file__).resolve().parents[1]


@contextmanager
def release(commit="bb264b2"):
    """A folder with that commit's files, from this clone's history."""
    archive = subprocess.run(["git", "archive", commit], cwd=TODAY, capture_output=True, check=True).stdout
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
        yield Path(folder)


def measured(code, folder, *arguments):
    """The seconds and the peak GB (on Linux) of `python ARGUMENTS` in `folder`, with the package in `code`."""
    environment = os.environ | {"PYTHONPATH": str(code), "WANDB_MODE": "offline"}
    start = time.perf_counter()
    with tempfile.TemporaryFile() as log:
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        log.seek(0)
        assert process.returncode == 0, log.read().decode()
    return time.perf_counter() - start, usage.ru_maxrss / 2**20


def timed(code, folder, *arguments):
    return measured(code, folder, *arguments)[0]


def both(released, folder, *arguments):
    return [timed(code, folder, *arguments) for code in (released, TODAY)]

"""Telling submitit when a SLURM job has ended.

Submitit's own watcher asks `sacct`, which needs SLURM's accounting. It also takes a suspended job for one that has
ended, and waits for ever for a job that was pre-empted and not requeued.
"""

import getpass
import math
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

import submitit

# The final states of a job. A requeued job is PENDING again, and a job in any other state has not ended.
ENDED = (
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
)
FORGOTTEN = "ENDED"  # our state for a job that `squeue` no longer lists, as happens minutes after its end
_SECONDS = 10  # between two calls of `squeue`


class Queue:
    """Tracks the states of the user's jobs with `squeue`. If that fails, the last known states are kept."""

    def __init__(self) -> None:
        self.states: dict[str, str] = {}
        self.asked_at = -math.inf

    def register_job(self, job_id: str) -> None:
        self.states.setdefault(job_id, "UNKNOWN")

    def get_state(self, job_id: str, mode: str = "standard") -> str:
        self.register_job(job_id)
        if mode == "force" or time.monotonic() - self.asked_at > _SECONDS:
            self._ask()
        return self.states[job_id]

    def is_done(self, job_id: str, mode: str = "standard") -> bool:
        return self.get_state(job_id, mode) in (*ENDED, FORGOTTEN)

    def _ask(self) -> None:
        options = ["--noheader", "--array", "--all", "--states=all", f"--user={getpass.getuser()}", "--format=%i %T"]
        with suppress(OSError, subprocess.SubprocessError):
            lines = subprocess.run(["squeue", *options], capture_output=True, text=True, check=True, timeout=60).stdout
            listed = {words[0]: words[1] for words in map(str.split, lines.splitlines()) if len(words) > 1}
            self.states = {job: listed.get(job, old if old in ENDED else FORGOTTEN) for job, old in self.states.items()}
        self.asked_at = time.monotonic()


@contextmanager
def watching_the_queue() -> Iterator[None]:
    theirs, submitit.SlurmJob.watcher = submitit.SlurmJob.watcher, cast(Any, Queue())
    try:
        yield
    finally:
        submitit.SlurmJob.watcher = theirs

"""Running a sweep in a child process, so that the sweep outlives a job that the system kills."""

import os
import select
import signal
import sys
import threading
from typing import Any

from unlearn_lab import terminal
from unlearn_lab.errors import UserError
from unlearn_lab.results.record import Outcome
from unlearn_lab.sweep.journal import KILLED, Journal

_INTERRUPTED = 130  # the exit status after Ctrl-C


def can_supervise() -> bool:
    """Tell whether forking is safe. It is not once PyTorch is imported, which may have started threads or CUDA."""
    return hasattr(os, "fork") and "torch" not in sys.modules and threading.current_thread() is threading.main_thread()


def supervise(journal: Journal) -> int | None:
    """Fork, and return None in the child, which is to run the sweep. The parent waits, and returns the exit status.

    If the child dies in a job, the journal gets that job's failure, and a new child goes on with the other jobs.
    """
    while True:
        (lifeline, parents_end), (heard, childs_end) = os.pipe(), os.pipe()
        sys.stdout.flush()
        if (child := os.fork()) == 0:
            os.close(parents_end)
            os.set_blocking(childs_end, False)
            signal.set_wakeup_fd(childs_end, warn_on_full_buffer=False)
            threading.Thread(target=_end_with_parent, args=(lifeline,), daemon=True).start()
            return None
        status, stopped = _wait(child, heard)
        for end in (lifeline, parents_end, heard, childs_end):
            os.close(end)
        running = journal.take_running(child)
        if stopped or status == _INTERRUPTED or (status >= 0 and not running):
            return status if status >= 0 else 128 - status
        how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
        if not running:
            raise UserError(KILLED.format(f"The sweep's own process {how}"))
        for job in running:
            journal.end(job, [Outcome(job, "failed", cause := KILLED.format(f"its process {how}"))])
            terminal.say(f"  failed: {cause}", "red")


def _wait(child: int, heard: int) -> tuple[int, bool]:
    """Wait for the child, and return its exit status and whether a signal asked the command to stop.

    Each such signal is forwarded to the child, unless the child has received it too.
    """
    stops = []

    def pass_on(number: int, _frame: Any) -> None:
        stops.append(number)
        if not _has_heard(heard, number):  # a terminal sends Ctrl-C to both processes, and `kill` to this one alone
            os.kill(child, number)
            _has_heard(heard, number)

    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)}
    for number in (number for number, handler in before.items() if handler != signal.SIG_IGN):
        signal.signal(number, pass_on)
    try:
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), bool(stops)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _has_heard(heard: int, number: int) -> bool:
    """Tell whether the child receives this signal within 0.2 s. It writes each signal's number to the pipe `heard`."""
    while select.select([heard], [], [], 0.2)[0]:
        if os.read(heard, 1) == bytes([number]):
            return True
    return False


def _end_with_parent(lifeline: int) -> None:
    os.read(lifeline, 1)  # nothing is ever written, so this returns when the parent is gone
    os.kill(os.getpid(), signal.SIGKILL)

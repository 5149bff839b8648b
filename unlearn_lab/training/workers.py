"""Training on several devices. The job's own process starts a worker for each, and waits while they train a stage.

The workers serve one job's stages in turn, so that they import the libraries and load the base only once. The first of
them writes the checkpoints. They end with the job's process, however that ends.

PyTorch's elastic launcher does not fit. It starts new processes for each call, so every stage would pay for the imports
again. It also takes over SIGTERM, on which a stage must first save its state.
"""

import atexit
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, cast

import cloudpickle
import torch

from unlearn_lab import terminal
from unlearn_lab.callbacks.signals import STOPS, HeldSignals
from unlearn_lab.config import Job
from unlearn_lab.errors import UserError, cause_of, is_full_disk
from unlearn_lab.job.prepare import inputs_of
from unlearn_lab.training.fit import Ended, Fit, origins_of

_PATIENCE = timedelta(hours=2)  # how long the others wait for the first worker, which may write a large file


class _Workers:
    def __init__(self, command: str, devices: tuple[torch.device, ...]) -> None:
        self.purpose, self.meeting = (command, devices), tempfile.TemporaryDirectory(prefix="unlearn_lab-")
        self.processes: list[subprocess.Popen[bytes]] = []
        self.pipes: list[Any] = []
        shared = {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "OMP_NUM_THREADS": str(max(torch.get_num_threads() // len(devices), 1)),
        }
        local = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
        for rank in range(len(devices)):
            ours, theirs = Pipe()
            arguments = [sys.executable, "-m", __name__, str(theirs.fileno()), self.meeting.name]
            environment = local | os.environ | shared | {"LOCAL_RANK": str(rank)}
            with theirs, _blocked():
                output = subprocess.DEVNULL if rank else None
                self.processes.append(
                    subprocess.Popen(arguments, env=environment, pass_fds=[theirs.fileno()], stdout=output)
                )
            self.pipes.append(ours)

    def train(self, message: bytes, signals: HeldSignals, advance: Callable[[float], None]) -> Ended | None:
        """Have the workers train one stage. Return its outcome, or None if one died or they were told to stop."""
        ends: dict[Any, Ended] = {}
        told = False
        try:
            for pipe in self.pipes:
                pipe.send_bytes(message)
            while len(ends) < len(self.pipes):
                if signals.waiting and not told:
                    told = True
                    for process in self.processes:
                        process.send_signal(signal.SIGUSR1)
                for pipe in cast(list[Connection], wait(self.pipes, 0.2)):
                    kind, content = pipe.recv()
                    if kind == "failed" and (told or any(p.poll() is not None for p in self.processes)):
                        return None
                    if kind == "failed":
                        raise content
                    if kind == "ended":
                        ends[pipe] = content
                    elif pipe is self.pipes[0]:
                        advance(content)
        except (EOFError, ConnectionError):
            return None
        return None if told else ends[self.pipes[0]]

    def close(self) -> None:
        for process, pipe in zip(self.processes, self.pipes, strict=True):
            process.kill()
            process.wait()
            pipe.close()
        self.meeting.cleanup()


_running: list[_Workers] = []


def train_on_devices(fit: Fit, job: Job, command: str, advance: Callable[[float], None]) -> Ended:
    """Train the stage in one worker process for each device. On a signal to stop, the workers save their work first."""
    if _running and _running[0].purpose != (command, fit.devices):
        close_workers()
    if fit.devices[0].type == "cuda":
        torch.cuda.empty_cache()  # the workers need the memory that measuring has left cached
    signals, ended = HeldSignals(), None
    with signals.around():
        try:
            _running[:] = _running or [_Workers(command, fit.devices)]
            signals.unsaved = True
            signals.listen()
            ended = _running[0].train(cloudpickle.dumps((fit, job, command)), signals, advance)
        finally:
            if ended is None:
                close_workers()
    if ended is None:
        raise UserError(
            f"One of the processes that trained {fit.label} was killed, as the system does when memory runs out. The "
            "same command goes on from the last save."
        )
    return ended


@atexit.register
def close_workers() -> None:
    while _running:
        _running.pop().close()


@contextmanager
def _blocked() -> Iterator[None]:
    """Block the stop signals, so that a worker that is started here inherits the block.

    A terminal or SLURM sends those signals to all processes, and only the job's own should tell the workers to stop.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOPS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _serve(pipe: Connection, meeting: str, rank: int) -> None:
    messages: queue.Queue[bytes] = queue.Queue()

    def listen() -> None:
        try:
            while True:
                messages.put(pipe.recv_bytes())
        finally:  # the job's process is gone, and another may be about to take over its folder
            os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        try:
            fit, job, command = cloudpickle.loads(messages.get())
            pipe.send(("ended", _train(fit, job, command, pipe, meeting, rank)))
        except Exception as error:
            pipe.send(("failed", _portable(error)))


def _train(fit: Fit, job: Job, command: str, pipe: Connection, meeting: str, rank: int) -> Ended:
    device = fit.devices[rank]
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not torch.distributed.is_initialized():
        backend = torch.distributed.get_default_backend_for_device(device)
        torch.distributed.init_process_group(backend, f"file://{meeting}/store", _PATIENCE, len(fit.devices), rank)
    with terminal.calm():
        with warnings.catch_warnings(action="ignore"):  # the job's own process has already shown these notes
            inputs = inputs_of(job, command)
        if origins_of(fit.module, inputs, command) != fit.origins:
            raise UserError(f"The model's files or {fit.module.__name__}'s code changed during the job. Run it again.")
        ended = fit.run(inputs, HeldSignals([signal.SIGUSR1]), lambda share: pipe.send(("advance", share)), rank=rank)
    if device.type == "cuda":
        torch.cuda.empty_cache()
    return ended


def _portable(error: Exception) -> Exception:
    """Convert the error into one that any process can unpickle."""
    if isinstance(error, UserError) or is_full_disk(error):
        return UserError(cause_of(error))
    plain = (torch.OutOfMemoryError if isinstance(error, torch.OutOfMemoryError) else RuntimeError)(cause_of(error))
    plain.add_note(traceback.format_exc())
    return plain


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), sys.argv[2], int(os.environ["LOCAL_RANK"]))

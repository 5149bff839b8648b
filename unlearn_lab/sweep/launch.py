"""Running a sweep's jobs through Hydra's launchers: in turn, side by side, or as a SLURM array."""

import math
import pickle
import re
import signal
import sys
import zlib
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import joblib
import submitit
import torch
from filelock import Timeout
from hydra import compose
from hydra._internal.callbacks import Callbacks
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from joblib.externals.loky.process_executor import TerminatedWorkerError
from omegaconf import DictConfig

from unlearn_lab import terminal
from unlearn_lab.config import Job
from unlearn_lab.config.dotted import key_of
from unlearn_lab.errors import UserError, cause_of
from unlearn_lab.results.record import Outcome
from unlearn_lab.store.files import locked
from unlearn_lab.sweep.compose import hydra_session
from unlearn_lab.sweep.journal import KILLED, Journal
from unlearn_lab.sweep.slurm import watching_the_queue

Work = Callable[[Job, str], list[Outcome]]  # takes a job and its place in the sweep, such as "2/9"


def launch(
    parsed: Namespace, jobs: Sequence[Job], work: Work, journal: Journal, before: int = 0, after: int = 0
) -> tuple[list[Outcome], str | None]:
    """Run `work` on each job, and return the outcomes and, if the launcher itself failed, the cause.

    `before` and `after` count the jobs in the sweep's earlier and later grids.

    When one of joblib's workers is killed, joblib ends the others too. Each job that was running then runs again alone,
    to find out which of them dies, and the sweep goes on.
    """
    if jobs[0].launcher.kind == "slurm":  # its nodes do not share this machine's journal
        with watching_the_queue():
            return _through_hydra(parsed, jobs, work, before, after)
    suspects: list[Path] = []
    while True:
        alone = suspects.pop(0) if suspects else None
        try:
            found = _through_hydra(parsed, jobs, partial(_once, journal, work, alone), before, after)
            if alone is None:
                return found
        except TerminatedWorkerError as error:
            if not (stopped := journal.take_running()):
                return [], f"the launcher failed: {cause_of(error)}"
            if alone:
                journal.end(alone, [Outcome(alone, "failed", KILLED.format("its process was killed"))])
            else:
                suspects, names = stopped, " and ".join(folder.name for folder in stopped)
                terminal.say(f"A worker was killed while running {names}. Each of them runs again, alone.", "yellow")


def ask_for_memory(parsed: Namespace, job: Job, needed_gb: float) -> None:
    """Have SLURM reserve half as much again as a GPU job's estimate of main memory, unless a setting says how much."""
    if job.launcher.kind == "slurm" and job.launcher.gpus and not job.launcher.memory_set:
        parsed.overrides.append(f"hydra.launcher.mem_gb={math.ceil(1.5 * needed_gb)}")


def workers_for(jobs: Sequence[Job]) -> int:
    """Return how many of the jobs run side by side on this machine."""
    gpus, asked = 0 if jobs[0].trainer.device == "cpu" else torch.cuda.device_count(), jobs[0].launcher.workers
    room = max((gpus or joblib.cpu_count()) // max(job.trainer.devices for job in jobs), 1)
    room = room if asked in (None, -1) else joblib.effective_n_jobs(asked)
    return min(len(jobs), room) if jobs[0].launcher.kind == "joblib" else 1


def _once(journal: Journal, work: Work, alone: Path | None, job: Job, position: str) -> list[Outcome]:
    """Do the job's work, unless the journal says that it has ended, or another job is to run `alone`."""
    if (outcomes := journal.outcomes(job.folder)) is None and alone in (None, job.folder):
        journal.start(job.folder)
        journal.end(job.folder, outcomes := work(job, position))
    return outcomes or []


def _through_hydra(
    parsed: Namespace, jobs: Sequence[Job], work: Work, before: int, after: int
) -> tuple[list[Outcome], str | None]:
    paths, count, launcher = list(parsed.import_paths), len(jobs), jobs[0].launcher
    total = before + count + after

    packed = zlib.compress(pickle.dumps(jobs))  # each task gets a copy, and a sweep's jobs are nearly alike

    def task(_config: DictConfig) -> list[Outcome]:  # a launcher may run this in another process
        sys.path += [path for path in paths if path not in sys.path]
        number = HydraConfig.get().job.num
        job, position = _unpacked(packed)[number], f"{before + number + 1}/{total}" if total > 1 else ""
        with terminal.calm(), _exits_on_sigterm(), _side_by_side(job, position):
            return work(job, position)

    # Hydra reads only its own settings from these. The jobs that run are the very ones that were checked.
    of_hydra = [override for override in parsed.overrides if re.match(r"[+~]*hydra[./]", override)]
    overrides = [*jobs[0].overrides, *of_hydra, *parsed.search]
    if launcher.kind == "joblib" and "hydra.launcher.n_jobs" not in map(key_of, overrides):
        overrides.append(f"hydra.launcher.n_jobs={workers_for(jobs)}")  # joblib divides the cores among them
    logs = jobs[0].folder.parent / ".submitit"
    earlier = set(logs.glob("*/*_submitted.pkl"))
    if launcher.kind == "slurm":
        terminal.say(f"Submitting {count} jobs to SLURM, and waiting for them. Their logs are in {logs}.")
    try:
        with hydra_session() as hydra:
            config = compose("config", overrides, return_hydra_config=True)
            # Each launcher plugin needs this context, and Hydra has no public way to build its callbacks.
            context = HydraContext(hydra.config_loader, Callbacks(config))
            returns = Plugins.instance().instantiate_launcher(context, task, config).launch([overrides] * count, 0)
            return [outcome for returned in returns for outcome in returned.return_value], None
    except TerminatedWorkerError:
        raise
    except Exception as error:
        submitted = sorted(set(logs.glob("*/*_submitted.pkl")) - earlier)
        if submitted := [path.parent for path in submitted if path.name.startswith(f"{path.parent.name}_submitted")]:
            return _collect(submitted, jobs), None
        return [], f"the launcher failed: {cause_of(error)}"


@lru_cache(maxsize=1)
def _unpacked(packed: bytes) -> Sequence[Job]:
    return pickle.loads(zlib.decompress(packed))


def _collect(folders: Sequence[Path], jobs: Sequence[Job]) -> list[Outcome]:
    """Wait for each submitted SLURM job's outcome, since Hydra stops waiting at the first job that SLURM ends."""
    outcomes = []
    for folder in folders:
        submitted: Any = submitit.SlurmJob(folder, folder.name)
        try:
            outcomes += submitted.result().return_value
        except Exception:
            job = jobs[int(folder.name.partition("_")[2] or 0)]
            cause = f"SLURM job {folder.name} ended without a result (state {submitted.state}). See {folder}."
            outcomes.append(Outcome(job.folder, "failed", cause))
    return outcomes


@contextmanager
def _exits_on_sigterm() -> Iterator[None]:
    """Exit on SIGTERM. A pre-empted job must leave no result, or submitit takes it for the requeued job's result."""
    before = signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


@contextmanager
def _side_by_side(job: Job, position: str) -> Iterator[None]:
    """Under the joblib launcher, give the job its turn of the machine's GPUs, and prefix its printed lines."""
    if job.launcher.kind != "joblib":
        yield
        return
    with terminal.marked(position), free_slot(job.output_dir / "store" / ".slots") as slot:
        if torch.cuda.is_available():
            torch.cuda.set_device(slot % max(torch.cuda.device_count() // job.trainer.devices, 1) * job.trainer.devices)
        yield


@contextmanager
def free_slot(folder: Path) -> Iterator[int]:
    """Lock and yield the lowest slot number that no living process holds."""
    with ExitStack() as held:
        for slot in range(4096):
            try:
                held.enter_context(locked(folder / f"{slot}.lock"))
            except Timeout:
                continue
            yield slot
            return
    raise UserError(f"Cannot lock any file in {folder}.")

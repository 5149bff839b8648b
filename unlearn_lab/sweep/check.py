"""Checking every job of a sweep before the first one trains, and seeing which stages the jobs share."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from unlearn_lab import terminal
from unlearn_lab.config import Job
from unlearn_lab.config.additions import Always, Was, added
from unlearn_lab.errors import UserError
from unlearn_lab.job.prepare import inputs_key, prepare
from unlearn_lab.job.provenance import own_code
from unlearn_lab.job.setup import Setup
from unlearn_lab.pipeline import Plan, plan
from unlearn_lab.sweep.memory import require_room


class Planned(NamedTuple):
    key: str
    stored: bool
    why: str | None  # in a dry run, how the step differs from a stored one that is nearly the same


Stages = dict[str, Planned]  # one job's steps by label, each stage after those that it starts from
# From the folder of the job that computes some shared stages, to the jobs that own them and the stages' labels.
Shares = dict[Path, list[tuple[Job, set[str]]]]


def check(jobs: Sequence[Job], command: str) -> tuple[list[Stages], float]:
    """Load and check what each job needs, so that the last job's fault is known before the first one trains.

    Return each job's stages, and the most GB of main memory that any of them needs.
    """
    stages, memory = {}, 0.0
    for setup in setups(jobs, command, weights=True):
        stages[setup.job.folder] = stages_of(planned := plan(setup), dry_run=False)
        memory = max(memory, require_room(setup, planned.stages))
        own_code(setup)  # read the code now, while its files are what was imported
    return [stages[job.folder] for job in jobs], memory


def _refuse_shared_folders(jobs: Sequence[Job]) -> None:
    """A default that is a rule, such as `data.max_length=auto`, has the folder of the value that it has replaced.

    A setting that only adds a measurement, such as `llc.paper`, has one folder for all of its values.
    """
    rules = [name for name, mark in added().items() if isinstance(mark, Was | Always)]
    first: dict[tuple[Path, str], Any] = {}
    for job, name in itertools.product(jobs, rules):
        if (other := first.setdefault((job.folder, name), value := attrgetter(name)(job))) != value:
            raise UserError(f"The jobs with {name}={other} and {value} would share a folder. Run them as two sweeps.")


def setups(jobs: Sequence[Job], command: str, weights: bool) -> Iterator[Setup]:
    """Check and prepare the jobs, in an order in which each model and each data set is loaded only once."""
    _refuse_shared_folders(jobs)
    alike: dict[str, list[Job]] = {}
    for job in jobs:
        alike.setdefault(inputs_key(job), []).append(job)
    with terminal.progress("checking models and data", len(jobs)) as advance:
        for job in itertools.chain(*alike.values()):
            yield prepare(job, command, job.launcher.kind == "slurm", weights)
            advance(1)


def stages_of(planned: Plan, dry_run: bool) -> Stages:
    store, stages = planned.splits.setup.store, {}
    for label, step in planned.steps.items():
        if not (dry_run and step.kind == "given"):  # a given model is only read, and its key needs its weights
            key, entry = store.look_up(step)
            stages[label] = Planned(key, bool(entry), store.why_again(step) if dry_run else None)
    return stages


def shares_of(jobs: Sequence[Job], stages: Sequence[Stages]) -> Shares:
    """Find the stages that several jobs use, and list each under the first job that uses it.

    Jobs that have the same first stage hand their shared stages to one of them, so that no job waits for another.
    """
    distinct = {job.folder: own for job, own in zip(jobs, stages, strict=True)}
    users = Counter(stage.key for own in distinct.values() for stage in own.values())
    leaders: dict[str, Path] = {}
    shares: Shares = {}
    for job, own, fresh in zip(jobs, stages, first_uses(stages), strict=True):
        leader = leaders.setdefault(next(iter(own.values())).key, job.folder)
        if labels := {label for label, stage in fresh.items() if users[stage.key] > 1}:
            shares.setdefault(leader, []).append((job, labels))
    return shares


def first_uses(stages: Sequence[Stages]) -> Iterator[Stages]:
    """Yield, for each job, the stages that no earlier job has."""
    seen: set[str] = set()
    for own in stages:
        yield {label: stage for label, stage in own.items() if stage.key not in seen}
        seen |= {stage.key for stage in own.values()}

"""Checking every job of a sweep before the first one trains, and seeing which stages the jobs share."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from unlearn_lab import terminal
from unlearn_lab.config import Job
from unlearn_lab.job.needs import needs_of
from unlearn_lab.job.prepare import inputs_key, prepare
from unlearn_lab.job.provenance import code_of
from unlearn_lab.pipeline import plan


class Planned(NamedTuple):
    key: str
    stored: bool
    why: str | None  # in a dry run, how the step differs from a stored one that is nearly the same


Stages = dict[str, Planned]  # one job's steps by label, each stage after those that it starts from
# From the folder of the job that computes some shared stages, to the jobs that own them and the stages' labels.
Shares = dict[Path, list[tuple[Job, set[str]]]]


def check(jobs: Sequence[Job], command: str, needs: dict[Path, str] | None = None) -> list[Stages]:
    """Load and check every job's inputs, so that a fault in the last job is found before the first one trains.

    A dry run passes `needs`, which is filled with each job's estimate of memory and disk. It loads no weights.
    """
    dry_run = needs is not None
    alike: dict[str, list[int]] = {}
    for number, job in enumerate(jobs):  # grouped, so that each model and each data set is loaded once
        alike.setdefault(inputs_key(job), []).append(number)
    stages: list[Stages] = [{} for _ in jobs]
    with terminal.progress("checking models and data", len(jobs)) as advance:
        for number in itertools.chain(*alike.values()):
            setup = prepare(jobs[number], command, jobs[number].launcher.kind == "slurm", weights=not dry_run)
            planned = plan(setup)
            if needs is None:
                code_of(setup)  # read the source files now, while they still match the imported code
            else:
                needs[setup.job.folder] = needs_of(setup, planned.stages)
            for label, step in planned.steps.items():
                if dry_run and step.kind == "given":  # a given model is never computed, and its key needs its weights
                    continue
                key, entry = setup.store.look_up(step)
                stages[number][label] = Planned(key, bool(entry), setup.store.why_again(step) if dry_run else None)
            advance(1)
    return stages


def shares_of(jobs: Sequence[Job], stages: Sequence[Stages]) -> Shares:
    """Find the stages that several jobs use, and list each under the first job that uses it.

    Jobs that have the same first stage hand their shared stages to one of them, so that no job waits for another.
    """
    distinct = {job.folder: own for job, own in zip(jobs, stages, strict=True)}
    users = Counter(stage.key for own in distinct.values() for stage in own.values())
    leaders: dict[str, Path] = {}
    shares: Shares = {}
    for job, own, fresh in zip(jobs, stages, _first_uses(stages), strict=True):
        leader = leaders.setdefault(next(iter(own.values())).key, job.folder)
        if labels := {label for label, stage in fresh.items() if users[stage.key] > 1}:
            shares.setdefault(leader, []).append((job, labels))
    return shares


def show_plan(jobs: Sequence[Job], stages: Sequence[Stages], needs: dict[Path, str]) -> None:
    """Print what each job would compute, and what it would find in the store."""
    for number, (job, own, fresh) in enumerate(zip(jobs, stages, _first_uses(stages), strict=True), start=1):
        kinds: dict[str, list[str]] = {"stored": [], "from an earlier job": [], "to compute": []}
        for label, stage in own.items():
            kinds["stored" if stage.stored else "to compute" if label in fresh else "from an earlier job"].append(label)
        lines = [f"{heading}: {', '.join(labels)}" for heading, labels in kinds.items() if labels]
        lines += [stage.why for stage in fresh.values() if stage.why]
        terminal.say("\n  ".join([f"Job {number}/{len(jobs)}: {job.name}", *lines, needs[job.folder]]))
    distinct = {stage.key: stage.stored for own in stages for stage in own.values()}
    stored = sum(distinct.values())
    terminal.say(
        f"\n{len(jobs)} job{'s' * (len(jobs) > 1)}: {len(distinct) - stored} stages to compute, {stored} stored. "
        "Nothing was run."
    )


def _first_uses(stages: Sequence[Stages]) -> Iterator[Stages]:
    """Yield, for each job, the stages that no earlier job has."""
    seen: set[str] = set()
    for own in stages:
        yield {label: stage for label, stage in own.items() if stage.key not in seen}
        seen |= {stage.key for stage in own.values()}

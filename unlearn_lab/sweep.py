"""What spans a sweep's jobs: checking them all first, keeping one's failure from the rest, and the closing table."""

import traceback
import uuid
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from unlearn_lab import secrets, terminal
from unlearn_lab.config import Job
from unlearn_lab.errors import UserError, cause_of
from unlearn_lab.lab import Lab
from unlearn_lab.launch import Work, launch
from unlearn_lab.pipeline import plan, run_job, share
from unlearn_lab.report.summary import summarise
from unlearn_lab.results import ENDED, JobFolder, Outcome, read_jobs

Grid = tuple[Namespace, list[Job]]  # a command line, and its jobs


class Planned(NamedTuple):
    key: str
    stored: bool


Stages = dict[str, Planned]  # by label, parents first


def run_sweep(grids: Sequence[Grid]) -> int:
    """The exit status."""
    command, flags = uuid.uuid4().hex, grids[0][0]
    jobs = [job for _, cells in grids for job in cells]
    stages = check(jobs, command)
    if flags.dry_run:
        _show_plan(jobs, stages)
        return 0
    for job in jobs:
        JobFolder.reserve(job)
    work: Work = partial(_whole, command)
    if flags.shared_only:
        shares = _shares(jobs, stages)
        jobs = [job for share_of_one in shares.values() for job, _ in share_of_one]
        if not jobs:
            terminal.say("No two of these jobs share a stage, so there is nothing to run first.")
            return 0
        work = partial(_shared, command, shares)
    outcomes: dict[Path, Outcome] = {}
    sizes = [len(cells) for _, cells in grids]
    for number, (parsed, cells) in enumerate(grids):
        found, failure = launch(parsed, cells, work, sum(sizes[:number]), sum(sizes[number + 1 :]))
        outcomes |= {job.folder: Outcome.read(job.folder, command, failure) for job in cells if failure}
        outcomes |= {outcome.folder: outcome for outcome in found}
    ends = [outcomes.get(job.folder) or Outcome(job.folder, "failed", "it did not run") for job in jobs]
    if not flags.shared_only:
        return conclude(ends, jobs[0].report)
    if not (status := _name_failures(ends)):
        terminal.say("\nThe shared stages are in the store. Run the same command without --shared-only.")
    return status


def check(jobs: Sequence[Job], command: str) -> dict[Path, Stages]:
    """Load and check what each job needs, so that the last job's fault is known before the first one trains."""
    stages = {}
    with terminal.progress("checking models and data", len(jobs)) as advance:
        for job in jobs:
            lab = Lab(job, command, submitting=job.launcher.kind == "slurm")
            steps = plan(lab).steps(lab).items()
            stages[job.folder] = {label: Planned(lab.store.key(step), lab.store.has(step)) for label, step in steps}
            advance(1)
    return stages


def attempt(job: Job, action: Callable[[], Outcome]) -> Outcome:
    """One job's failure becomes its outcome."""
    try:
        return action()
    except Exception as error:
        cause = cause_of(error)
        if not isinstance(error, UserError):
            with suppress(OSError):
                (log := job.folder / "error.log").write_text(secrets.hidden(traceback.format_exc()), encoding="utf-8")
                cause += f" (the traceback is in {log})"
        terminal.say(f"  failed: {cause}", "red")
        return Outcome(job.folder, "failed", cause)


def conclude(outcomes: Sequence[Outcome], report: bool, report_folder: Path | None = None) -> int:
    """Print the table, and return the exit status. A diverged method is a result, not a failure."""
    if done := [outcome.folder for outcome in outcomes if outcome.status in ENDED]:
        terminal.table(*summarise(read_jobs(done)))
    sweeps = list(dict.fromkeys(outcome.folder.parent for outcome in outcomes))
    for folder in sweeps if len(outcomes) > 1 else [outcomes[0].folder]:
        terminal.say(f"Results: {folder}")
    for place in dict.fromkeys(outcome.mirror for outcome in outcomes if outcome.mirror):
        terminal.say(f"W&B:     {place}")
    status = _name_failures(outcomes)
    if report and done:
        from unlearn_lab.report.page import write_report

        for folder in sweeps:
            terminal.say(f"Report:  {write_report(folder, report_folder)}")
    return status


def _name_failures(outcomes: Sequence[Outcome]) -> int:
    failed = [outcome for outcome in outcomes if outcome.status == "failed"]
    for outcome in failed:
        terminal.say(f"Failed: {outcome.folder.name}: {outcome.error}", "red")
    return 1 if failed else 0


def _whole(command: str, job: Job, position: str) -> list[Outcome]:
    return [attempt(job, partial(run_job, job, command, position))]


def _shared(command: str, shares: dict[Path, list[tuple[Job, set[str]]]], job: Job, position: str) -> list[Outcome]:
    return [
        attempt(other, partial(run_job, other, command, position, partial(share, labels), mirrored=False))
        for other, labels in shares.get(job.folder, [])
    ]


def _shares(jobs: Sequence[Job], stages: dict[Path, Stages]) -> dict[Path, list[tuple[Job, set[str]]]]:
    """Each stage that several jobs use, with the first of them. One job does all that grow from the same first stage,
    so that none waits for another."""
    users = Counter(stage.key for labelled in stages.values() for stage in labelled.values())
    leaders: dict[str, Path] = {}
    shares: dict[Path, list[tuple[Job, set[str]]]] = {}
    for job, fresh in _first_uses(jobs, stages):
        leader = leaders.setdefault(next(iter(stages[job.folder].values())).key, job.folder)
        if labels := {label for label, stage in fresh.items() if users[stage.key] > 1}:
            shares.setdefault(leader, []).append((job, labels))
    return shares


def _first_uses(jobs: Sequence[Job], stages: dict[Path, Stages]) -> Iterator[tuple[Job, Stages]]:
    seen: set[str] = set()
    for job in jobs:
        yield job, {label: stage for label, stage in stages[job.folder].items() if stage.key not in seen}
        seen |= {stage.key for stage in stages[job.folder].values()}


def _show_plan(jobs: Sequence[Job], stages: dict[Path, Stages]) -> None:
    for number, (job, fresh) in enumerate(_first_uses(jobs, stages), start=1):
        terminal.say(f"Job {number}/{len(jobs)}: {job.name}", "bold")
        kinds: dict[str, list[str]] = {"stored": [], "from an earlier job": [], "to compute": []}
        for label, stage in stages[job.folder].items():
            kinds["stored" if stage.stored else "to compute" if label in fresh else "from an earlier job"].append(label)
        for heading, labels in kinds.items():
            if labels:
                terminal.say(f"  {heading}: {', '.join(labels)}")
    distinct = {stage for labelled in stages.values() for stage in labelled.values()}
    stored = sum(stage.stored for stage in distinct)
    terminal.say(f"\n{len(jobs)} jobs: {len(distinct) - stored} stages to compute, {stored} stored. Nothing was run.")

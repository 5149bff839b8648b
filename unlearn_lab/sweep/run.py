"""Running a sweep's jobs so that one's failure does not stop the rest, and the table that ends the sweep."""

import traceback
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from unlearn_lab import terminal
from unlearn_lab.config import Job
from unlearn_lab.config.unused import note_unused
from unlearn_lab.errors import UserError, cause_of, without_rows
from unlearn_lab.pipeline import run_job
from unlearn_lab.report.cells import cells_of
from unlearn_lab.report.summary import labels_of, summarise
from unlearn_lab.report.table_formats import Table
from unlearn_lab.results.folder import JobFolder
from unlearn_lab.results.load import read_jobs, stored_jobs
from unlearn_lab.results.record import ENDED, Outcome, read_record
from unlearn_lab.sweep.check import Shares, check, shares_of
from unlearn_lab.sweep.dry_run import dry_run
from unlearn_lab.sweep.journal import Journal
from unlearn_lab.sweep.launch import Work, ask_for_memory, launch
from unlearn_lab.verdict.load import verdict_of

_COLOURS = {"no_trace": "bold green", "undecided": "bold"}
Grid = tuple[Namespace, list[Job]]  # a command line, and its jobs


def run_sweep(grids: Sequence[Grid], journal: Journal, tuning: bool = False) -> int:
    """Check and run the jobs of all grids, and return the exit status."""
    command, flags = journal.command, grids[0][0]
    jobs = [job for _, cells in grids for job in cells]
    for job in jobs:
        note_unused(job, tuning=tuning)
    if flags.dry_run:
        dry_run(jobs, command)
        return 0
    stages, memory = check(jobs, command)
    for parsed, cells in grids:
        ask_for_memory(parsed, cells[0], memory)
    for job in jobs:
        JobFolder.reserve(job)
    work: Work = partial(_whole, command)
    if flags.shared_only:
        shares = shares_of(jobs, stages)
        jobs = [job for share_of_one in shares.values() for job, _ in share_of_one]
        if not jobs:
            terminal.say("No two of these jobs share a stage, so there is nothing to run first.")
            return 0
        work = partial(_shared, command, shares)
    outcomes: dict[Path, Outcome] = {}
    sizes = [len(cells) for _, cells in grids]
    for number, (parsed, cells) in enumerate(grids):
        found, failure = launch(parsed, cells, work, journal, sum(sizes[:number]), sum(sizes[number + 1 :]))
        outcomes |= {job.folder: Outcome.read(job.folder, command, failure) for job in cells if failure}
        outcomes |= {outcome.folder: outcome for outcome in found}
    ends = [outcomes.get(job.folder) or Outcome(job.folder, "failed", "it did not run") for job in jobs]
    for job, end in zip(jobs, ends, strict=True):
        if end.status == "failed":
            with suppress(OSError, UserError):  # the disk may be what failed
                JobFolder.mark_failed(job, str(end.error))
    if not flags.shared_only:
        return conclude(ends, jobs[0].report)
    if not (status := _name_failures(ends)):
        terminal.say("\nThe shared stages are in the store. Run the same command without --shared-only.")
    return status


def attempt(job: Job, action: Callable[[], Outcome]) -> Outcome:
    """Run `action`, and turn an exception into a failed outcome. An unexpected one is written to error.log."""
    try:
        return action()
    except Exception as error:
        cause = cause_of(error)
        if not isinstance(error, UserError):
            with suppress(OSError):
                (log := job.folder / "error.log").write_text(without_rows(traceback.format_exc()), encoding="utf-8")
                cause += f" (the traceback is in {log})"
        terminal.say(f"  failed: {cause}", "red")
        return Outcome(job.folder, "failed", cause)


def conclude(outcomes: Sequence[Outcome], report: bool, report_folder: Path | None = None) -> int:
    """Print the table and the verdicts, and return the exit status. A diverged method is a result, not a failure."""
    if done := [outcome.folder for outcome in outcomes if outcome.status in ENDED]:
        terminal.table(*summarise(results := read_jobs(done)))
    for board in _benchmark_tables(done):
        terminal.table(
            dict(zip(board.columns, map(list, zip(*board.texts, strict=True)), strict=True)), [board.caption]
        )
    sweeps = list(dict.fromkeys(outcome.folder.parent for outcome in outcomes))
    for folder in sweeps if len(outcomes) > 1 else [outcomes[0].folder]:
        terminal.say(f"Results: {folder}")
    for place in dict.fromkeys(outcome.wandb for outcome in outcomes if outcome.wandb):
        terminal.say(f"W&B:     {place}")
    status = _name_failures(outcomes)
    for folder in sweeps if report and done else ():
        status = status if report_on(folder, report_folder) else 2
    if done:
        labels = labels_of(results)
        for job in stored_jobs(done):
            verdict = verdict_of(job)
            terminal.say(f"\n{labels[job.name]}: {verdict.word}", _COLOURS.get(verdict.word, "bold red"))
            terminal.say("\n".join(f"  {line}" for line in (verdict.who, verdict.because) if line))
    return status


def report_on(folder: Path, out: Path | None) -> bool:
    """Write the report, and return whether that worked. If it did not, the command's results are still worth having."""
    from unlearn_lab.report.page import write_report  # it imports matplotlib

    try:
        terminal.say(f"Report:  {write_report(folder, out)}")
    except UserError as error:
        terminal.say(f"The report is not complete: {error}", "red")
        return False
    return True


def _benchmark_tables(done: Sequence[Path]) -> list[Table]:
    """Build the leaderboards of the jobs whose `leaderboard` setting names a benchmark's columns."""
    if not (asking := [folder for folder in done if read_record(folder)["settings"].get("leaderboard")]):
        return []
    from unlearn_lab.report.sections import leaderboards  # it imports matplotlib

    jobs = stored_jobs(asking)
    return [*leaderboards(cells_of(jobs), {job: verdict_of(job) for job in jobs})]


def _name_failures(outcomes: Sequence[Outcome]) -> int:
    failed = [outcome for outcome in outcomes if outcome.status == "failed"]
    for outcome in failed:
        terminal.say(f"Failed: {outcome.folder.name}: {outcome.error}", "red")
    return 1 if failed else 0


def _whole(command: str, job: Job, position: str) -> list[Outcome]:
    return [attempt(job, partial(run_job, job, command, position))]


def _shared(command: str, shares: Shares, job: Job, position: str) -> list[Outcome]:
    return [
        attempt(other, partial(run_job, other, command, position, shared=labels))
        for other, labels in shares.get(job.folder, [])
    ]

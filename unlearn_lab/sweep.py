"""What spans a sweep's jobs: checking them all first, keeping one's failure from the rest, and the closing table."""

import traceback
from collections.abc import Sequence

from unlearn_lab import terminal
from unlearn_lab.config import Job
from unlearn_lab.errors import UserError, first_line
from unlearn_lab.materials import prepare
from unlearn_lab.pipeline import run_job
from unlearn_lab.report.summary import summarise
from unlearn_lab.results import read_jobs, read_record


def check(jobs: Sequence[Job], command: str) -> None:
    """Load and check what each job needs, so that the last job's fault is known before the first one trains."""
    with terminal.progress("checking models and data", len(jobs)) as advance:
        for job in jobs:
            prepare(job, command)
            advance(1)


def attempt(job: Job, command: str, position: str) -> None:
    with terminal.calm():
        try:
            run_job(job, command, position)
        except UserError as error:
            terminal.say(f"  failed: {error}", "red")
        except Exception as error:
            log = job.folder / "error.log"
            log.parent.mkdir(parents=True, exist_ok=True)
            log.write_text(traceback.format_exc(), encoding="utf-8")
            terminal.say(f"  failed: {type(error).__name__}: {first_line(error)} (the traceback is in {log})", "red")


def conclude(jobs: Sequence[Job], command: str) -> int:
    """Print the table, and return the exit status. A diverged method is a result, not a failure."""
    records = {job.folder: read_record(job.folder) for job in jobs if (job.folder / "job.json").exists()}
    ran = {folder: record for folder, record in records.items() if record["command"] == command}
    done = [folder for folder, record in ran.items() if record["status"] in ("finished", "diverged")]
    if done:
        terminal.table(*summarise(read_jobs(done)))
    failed = [job for job in jobs if job.folder not in done]
    for job in failed:
        terminal.say(f"Failed: {job.name}: {ran.get(job.folder, {}).get('error') or 'it did not finish'}", "red")
    for folder in dict.fromkeys(job.folder.parent if len(jobs) > 1 else job.folder for job in jobs):
        terminal.say(f"Results: {folder}")
    mirrors = [record["wandb"] for record in ran.values() if record.get("wandb")]
    for place in dict.fromkeys(mirror["where"] for mirror in mirrors):
        terminal.say(f"W&B:     {place}")
    return 1 if failed else 0

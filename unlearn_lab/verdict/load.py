"""The verdicts of the jobs in a folder."""

import os

import pandas as pd

from unlearn_lab.migration.verdicts import case_of_summaries
from unlearn_lab.results.load import StoredJob, job_folders, stored_jobs
from unlearn_lab.results.record import ENDED
from unlearn_lab.results.rows import read_rows
from unlearn_lab.verdict.case import Case
from unlearn_lab.verdict.rules import decide
from unlearn_lab.verdict.sentences import Verdict, verdict_for
from unlearn_lab.verdict.tables import case_of


def load_verdicts(folder: str | os.PathLike[str]) -> pd.DataFrame:
    """Load the verdict of each job at or below `folder`, in the columns `job`, `method`, `verdict` and `because`.

    `verdict` is one of `damaged`, `remembered`, `hidden`, `overshot`, `no_trace` and `undecided`, and `because` is a
    sentence with its numbers. `job` is the same as in `load_results`.
    """
    jobs = stored_jobs(job_folders(folder))
    found = [(job.name, job.record["choices"]["method"], (v := verdict_of(job)).word, v.because) for job in jobs]
    return pd.DataFrame(found, columns=["job", "method", "verdict", "because"])


def load_subjects(folder: str | os.PathLike[str]) -> pd.DataFrame:
    """Load the verdict on each forget subject of each job, in the columns `job`, `method`, `row`, `verdict` and `p`.

    `row` is the subject's first row in your own file, from 0. `verdict` is one of `remembered`, `hidden`, `no_trace`
    and `undecided`. `p` is the chance that a subject whom the model never saw does as well, if that is known.
    """
    found = [
        verdict_of(job).subjects.assign(job=job.name, method=job.record["choices"]["method"])
        for job in stored_jobs(job_folders(folder))
    ]
    return pd.concat(found, ignore_index=True)[["job", "method", "row", "verdict", "p"]].astype({"row": int})


def verdict_of(job: StoredJob, references: bool = True) -> Verdict:
    """Work out the job's verdict. With `references=False`, judge its per-row values without the retrained models."""
    record, rows = job.record, read_rows(job.folder)
    level, damage = (record["settings"]["verdict"][key] for key in ("level", "damage"))
    ended = record["status"] in ENDED
    if rows is not None and (ended or rows.attrs["command"] == record["command"]):
        if not record["settings"]["show_text"]:  # a report may be asked for no text, whatever the job stored
            rows.attrs.pop("names", None)
        return verdict_for(decide(case_of(rows, level, damage, references)))
    if ended and ((job.rows.phase == "unlearn") & (job.rows.metric == "loss") & (job.rows.health == "diverged")).any():
        return verdict_for(decide(Case(level, damage, broken=True)))
    if ended:
        return verdict_for(decide(case_of_summaries(job.rows, record, level, damage)))
    brief = f"the job is {record['status']}".replace("is failed", "failed")
    return Verdict("undecided", f"{brief.capitalize()}, so there is nothing to judge; run its command again.", brief)

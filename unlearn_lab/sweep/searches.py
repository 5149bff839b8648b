"""Keeps the record of each search of `tune`, and prints the table that ends the command."""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from unlearn_lab import terminal
from unlearn_lab.config import Job
from unlearn_lab.errors import UserError
from unlearn_lab.report.labels import describe, telling
from unlearn_lab.report.leaderboard import TUNING, Standing, models_of
from unlearn_lab.report.stat import Stat
from unlearn_lab.report.table_formats import number, shown
from unlearn_lab.report.tuning import plot_trials
from unlearn_lab.results import spreadsheet
from unlearn_lab.results.load import stored_job
from unlearn_lab.results.record import FORMAT, flat_settings
from unlearn_lab.store.files import digest, read_json, write_json
from unlearn_lab.store.written import publish
from unlearn_lab.sweep.space import as_overrides

_HARDLY_NEARER = 0.9  # a best score above this is hardly better than the original's, which is 1


def show_searches(jobs: Sequence[Job], searches: Sequence[dict[str, Any]]) -> None:
    settings = [flat_settings({"settings": job.settings(), "choices": job.choices}) for job in jobs]
    labels = [describe(one, telling(settings, ["method"])) for one in settings]
    bests = [best_trial(search["trials"]) for search in searches]
    columns = {
        "search": labels,
        "first\ntrial": [shown_score(search["trials"][0]) for search in searches],
        "best\ntrial": [*map(shown_score, bests)],
        "on other rows\nand new seeds": [
            shown(_held_out(job, search)) for job, search in zip(jobs, searches, strict=True)
        ],
        "overrides to reuse": [" ".join(as_overrides(best["values"])) for best in bests],
    }
    notes = ["The distance from retraining: 1 is the original, 0 is a retraining, and damage adds to it."]
    if idle := [label for label, best in zip(labels, bests, strict=True) if best["score"] > _HARDLY_NEARER]:
        notes.append(f"Hardly better than doing nothing: {'; '.join(idle)}. Try more trials, epochs or a wider range.")
    terminal.table(columns, notes)
    trials = pd.DataFrame(
        {"search": label, "trial": at, "overrides": " ".join(as_overrides(trial["values"]))}
        | {name: trial[name] for name in ("score", "gap", "fall")}
        | {"best": trial is best}
        for label, search, best in zip(labels, searches, bests, strict=True)
        for at, trial in enumerate(search["trials"], start=1)
    )
    files = {
        "trials.csv": spreadsheet.to_csv(trials).encode(),
        "trials.png": plot_trials(trials, jobs[0].verdict.damage),
    }
    publish(folder := search_file(jobs[0]).parent, files)
    terminal.say(f"Trials: {folder / 'trials.png'}, and trials.csv beside it")


def _held_out(job: Job, search: dict[str, Any]) -> Stat:
    with suppress(UserError):  # `conclude` has already reported a winner that failed
        each = [models_of(stored_job(job.folder.with_name(name)), tuned=True) for name in search["winners"]]
        scores = np.array([models.distance(job.verdict.damage).score if models else math.inf for models in each])
        return Standing(scores).stat
    return Stat()


def shown_score(trial: dict[str, Any]) -> str:
    return number(trial["score"]) if trial["score"] else "diverged"


def best_trial(trials: Sequence[dict[str, Any]]) -> dict[str, Any]:
    return min(trials, key=lambda trial: trial["score"] or math.inf)


def search_file(job: Job) -> Path:
    return job.folder.parent / TUNING / f"{job.name}_{digest(repr(job.search))[:6]}.json"


def read_search(job: Job) -> dict[str, Any]:
    return read_json(search_file(job))


def write_search(job: Job, trials: Sequence[dict[str, Any]], winners: Sequence[str] = ()) -> None:
    """Save the search's record, and list any earlier winners as `superseded`.

    Their folders stay in the sweep's folder, and the leaderboard must not show both the old and the new winners.
    """
    earlier = read_search(job)
    overrides = as_overrides(best_trial(trials)["values"]) if winners else []
    superseded = sorted({*earlier.get("winners", ()), *earlier.get("superseded", ())} - {*winners})
    write_json(
        search_file(job),
        {"format": FORMAT, "trials": trials, "winners": winners, "superseded": superseded, "overrides": overrides},
    )

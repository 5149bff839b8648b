"""The `tune` command: search the method's settings for each job of a sweep, and run the best ones on new seeds.

The launcher runs a whole search as one task. Each trial is a stage in the store, so none is trained twice.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from unlearn_lab import terminal
from unlearn_lab.config import Job
from unlearn_lab.config.unused import note_unused
from unlearn_lab.errors import UserError, notify
from unlearn_lab.job.bases import remember
from unlearn_lab.job.devices import described
from unlearn_lab.job.judged import unseen_role
from unlearn_lab.job.prepare import inputs_of, prepare
from unlearn_lab.pipeline import plan, run_attempt, run_job
from unlearn_lab.report.cells import Stat, describe, telling
from unlearn_lab.report.leaderboard import TUNING, Standing, models_of, search_in
from unlearn_lab.report.table_formats import number, shown
from unlearn_lab.report.tuning import plot_trials
from unlearn_lab.results import spreadsheet
from unlearn_lab.results.load import stored_job
from unlearn_lab.results.record import FORMAT, Outcome, flat_settings
from unlearn_lab.store.files import digest, locked, write_json, write_text
from unlearn_lab.sweep.check import check
from unlearn_lab.sweep.journal import Journal
from unlearn_lab.sweep.launch import launch
from unlearn_lab.sweep.run import Grid, attempt, conclude, run_sweep
from unlearn_lab.sweep.space import Space, as_overrides

_HARDLY_NEARER = 0.9  # a best score above this is hardly better than the original's, which is 1


def run_searches(grids: Sequence[Grid], journal: Journal) -> int:
    """Check and run the searches, and return the exit status."""
    (parsed, jobs), *_ = grids
    if parsed.shared_only:
        raise UserError("tune takes no --shared-only. Run the same settings as a sweep with that flag first.")
    for job in jobs:
        Space(job)
    if parsed.dry_run:
        terminal.say(
            "Each job stands for a search, which unlearns tune.trials times and then runs tune.seeds whole jobs."
        )
        return run_sweep(grids, journal, tuning=True)
    for job in jobs:
        note_unused(job, tuning=True)
    check(jobs, journal.command)
    for job in (job for job in jobs if not job.retrain.repeats):
        if unseen_role(job, inputs_of(job, journal.command)) == "retain":
            raise UserError("tune needs something to aim at: a retrained model, or unseen rows in data.holdout.")
        if job.data.forget_split:
            raise UserError(
                "TOFU's holdout is unlike its forget rows, so tune needs a retrained model, and retrain.log "
                "cannot replace one. Set retrain.repeats or retrain.checkpoints."
            )
        notify("There is no retrained model, so tune aims at the original's losses on the unseen rows.")
    outcomes, failure = launch(parsed, jobs, partial(_search, journal.command), journal)
    status = conclude(outcomes or [Outcome(jobs[0].folder, "failed", failure)], jobs[0].report)
    if ended := [(job, search) for job in jobs if (search := _read(job)).get("winners")]:
        _show(*zip(*ended, strict=True))
    return status


def _search(command: str, job: Job, position: str) -> list[Outcome]:
    winners: list[Job] = []

    def search() -> Outcome:
        with locked(_file(job).with_suffix(".lock"), f"another command, which is tuning {job.name}"):
            winners.extend(_winners(command, job, position))
        return Outcome(job.folder, "finished")

    if (ended := attempt(job, search)).error:
        return [ended]
    return [attempt(winner, partial(run_job, winner, command, position)) for winner in winners]


def _winners(command: str, job: Job, position: str) -> list[Job]:
    """Run the trials, and return a job with the best trial's settings for each new unlearning seed."""
    space, setup = Space(job), prepare(job, command)
    terminal.say(
        f"\nSearch {position}".rstrip() + f": method={job.choices['method']}, on {described(setup.devices)}", "bold"
    )
    remember(setup.inputs, setup.store.root)
    earlier, trials = _read(job).get("trials", []), list[dict[str, Any]]()
    for at in range(job.tune.trials):
        # Reuse a recorded trial while those before it are unchanged: another machine may round Optuna's choice anew.
        known = at < len(earlier) and earlier[:at] == trials
        values = earlier[at]["values"] if known else space.next([(t["values"], t["score"] or math.inf) for t in trials])
        if not known:
            _write(job, [*trials, {"values": values}])
        models = run_attempt(plan(prepare(space.job_with(values), command)))
        found = (
            models.distance(job.verdict.damage)._asdict()
            if models
            else dict.fromkeys(("score", "gap", "fall"), math.inf)
        )
        trials.append(
            {"values": values} | {name: max(float(v), 1e-9) if np.isfinite(v) else None for name, v in found.items()}
        )
        terminal.say(f"  trial {at + 1}/{job.tune.trials}: {_score(trials[-1])} with {' '.join(as_overrides(values))}")
    if (best := _best(trials))["score"] is None:
        _write(job, trials)
        raise UserError(f"All {len(trials)} trials diverged. Start from a lower unlearn.lr.")
    first = job.seed if job.unlearn.seed is None else job.unlearn.seed
    winners = [space.job_with(best["values"] | {"unlearn.seed": first + n}) for n in range(1, job.tune.seeds + 1)]
    _write(job, trials, winners=[winner.name for winner in winners])
    return winners


def _show(jobs: Sequence[Job], searches: Sequence[dict[str, Any]]) -> None:
    settings = [flat_settings({"settings": job.settings(), "choices": job.choices}) for job in jobs]
    labels = [describe(one, telling(settings, ["method"])) for one in settings]
    bests = [_best(search["trials"]) for search in searches]
    columns = {
        "search": labels,
        "first\ntrial": [_score(search["trials"][0]) for search in searches],
        "best\ntrial": [*map(_score, bests)],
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
    write_text((folder := _file(jobs[0]).parent) / "trials.csv", spreadsheet.to_csv(trials))
    plot_trials(trials, jobs[0].verdict.damage, folder / "trials.png")
    terminal.say(f"Trials: {folder / 'trials.png'}, and trials.csv beside it")


def _held_out(job: Job, search: dict[str, Any]) -> Stat:
    with suppress(UserError):  # `conclude` has already reported a winner that failed
        each = [models_of(stored_job(job.folder.with_name(name)), tuned=True) for name in search["winners"]]
        scores = np.array([models.distance(job.verdict.damage).score if models else math.inf for models in each])
        return Standing(scores, np.zeros(1)).stat
    return Stat()


def _score(trial: dict[str, Any]) -> str:
    return number(trial["score"]) if trial["score"] else "diverged"


def _best(trials: Sequence[dict[str, Any]]) -> dict[str, Any]:
    return min(trials, key=lambda trial: trial["score"] or math.inf)


def _file(job: Job) -> Path:
    return job.folder.parent / TUNING / f"{job.name}_{digest(repr(job.search))[:6]}.json"


def _read(job: Job) -> dict[str, Any]:
    return search_in(_file(job))


def _write(job: Job, trials: Sequence[dict[str, Any]], winners: Sequence[str] = ()) -> None:
    """Save the search's record, and list any earlier winners as `superseded`.

    Their folders stay in the sweep's folder, and the leaderboard must not show both the old and the new winners.
    """
    earlier = _read(job)
    overrides = as_overrides(_best(trials)["values"]) if winners else []
    superseded = sorted({*earlier.get("winners", ()), *earlier.get("superseded", ())} - {*winners})
    write_json(
        _file(job),
        {"format": FORMAT, "trials": trials, "winners": winners, "superseded": superseded, "overrides": overrides},
    )

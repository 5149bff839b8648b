"""The `tune` command: search the method's settings for each job of a sweep, and run the best ones on new seeds.

The launcher runs a whole search as one task. Each trial is a stage in the store, so none is trained twice.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from unlearn_lab import terminal
from unlearn_lab.config import Job
from unlearn_lab.config.unused import note_unused
from unlearn_lab.errors import UserError, notify
from unlearn_lab.job.base_digests import remember
from unlearn_lab.job.devices import described
from unlearn_lab.job.prepare import prepare
from unlearn_lab.pipeline import plan, run_job, run_trial
from unlearn_lab.results.record import Outcome
from unlearn_lab.store.files import locked
from unlearn_lab.sweep.check import check
from unlearn_lab.sweep.journal import Journal
from unlearn_lab.sweep.launch import ask_for_memory, launch
from unlearn_lab.sweep.run import Grid, attempt, conclude, run_sweep
from unlearn_lab.sweep.searches import (
    best_trial,
    read_search,
    search_file,
    show_searches,
    shown_score,
    write_search,
)
from unlearn_lab.sweep.space import Space, as_overrides


def run_searches(grids: Sequence[Grid], journal: Journal) -> int:
    """Check and run the searches, and return the exit status."""
    (parsed, jobs), *_ = grids
    if parsed.shared_only:
        raise UserError("tune takes no --shared-only. Run the same settings as a sweep with that flag first.")
    for job in jobs:
        Space(job)  # to refuse a bad search space before anything trains
    if parsed.dry_run:
        terminal.say(
            "Each job stands for a search, which unlearns tune.trials times and then runs tune.seeds whole jobs."
        )
        return run_sweep(grids, journal, tuning=True)
    for job in jobs:
        note_unused(job, tuning=True)
    ask_for_memory(parsed, jobs[0], check(jobs, journal.command)[1])
    for job in (job for job in jobs if not job.retrain.repeats):
        if plan(prepare(job, journal.command, submitting=True)).splits.unseen == "retain":
            raise UserError("tune needs something to aim at: a retrained model, or unseen rows in data.holdout.")
        if job.data.forget_split:
            raise UserError(
                "TOFU's holdout is unlike its forget rows, so tune needs a retrained model, and retrain.log "
                "cannot replace one. Set retrain.repeats or retrain.checkpoints."
            )
        notify("There is no retrained model, so tune aims at the original's losses on the unseen rows.")
    outcomes, failure = launch(parsed, jobs, partial(_search, journal.command), journal)
    status = conclude(outcomes or [Outcome(jobs[0].folder, "failed", failure)], jobs[0].report)
    if ended := [(job, search) for job in jobs if (search := read_search(job)).get("winners")]:
        show_searches(*zip(*ended, strict=True))
    return status


def _search(command: str, job: Job, position: str) -> list[Outcome]:
    winners: list[Job] = []

    def search() -> Outcome:
        with locked(search_file(job).with_suffix(".lock"), f"another command, which is tuning {job.name}"):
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
    earlier, trials = read_search(job).get("trials", []), list[dict[str, Any]]()
    for at in range(job.tune.trials):
        # Reuse a recorded trial while those before it are unchanged: another machine may round Optuna's choice anew.
        known = at < len(earlier) and earlier[:at] == trials
        values = earlier[at]["values"] if known else space.next([(t["values"], t["score"] or math.inf) for t in trials])
        if not known:
            write_search(job, [*trials, {"values": values}])
        models = run_trial(plan(prepare(space.job_with(values), command)))
        found = (
            models.distance(job.verdict.damage)._asdict()
            if models
            else dict.fromkeys(("score", "gap", "fall"), math.inf)
        )
        trials.append(
            {"values": values} | {name: max(float(v), 1e-9) if np.isfinite(v) else None for name, v in found.items()}
        )
        terminal.say(
            f"  trial {at + 1}/{job.tune.trials}: {shown_score(trials[-1])} with {' '.join(as_overrides(values))}"
        )
    if (best := best_trial(trials))["score"] is None:
        write_search(job, trials)
        raise UserError(f"All {len(trials)} trials diverged. Start from a lower unlearn.lr.")
    first = job.seed if job.unlearn.seed is None else job.unlearn.seed
    winners = [space.job_with(best["values"] | {"unlearn.seed": first + n}) for n in range(1, job.tune.seeds + 1)]
    write_search(job, trials, winners=[winner.name for winner in winners])
    return winners

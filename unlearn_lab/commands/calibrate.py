"""The `calibrate` command: try a grid of samplers for the Local Learning Coefficient (LLC) on the job's model."""

import itertools
import uuid
from argparse import Namespace
from collections.abc import Sequence

import pandas as pd

from unlearn_lab import terminal
from unlearn_lab.config import Job
from unlearn_lab.errors import UserError
from unlearn_lab.geometry.estimate import Estimate
from unlearn_lab.geometry.sgld.calibration import Candidate, choose
from unlearn_lab.job.base_digests import remember
from unlearn_lab.job.prepare import prepare
from unlearn_lab.job.splits import Splits
from unlearn_lab.measure.llc import measure_llc
from unlearn_lab.measure.stored import Measured
from unlearn_lab.models.base import Checkpoint
from unlearn_lab.pipeline import Plan, announce, plan, train_unmeasured
from unlearn_lab.report.calibration import plot_calibration
from unlearn_lab.results import spreadsheet
from unlearn_lab.results.record import CALIBRATION_RECORD, FORMAT, JOB_LOCK, KEYS
from unlearn_lab.store.files import locked, write_json, write_text
from unlearn_lab.sweep.check import check
from unlearn_lab.training.stage import checkpoint_of


def main(parsed: Namespace, jobs: Sequence[Job]) -> int:
    if parsed.dry_run or parsed.shared_only or jobs[0].launcher.kind != "basic":
        raise UserError("calibrate runs in this process. It takes no launcher, --dry-run or --shared-only.")
    command = uuid.uuid4().hex
    check(jobs, command)
    return 1 if [job for job in jobs if not calibrate(job, command)] else 0


def calibrate(job: Job, command: str) -> bool:
    """Try the grid on one job, save and print the results, and return whether any setting was healthy."""
    folder = job.folder.with_name(f"calibration_{job.name}")
    where = f"model={job.choices['model']} data={job.choices['data']} at its {job.calibration.phase} checkpoint"
    terminal.say(f"\nCalibrating {where}", "bold")
    with locked(folder / JOB_LOCK, "another command, which is running this calibration"):
        setup = prepare(job, command)
        remember(setup.inputs, setup.store.root)
        record = {
            "format": FORMAT,
            "keys": KEYS,
            "status": "unfinished",
            "settings": job.settings(),
            "store": setup.store.used,
        }
        write_json(folder / CALIBRATION_RECORD, record)  # `store prune` keeps what this lists
        trials = _trials(plan(setup), job)
        write_json(folder / CALIBRATION_RECORD, record | {"status": "finished"})
    best = choose(trials)
    table = _table(trials, best)
    write_text(folder / "calibration.csv", spreadsheet.to_csv(table.drop(columns="trace")))
    plot_calibration(table, folder / "calibration.png")
    _print(trials)
    terminal.say(f"Traces and estimates: {folder / 'calibration.png'}")
    if best is None:
        remedy = (
            "If the chains are descending, try a lower llc.n_beta, a larger forget set or more fine-tuning. "
            "Otherwise, try smaller calibration.step_sizes."
        )
        terminal.say(f"No setting was healthy. {remedy}", "red")
    else:
        terminal.say(f"Use: llc.step_size={best.step_size:g} llc.localization={best.localization:g}", "bold")
    return best is not None


def _trials(planned: Plan, job: Job) -> list[Candidate]:
    grid = job.calibration
    announce(planned, ("pretrain", grid.phase))
    train_unmeasured(planned, with_original=grid.phase == "finetune" or planned.scoring is not None)
    checkpoint = checkpoint_of(planned.base if planned.base and grid.phase == "base" else planned.original)
    cells = list(itertools.product(sorted(set(grid.localizations)), sorted(set(grid.step_sizes))))
    trials = []
    with terminal.progress("calibration", len(cells)) as advance:
        for localization, step_size in cells:
            trials.append(_trial(planned.splits, checkpoint, step_size, localization))
            advance(1)
    return trials


def _trial(splits: Splits, checkpoint: Checkpoint, step_size: float, localization: float) -> Candidate:
    """Try one sampler on the whole model only, since no block is sharper than the model that it is part of."""
    settings = splits.setup.job.llc.model_copy(
        update={"step_size": step_size, "localization": localization, "descent": True}
    )
    estimates: dict[str, Estimate] = {}
    for split in settings.splits:
        found, _ = measure_llc(
            splits, Measured(checkpoint), split, f"step {step_size:g}, {split}", settings, by_block=False
        )
        (estimates[split],) = found.values()
    return Candidate(step_size, localization, estimates)


def _table(trials: list[Candidate], best: Candidate | None) -> pd.DataFrame:
    return pd.DataFrame(
        {"step_size": trial.step_size, "localization": trial.localization, "split": split, "n_beta": e.n_beta}
        | {"value": e.value, "stderr": e.stderr, "descent": e.descent, "health": e.health}
        | {"healthy": trial.healthy, "chosen": trial is best, "trace": e.n_beta * e.rise.mean(0)}
        for trial in trials
        for split, e in trial.estimates.items()
    )


def _print(trials: list[Candidate]) -> None:
    columns = {
        "localization": [f"{t.localization:g}" for t in trials],
        "step size": [f"{t.step_size:g}" for t in trials],
    }
    for split in trials[0].estimates:
        estimates = [trial.estimates[split] for trial in trials]
        columns[f"{split} LLC"] = [
            "-" if e.diverged else f"{e.value:.3g}" + f" ±{e.stderr:.2g}" * bool(e.dof) for e in estimates
        ]
        columns[f"{split} descent"] = ["-" if e.diverged else f"{e.descent:.2g}" for e in estimates]
    columns["state"] = [trial.state for trial in trials]
    terminal.table(
        columns, ["Healthy means ok or unconverged. The choice holds for this llc.n_beta, draws and batch size."]
    )

"""The `calibrate` command: a grid of samplers on the job's own model and data."""

import itertools
import uuid
from argparse import Namespace
from collections.abc import Sequence

import pandas as pd

from unlearn_lab import sheets, sweep, terminal
from unlearn_lab.config import Job
from unlearn_lab.errors import UserError
from unlearn_lab.geometry.calibration import Trial, choose
from unlearn_lab.geometry.estimate import Estimate
from unlearn_lab.lab import Lab
from unlearn_lab.measurements import Subject, measure_llc
from unlearn_lab.models.base import Checkpoint
from unlearn_lab.pipeline import announce, plan
from unlearn_lab.report.calibration import plot_calibration
from unlearn_lab.stages import checkpoint_of
from unlearn_lab.store import write_text


def main(parsed: Namespace, jobs: Sequence[Job]) -> int:
    if parsed.dry_run or parsed.shared_only or jobs[0].launcher.kind != "basic":
        raise UserError("calibrate runs here and now. It takes no launcher, --dry-run or --shared-only.")
    command = uuid.uuid4().hex
    sweep.check(jobs, command)
    return 1 if [job for job in jobs if not calibrate(job, command)] else 0


def calibrate(job: Job, command: str) -> bool:
    """Whether some setting was healthy."""
    lab, grid = Lab(job, command), job.calibration
    stages = plan(lab)
    source = stages.base if stages.base and grid.phase == "base" else stages.original
    terminal.say(
        f"\nCalibrating model={job.choices['model']} data={job.choices['data']} at its {grid.phase} checkpoint", "bold"
    )
    announce(lab, {label: step for label, step in stages.steps(lab).items() if label in ("pretrain", grid.phase)})
    checkpoint = checkpoint_of(source)
    cells = list(itertools.product(sorted(set(grid.localizations)), sorted(set(grid.step_sizes))))
    trials = []
    with terminal.progress("calibration", len(cells)) as advance:
        for localization, step_size in cells:
            trials.append(_trial(lab, checkpoint, step_size, localization))
            advance(1)
    best = choose(trials)

    folder = job.folder.with_name(f"calibration_{job.name}")
    folder.mkdir(parents=True, exist_ok=True)
    table = _table(trials, best)
    write_text(folder / "calibration.csv", sheets.to_csv(table.drop(columns="trace")))
    plot_calibration(table, folder / "calibration.png")
    _print(trials)
    terminal.say(f"Traces and estimates: {folder / 'calibration.png'}")
    if best is None:
        remedy = "For descent, try a lower llc.n_beta, a larger forget set or more fine-tuning; else shorter steps."
        terminal.say(f"No setting was healthy. {remedy}", "red")
    else:
        terminal.say(f"Use: llc.step_size={best.step_size:g} llc.localization={best.localization:g}", "bold")
    return best is not None


def _trial(lab: Lab, checkpoint: Checkpoint, step_size: float, localization: float) -> Trial:
    """Of the whole model alone: no block is sharper than the model that it is part of."""
    settings = lab.job.llc.model_copy(update={"step_size": step_size, "localization": localization, "descent": True})
    estimates: dict[str, Estimate] = {}
    for split in settings.splits:
        found, _ = measure_llc(
            lab, Subject(checkpoint), split, f"step {step_size:g}, {split}", settings, by_block=False
        )
        (estimates[split],) = found.values()
    return Trial(step_size, localization, estimates)


def _table(trials: list[Trial], best: Trial | None) -> pd.DataFrame:
    return pd.DataFrame(
        {"step_size": trial.step_size, "localization": trial.localization, "split": split, "n_beta": e.n_beta}
        | {"value": e.value, "stderr": e.stderr, "descent": e.descent, "health": e.health}
        | {"healthy": trial.healthy, "chosen": trial is best, "trace": e.n_beta * e.rise.mean(0)}
        for trial in trials
        for split, e in trial.estimates.items()
    )


def _print(trials: list[Trial]) -> None:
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

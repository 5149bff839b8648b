"""The `audit` command: a job whose models are all given, for each unlearned model."""

import re
import uuid
from argparse import Namespace
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from unlearn_lab import terminal
from unlearn_lab.config.data import WINDOW
from unlearn_lab.config.dotted import key_of
from unlearn_lab.config.unused import note_unused
from unlearn_lab.config.verdict import OF_AN_AUDIT
from unlearn_lab.errors import UserError, notify
from unlearn_lab.job.given import refuse_twins
from unlearn_lab.job.prepare import prepare
from unlearn_lab.models import load
from unlearn_lab.models.repository import Repository
from unlearn_lab.pipeline import Plan, job_in_parts, plan
from unlearn_lab.sweep.arguments import parse, quoted
from unlearn_lab.sweep.compose import jobs_of
from unlearn_lab.sweep.memory import require_room
from unlearn_lab.sweep.run import attempt, conclude, report_on
from unlearn_lab.tasks.kinds import TASKS, kind_of

_USUAL = ["model=hf", "model.dtype=float32", "method=none", "data.extra_rows=0", "data.held_out_rows=0", "sweep=audit"]
# By kind of model: the role that --retain fills, and the defaults. Those of `finetune` only enter the folder's name.
_BY_KIND = {
    "language": ("retain", "data=text"),
    "classifier": (
        "train",
        "data=labelled forget=corpus model.step_size=1e-6 llc.batch_size=16 "
        "finetune.schedule=linear finetune.weight_decay=0 finetune.clip=1",
    ),
}


def main(options: Namespace) -> int:
    command, plans = audits_of(options)
    job, out = plans[0].splits.setup.job, options.out / "report"
    with ExitStack() as running:
        jobs = [one.splits.setup.job for one in plans]
        runs = [
            running.enter_context(closing(job_in_parts(j, command, planned=p)))
            for j, p in zip(jobs, plans, strict=True)
        ]
        first = [attempt(one, partial(next, run)) for one, run in zip(jobs, runs, strict=True)]
        if not all(end.error for end in first):
            if job.report:
                report_on(job.folder.parent, out)
            terminal.say(
                "\nThe verdicts above are saved. The report's other measurements follow, and Ctrl-C skips them."
                + " Most of their time goes to the LLCs, which llc=none turns off." * job.estimates_llcs
            )
        if job.paper_when != "never" and "llc.step_size" not in map(key_of, options.overrides):
            notify(
                f"llc.step_size={job.llc.step_size:g} is not calibrated for this model, which only the paper's LLCs "
                "need. See their health, or run `calibrate calibration.phase=base` on it."
            )
        each = zip(jobs, runs, first, strict=True)
        outcomes = [end if end.error else attempt(one, partial(next, run)) for one, run, end in each]
    return conclude(outcomes, job.report, out)


def audits_of(options: Namespace) -> tuple[str, list[Plan]]:
    """Check all models and rows, and return the command's id and a plan for each unlearned model."""
    for location in (*options.unlearned, *options.retrained):
        if re.match(r"\+*[a-z][\w.]*=", location) and not Path(location).exists():
            raise UserError(f"{location} is read as a checkpoint, since it follows one. Put it after --out FOLDER.")
    command, overrides, plans = uuid.uuid4().hex, _overrides(options), []
    names = [Path(location).name for location in options.unlearned]
    for location, name in zip(options.unlearned, names, strict=True):
        given = f"+audit={{unlearned:{quoted(location)},retrained:[{','.join(map(quoted, options.retrained))}]}}"
        (job,) = jobs_of(parse([*overrides, given, *(["-cd", options.config_dir] if options.config_dir else ())]))
        job = job.model_copy(update={"choices": job.choices | {"method": name if names.count(name) == 1 else location}})
        note_unused(job, options.overrides)
        plans.append(plan(prepare(job, command)))
        require_room(plans[-1].splits.setup, plans[-1].stages)
    digests = {location: own for one in plans for location, own in one.splits.setup.given.items()}
    controls = [one for one in options.unlearned if digests[one] == digests[options.original] and len(plans) > 1][:1]
    for location in controls:
        notify(f"{location} has the original's weights, so it is a control.")
    everyone = [options.original] * (not controls) + options.unlearned + options.retrained
    refuse_twins((location, digests[location]) for location in everyone)
    return command, plans


def _overrides(options: Namespace) -> list[str]:
    if odd := [o for o in options.overrides if not {key_of(o), key_of(o).partition(".")[0]} & {*OF_AN_AUDIT}]:
        raise UserError(f"{odd[0]} does not apply to an audit. It takes: {', '.join(OF_AN_AUDIT)}.")
    files = Repository(options.original, key="--original ")
    task, (retain, defaults) = TASKS[kind := kind_of(files)], _BY_KIND[kind]
    paths = {"model.name": options.original, "data.forget": options.forget, "output_dir": str(options.out)}
    paths |= {f"data.{retain}": options.retain, "data.holdout": options.holdout}
    found = [f"{key}={quoted(value)}" for key, value in paths.items() if value]
    found += ["llc.splits=[forget]"] * (not options.retain)
    if (context := load.stated_context(files.config(), task.auto) or WINDOW) < WINDOW:
        found.append(f"data.max_length={context}")
    if "data.classes" not in map(key_of, options.overrides) and (classes := task.saved_classes(files)):
        found.append(f"data.classes=[{','.join(map(quoted, classes))}]")
    return [*_USUAL, *defaults.split(), *found, *options.overrides]

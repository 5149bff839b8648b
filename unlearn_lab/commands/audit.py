"""The `audit` command: the pipeline's measurements, on checkpoints that were trained elsewhere."""

import uuid
from argparse import Namespace
from functools import partial
from pathlib import Path

from unlearn_lab import terminal
from unlearn_lab.config import Job
from unlearn_lab.config.dotted import key_of
from unlearn_lab.config.running import AuditSettings
from unlearn_lab.config.unused import note_unused
from unlearn_lab.errors import UserError, notify
from unlearn_lab.job.given import digests_of, given
from unlearn_lab.job.prepare import prepare
from unlearn_lab.job.setup import Setup
from unlearn_lab.job.splits import Splits
from unlearn_lab.models import load
from unlearn_lab.models.repository import Repository
from unlearn_lab.pipeline import Plan, run_job, run_verdict
from unlearn_lab.sweep.arguments import parse, quoted
from unlearn_lab.sweep.compose import jobs_of
from unlearn_lab.sweep.run import attempt, conclude, report_on

_ALLOWED = ["verdict", "llc", "anchored", "data", "evaluation", "metrics", "logger", "trainer", "seed", "recompute"]
_ALLOWED += ["report", "show_text", "model.dtype"]


def main(options: Namespace) -> int:
    command, job = uuid.uuid4().hex, _job(options)
    note_unused(job, options.overrides)
    inputs = prepare(job, command).inputs
    if inputs.base.new:
        raise UserError(f"--original {options.original} has no trained head. Give the fine-tuned classifier.")
    controls = options.unlearned if len(options.unlearned) > 1 else ()
    digests = digests_of(inputs, options.original, [*options.unlearned, *options.retrained], True, controls)
    if not options.holdout:
        notify("The verdict and membership inference work best with rows that no model saw. Give them with --holdout.")
    names = [Path(location).name for location in options.unlearned]
    jobs = []
    for location, name in zip(options.unlearned, names, strict=True):
        audit = AuditSettings(unlearned=location, retrained=options.retrained)
        choices = job.choices | {
            "model": Path(options.original).name,
            "method": name if names.count(name) == 1 else location,
        }
        jobs.append(job.model_copy(update={"audit": audit, "choices": choices}))
    run = partial(run_job, command=command, planner=partial(_plan, digests))
    first = [attempt(one, partial(run, one, part=run_verdict)) for one in jobs]
    if not all(end.error for end in first):
        if job.report:
            report_on(jobs[0].folder.parent, options.out / "report")
        terminal.say(
            "\nThe verdicts above are saved. The report's other measurements follow, and Ctrl-C skips them."
            + " Most of their time goes to the LLCs, which llc=none turns off." * job.estimates_llcs
        )
    if job.llc.when != "never" and "llc.step_size" not in map(key_of, options.overrides):
        notify(
            f"llc.step_size={job.llc.step_size:g} is not calibrated for this model, which only the paper's LLCs "
            "need. See their health, or run `calibrate calibration.phase=base` on it."
        )
    outcomes = [end if end.error else attempt(one, partial(run, one)) for one, end in zip(jobs, first, strict=True)]
    return conclude(outcomes, job.report, options.out / "report")


def _job(options: Namespace) -> Job:
    if odd := [o for o in options.overrides if not {key_of(o), key_of(o).partition(".")[0]} & {*_ALLOWED}]:
        raise UserError(f"{odd[0]} does not apply to an audit. It takes: {', '.join(_ALLOWED)}.")
    files = Repository(options.original, key="--original ")
    config, classifies = files.config(), files.classifies()
    if classifies and files.under and "data.classes" not in map(key_of, options.overrides):
        raise UserError(f"{files} is an adapter, which does not name its classes. List them in order, in data.classes.")
    paths = {"model.name": options.original, "data.forget": options.forget, "output_dir": str(options.out)}
    paths |= {"data.train" if classifies else "data.retain": options.retain, "data.holdout": options.holdout}
    overrides = [
        *(("model=distilbert", "data=labelled", "forget=corpus") if classifies else ("model=pythia-14m", "data=text")),
        *(f"{key}={quoted(value)}" for key, value in paths.items() if value),
        *(f"{phase}.epochs=1" for phase in ("finetune", "unlearn")),
        f"data.max_length={min(256, load.stated_context(config, classifies) or 256)}",
        f"retrain.repeats={len(options.retrained)}",
        *("method=none", "relearn.epochs=0", "data.extra_rows=0", "data.held_out_rows=0", "sweep=audit"),
    ]
    if classifies:
        overrides.append(f"data.classes=[{','.join(quoted(config.id2label[i]) for i in range(config.num_labels))}]")
    (job,) = jobs_of(parse([*overrides, *options.overrides]))
    return job.model_copy(update={"data": job.data.model_copy(update={"mix": "even"})})  # nothing is fine-tuned


def _plan(digests: dict[str, str], setup: Setup) -> Plan:
    job, splits = setup.job, Splits(setup)
    assert job.audit is not None
    retrained = [given(splits, "retrain", where, digests[where], n) for n, where in enumerate(job.audit.retrained, 1)]
    original = given(splits, "finetune", job.model.name, digests[job.model.name])
    return Plan(
        splits, None, original, retrained, given(splits, "unlearn", job.audit.unlearned, digests[job.audit.unlearned])
    )

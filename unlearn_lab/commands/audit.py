"""The `audit` command: the pipeline's measurements, on checkpoints that were trained elsewhere."""

import re
import uuid
from argparse import Namespace
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from unlearn_lab import terminal
from unlearn_lab.callbacks.epochs import weights_file
from unlearn_lab.config import Job
from unlearn_lab.config.dotted import key_of
from unlearn_lab.config.running import AuditSettings
from unlearn_lab.config.unused import note_unused
from unlearn_lab.errors import UserError, notify
from unlearn_lab.job.inputs import Inputs, no_download_bars
from unlearn_lab.job.prepare import prepare
from unlearn_lab.job.setup import Setup
from unlearn_lab.job.splits import Splits
from unlearn_lab.job.stage import Stage
from unlearn_lab.models import load
from unlearn_lab.models.base import save_tensors
from unlearn_lab.models.rows import tensor_digest
from unlearn_lab.phases.phase import Phase
from unlearn_lab.pipeline import Plan, run_job, run_verdict
from unlearn_lab.report.page import write_report
from unlearn_lab.store.entries import Step
from unlearn_lab.store.files import write_json
from unlearn_lab.sweep.arguments import parse, quoted
from unlearn_lab.sweep.compose import jobs_of
from unlearn_lab.sweep.run import attempt, conclude

# Settings that trainers rewrite, and that have no bearing on what the model computes in eval mode.
_INCIDENTAL = re.compile(r"^_|dropout|pdrop|token_id|use_cache|dtype|version|label|architectures|problem_type|init")
_ALLOWED = (
    "verdict",
    "llc",
    "anchored",
    "data",
    "evaluation",
    "metrics",
    "logger",
    "trainer",
    "seed",
    "recompute",
    "report",
)


@dataclass(frozen=True, eq=False, kw_only=True)
class Given(Stage):
    """A stage of one epoch, whose weights are a checkpoint's."""

    location: str
    digest: str

    @cached_property
    def step(self) -> Step:
        inputs, location = self.setup.inputs, self.location

        def compute(folder: Path) -> None:
            with no_download_bars():
                save_tensors(dict(_load(inputs, location)[0].named_parameters()), folder / weights_file(1))
            write_json(folder / "outcome.json", {"notes": [{}], "diverged": False})

        return Step("given", {"weights": self.digest}, compute)


def main(options: Namespace) -> int:
    command, job = uuid.uuid4().hex, _job(options)
    note_unused(job, options.overrides)
    inputs = prepare(job, command).inputs
    if inputs.base.new:
        raise UserError(f"--original {options.original} has no trained head. Give the fine-tuned classifier.")
    with no_download_bars():
        digests = _compare(inputs, [options.original, *options.unlearned, *options.retrained], options.unlearned)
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
        page = f", also in {write_report(jobs[0].folder.parent, options.out / 'report')}" if job.report else ""
        terminal.say(
            f"\nThe verdicts above are saved{page}. The report's other measurements follow, and Ctrl-C skips them."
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
    if odd := [o for o in options.overrides if key_of(o).partition(".")[0] not in _ALLOWED]:
        raise UserError(f"{odd[0]} does not apply to an audit. It takes: {', '.join(_ALLOWED)}.")
    config = load.published_config(options.original, "--original ")
    classifies = any(name.endswith("ForSequenceClassification") for name in config.architectures or ())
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
    job, splits, start = setup.job, Splits(setup), setup.inputs.base.start(0)
    assert job.audit is not None

    def given(phase: str, where: str, repeat: int | None = None) -> Stage:
        return Given(splits, phase, Phase, job.finetune, start, repeat=repeat, location=where, digest=digests[where])

    retrained = [given("retrain", location, repeat) for repeat, location in enumerate(job.audit.retrained, start=1)]
    return Plan(splits, None, given("finetune", job.model.name), retrained, given("unlearn", job.audit.unlearned))


def _compare(inputs: Inputs, locations: list[str], unlearned: list[str]) -> dict[str, str]:
    """Each checkpoint's digest, once it is seen to be another set of weights for the original's model and tokenizer."""
    original = inputs.base.template
    digests: dict[str, str] = {}
    texts = inputs.documents["forget"].text.tolist()[:200]
    for location in locations:
        model, tokenizer = _load(inputs, location)
        if difference := _architecture_difference(original, model):
            raise UserError(f"{location} and {locations[0]} differ in architecture: {difference}.")
        if tokenizer is None:
            notify(f"{location} has no tokenizer, so it is taken to share that of {locations[0]}.")
        elif _behaviour(tokenizer, texts) != _behaviour(inputs.tokenizer, texts):
            raise UserError(
                f"{location} and {locations[0]} differ in their tokenizers, so their losses do not compare."
            )
        elif inputs.encoding.template.tokenizer and tokenizer.chat_template != inputs.tokenizer.chat_template:
            notify(f"{location} has another chat template. All models are measured with that of {locations[0]}.")
        digest = tensor_digest(dict(model.named_parameters()))
        twins = [other for other, theirs in digests.items() if theirs == digest]
        if twins == locations[:1] and len(unlearned) > 1 and location in unlearned:
            notify(f"{location} has the original's weights, so it is a control.")
        elif twins:
            raise UserError(f"{twins[0]} and {location} are the same checkpoint: all their weights are equal.")
        digests[location] = digest
        del model  # before the next one is loaded
    return digests


def _load(inputs: Inputs, location: str) -> tuple[Any, Any]:
    return load.trained(location, inputs.task.classifies)


def _behaviour(tokenizer: Any, texts: list[str]) -> tuple[Any, ...]:
    return tokenizer.get_vocab(), tokenizer(texts, verbose=False)["input_ids"]


def _architecture_difference(original: Any, other: Any) -> str | None:
    def facts(model: Any) -> dict[str, Any]:
        settings = {key: value for key, value in model.config.to_dict().items() if not _INCIDENTAL.search(key)}
        return {"model_type": None} | settings | {name: tuple(p.shape) for name, p in model.named_parameters()}

    if (classes := original.config.id2label) != other.config.id2label and {*classes.values()} == {
        *other.config.id2label.values()
    }:
        return "their classes are in different orders"
    ours, theirs = facts(original), facts(other)
    shared = [key for key in ours | theirs if (key in ours and key in theirs) or "." in key]
    return next(
        (f"{key} is {theirs.get(key)} against {ours.get(key)}" for key in shared if ours.get(key) != theirs.get(key)),
        None,
    )

"""Loading and checking everything that a job needs, before anything trains."""

import json
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch

from unlearn_lab.config import DataSettings, Job, ModelSettings
from unlearn_lab.data.read import cells_of, texts_in
from unlearn_lab.data.request import read_request
from unlearn_lab.errors import UserError, keep_private, notify
from unlearn_lab.evaluation.logs import require_same_answers
from unlearn_lab.geometry.anchored.targets import part_targets
from unlearn_lab.influence.scores import matching
from unlearn_lab.job.base_digests import as_last_read, as_stored
from unlearn_lab.job.devices import devices_of, precision_of
from unlearn_lab.job.given import digest_of, refuse_twins
from unlearn_lab.job.inputs import Inputs, load_inputs
from unlearn_lab.job.plugins import build_method, imported
from unlearn_lab.job.questions import questions_of
from unlearn_lab.job.setup import Setup
from unlearn_lab.methods.method import Method
from unlearn_lab.models.load import UNREAD
from unlearn_lab.models.lora import adaptable
from unlearn_lab.models.repository import Repository
from unlearn_lab.store.entries import Store, has_earlier_entries


def prepare(
    job: Job, command: str, submitting: bool = False, weights: bool = True, inputs: Inputs | None = None
) -> Setup:
    """Load and check the job's inputs, and raise a UserError now for whatever would stop the job later.

    If `submitting`, the job's device is on another machine. A setup without `weights` serves a dry run, and can train
    nothing. Any `inputs` replace those that the job names.
    """
    kind = job.trainer.device.partition(":")[0]
    elsewhere = submitting or (not weights and kind != "auto" and not torch.get_device_module(kind).is_available())
    if elsewhere and not submitting:
        notify(f"trainer.device={job.trainer.device}, but PyTorch sees no GPU here. Only a dry run works without one.")
    devices = devices_of(job, elsewhere, command)
    precision = precision_of(job, devices[0], elsewhere, command)
    method, arguments = build_method(job.method)
    metrics = {name: imported(f"metrics.{name}", target) for name, target in job.metrics.items() if target}
    if odd := [name for name, metric in metrics.items() if not callable(metric)]:
        raise UserError(f"metrics.{odd[0]}={job.metrics[odd[0]]} must name a function, as module.function.")
    requested = read_request(job.forget.file, job.data.max_gb) if job.forget.file else []
    questions, inputs = questions_of(job, command), inputs or inputs_of(job, command, weights)
    method(**arguments).check(inputs.base.template)
    _check_method(job, method(**arguments), arguments, inputs)
    if "extra" in method.roles and "extra" not in inputs.tokens:
        raise UserError(
            f"method={job.choices['method']} needs extra rows. Add training rows, or raise data.extra_rows."
        )
    if job.trainer.accumulate_grad_batches > 1 and method.takes_steps and not method.accumulates_exactly():
        notify(
            f"With trainer.accumulate_grad_batches, {method.__name__}'s update differs from that of one larger batch, "
            "unless each term of its loss is a mean over rows or comes from `task.mean_loss`."
        )
    if job.trainer.devices > 1 and method.takes_steps and not method.accumulates_exactly():
        notify(
            f"{method.__name__}'s loss is not known to be a mean over rows, so each device computes all of it. The "
            "result is that of one device, and so is the time."
        )
    if job.model.shape and job.model.pretrained and job.data.generator == "stories":
        tuned = f"model={job.choices['model']} pretrained on the spot"
        notify(f"The demo's learning rates and step size are for {tuned}. Set your own for {job.model.name}.")
    if job.data.forget_split and job.corpus and questions.log:
        require_same_answers({str(row): text for row, text in inputs.documents["forget"].answer.items()}, questions.log)
    if job.forget.by_influence:
        _check_influence(job, inputs)
    forget, retain = _sizes(job, inputs, requested)
    if job.paper_when != "never" and job.llc.n_beta == "by_size" and min(forget, retain) < 2:
        raise UserError(
            "llc.n_beta=by_size is n / ln n, which is undefined for a split of one row. Set it to a number, or add "
            "text."
        )
    if job.estimates_llcs and job.llc.max_length:
        _note_shortened(job, inputs)
    if job.anchored_when != "never" and job.anchored.parts:
        part_targets(inputs.base.template, job.anchored.parts if weights else True)  # it refuses a model without them
    if "half" in job.recovery.tests and (len(inputs.documents["forget"]) if job.corpus else forget) < 2:
        raise UserError("recovery.tests has half, and a forget set of one document has no halves. Remove that test.")
    again = {job.recompute or ""} | ({"attempt"} if job.recompute == "unlearn" else set())
    store, given = Store(job.output_dir / "store", command, again), _given(job, inputs, weights)
    setup = Setup(
        job, store, inputs, method, arguments, metrics, requested, forget, devices, precision, given, questions
    )
    if has_earlier_entries(store.root, command):
        from unlearn_lab.migration.store import EarlierEntries

        store.earlier = EarlierEntries(setup)
    return setup


def inputs_key(job: Job) -> str:
    """Return a key that is equal for jobs which read the same model and data."""
    data = job.data.model_dump() | {"max_gb": job.data.max_gb}
    return json.dumps([job.model.model_dump(), data, job.corpus, job.given_original])


def inputs_of(job: Job, command: str, weights: bool = True) -> Inputs:
    requested = read_request(job.forget.file, job.data.max_gb) if job.forget.file else []
    inputs = _inputs(inputs_key(job), tuple(requested), job.output_dir, command, weights)
    keep_private(partial(texts_in, [] if job.show_text else [*inputs.documents.values()]))
    return inputs


@lru_cache(maxsize=1)
def _inputs(key: str, requested: tuple[int, ...], output_dir: Path, command: str, weights: bool) -> Inputs:
    """Load the inputs, and cache them for the command's next job. Another command reads its files anew."""
    _inputs.cache_clear()  # to free the last model's memory before the next is loaded
    digest_of.cache_clear()
    model, data, corpus, is_original = json.loads(key)
    inputs = load_inputs(
        settings := ModelSettings(**model), DataSettings(**data), corpus, requested, is_original, weights
    )
    inputs = as_last_read(inputs, settings, output_dir) if inputs.base.assumed else inputs
    encoder = inputs.encoder and as_stored(inputs.encoder, output_dir, command)
    return replace(inputs, base=as_stored(inputs.base, output_dir, command), encoder=encoder)


def _given(job: Job, inputs: Inputs, weights: bool) -> dict[str, str]:
    """Check the models that the job is given, and return their digests. A dry run reads only their configs."""
    original, retrained = job.model.name, job.given_retrained
    if not weights:
        return {location: f"{UNREAD} {location}" for location in retrained if Repository(location, key="").config()}
    references = [original] * (job.given_original and bool(job.audit or retrained)) + [*retrained]
    unlearned = [job.audit.unlearned] if job.audit else []
    digests = {location: digest_of(inputs, original, location) for location in references + unlearned}
    refuse_twins((location, digests[location]) for location in references)
    return digests


def _check_method(job: Job, method: Method, arguments: dict[str, Any], inputs: Inputs) -> None:
    name, model = f"method={job.choices['method']}", inputs.base.template
    if not job.finetune.epochs and method.helpers_for(arguments):
        raise UserError(f"{name} trains a model from the base as fine-tuning does, and finetune.epochs=0 has no base.")
    if method.needs_answers and not job.data.answers:
        raise UserError(f"{name} replaces the forget rows' answers, so it needs questions with answers, as in data=qa.")
    if method.no_lora and job.unlearn.lora_rank:
        raise UserError(f"{name} cannot train an adapter, since {method.no_lora}. Set unlearn.lora_rank=null.")
    layers = adaptable(model).values()
    for phase in ("finetune", "unlearn", "relearn", "verdict"):
        trained = {*(method.trained(model) if phase == "unlearn" and method.takes_steps else model.parameters())}
        if getattr(job, phase).lora_rank and not any(layer.weight in trained for layer in layers):
            raise UserError(f"{phase}.lora_rank adapts the blocks' linear layers, and none of them trains in this job.")
    tables = [inputs.documents[role] for role in (*method.roles, "train") if role in inputs.documents]
    if method.columns and inputs.packed:
        raise UserError(
            f"{name} reads its rows' columns, and packed text has no single rows. Use data=qa or forget=ids."
        )
    for column in method.columns:
        if all(cell is None for documents in tables for cell in cells_of(documents, column)):
            raise UserError(f"{name} reads the column {column}, and none of its rows has that.")


def _sizes(job: Job, inputs: Inputs, requested: list[int]) -> tuple[int, int]:
    """Count the forget rows and the retain rows that the job will have."""
    if job.corpus:
        return len(inputs.tokens["forget"]), len(inputs.tokens.get("retain", inputs.tokens["forget"]))
    rows, forget = len(inputs.tokens["train"]), job.forget
    count = len(requested) or forget.count or round((forget.fraction or 0) * rows)
    if count == 0:
        raise UserError(
            f"forget.fraction={forget.fraction} of {rows:,} training rows is an empty forget set. Raise it."
        )
    if count >= rows:
        raise UserError(f"A forget set of {count:,} rows leaves none of the {rows:,} training rows. Make it smaller.")
    return count, rows - count


def _note_shortened(job: Job, inputs: Inputs) -> None:
    most = job.llc.max_length or 0
    for role in job.llc.splits if job.corpus else ("train",):
        rows = inputs.tokens[role]
        if inputs.task.shorten(rows, most) is not rows and (
            cut := int((rows.columns["attention_mask"].sum(1) > most).sum())
        ):
            notify(
                f"The LLCs read only the first llc.max_length={most} tokens of {cut:,} of {len(rows):,} {role} rows."
            )


def _check_influence(job: Job, inputs: Inputs) -> None:
    target = job.influence.target
    matching(inputs.base.template, job.influence.parameters)
    if target not in inputs.tokens:
        raise UserError(f"influence.target={target}, but there are no {target} rows. Add rows, or set data.{target}.")
    if job.selects_on_test:
        notify("The forget set is chosen by its influence on the test rows, which biases the test figures after it.")

"""Loading and checking everything that a job needs, before anything trains."""

import json
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import torch

from unlearn_lab.config import DataSettings, Job, ModelSettings
from unlearn_lab.data.request import read_request
from unlearn_lab.errors import UserError, notify
from unlearn_lab.geometry.anchored import part_targets
from unlearn_lab.influence.scores import matching
from unlearn_lab.job.bases import as_stored
from unlearn_lab.job.corrections import corrections_for
from unlearn_lab.job.inputs import Inputs, load_inputs
from unlearn_lab.job.setup import Setup
from unlearn_lab.methods.build import build_method, imported
from unlearn_lab.methods.none import Unchanged
from unlearn_lab.store.entries import Store


def prepare(job: Job, command: str, submitting: bool = False) -> Setup:
    """Raises a UserError for whatever would stop the job later. If `submitting`, its device is on another machine."""
    on_gpu = job.launcher.gpus and job.trainer.device != "cpu"
    device = torch.device("cuda" if on_gpu else "cpu") if submitting else _device(job.trainer.device)
    precision = job.trainer.precision
    if precision == "auto":
        narrow = device.type == "cuda" and (submitting or torch.cuda.is_bf16_supported())
        precision = "bf16-mixed" if narrow else "32-true"
    method, arguments = build_method(job.method)
    metrics = {name: imported(f"metrics.{name}", target) for name, target in job.metrics.items() if target}
    if odd := [name for name, metric in metrics.items() if not callable(metric)]:
        raise UserError(f"metrics.{odd[0]}={job.metrics[odd[0]]} must name a function, as module.function.")
    requested = read_request(job.forget.file) if job.forget.file else []
    inputs = _inputs(inputs_key(job), tuple(requested), job.output_dir, command)
    method(**arguments).check(inputs.base.template)
    if "extra" in method.roles and "extra" not in inputs.tokens:
        raise UserError(
            f"method={job.choices['method']} needs extra rows. Add training rows, or raise data.extra_rows."
        )
    if job.trainer.accumulate_grad_batches > 1 and not (method.accumulates_exactly() or method is Unchanged):
        notify(
            f"With trainer.accumulate_grad_batches, {method.__name__}'s update differs from that of one larger batch, "
            "unless each term of its loss is a mean over rows or comes from `task.mean_loss`."
        )
    if job.model.shape and job.model.pretrained and job.data.generator == "stories":
        tuned = f"model={job.choices['model']} pretrained on the spot"
        notify(f"The demo's learning rates and step size are for {tuned}. Set your own for {job.model.name}.")
    if job.forget.by_influence:
        _check_influence(job, inputs)
    forget, retain = _sizes(job, inputs, requested)
    if job.llc.when != "never" and job.llc.n_beta == "by_size" and min(forget, retain) < 2:
        raise UserError("n / ln n is undefined for a split of one row. Set llc.n_beta, or add text.")
    if job.estimates_llcs and job.llc.max_length:
        _note_shortened(job, inputs)
    if job.anchored_when != "never" and job.anchored.parts:
        part_targets(inputs.base.template)  # refuses a model that has none
    if "half" in job.recovery.tests and (len(inputs.documents["forget"]) if job.corpus else forget) < 2:
        raise UserError("recovery.tests has half, and a forget set of one document has no halves.")
    store = Store(job.output_dir / "store", command, job.recompute)
    setup = Setup(job, store, inputs, method, arguments, metrics, requested, forget, device, precision)
    store.corrections = corrections_for(setup)
    return setup


def inputs_key(job: Job) -> str:
    """Jobs with the same key read the same model and data."""
    return json.dumps([job.model.model_dump(), job.data.model_dump(), job.corpus])


@lru_cache(maxsize=1)
def _inputs(key: str, requested: tuple[int, ...], output_dir: Path, _command: str) -> Inputs:
    """A command's neighbouring jobs share these. The next command reads its files anew."""
    model, data, corpus = json.loads(key)
    inputs = load_inputs(ModelSettings(**model), DataSettings(**data), corpus, requested)
    encoder = inputs.encoder and as_stored(inputs.encoder, output_dir)
    return replace(inputs, base=as_stored(inputs.base, output_dir), encoder=encoder)


def _sizes(job: Job, inputs: Inputs, requested: list[int]) -> tuple[int, int]:
    """How many forget and retain rows there will be."""
    if job.corpus:
        return len(inputs.tokens["forget"]), len(inputs.tokens["retain"])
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


def _device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or (torch.cuda.current_device() if torch.cuda.is_available() else 0))
    if index >= torch.cuda.device_count():
        raise UserError(f"trainer.device={name}, but PyTorch sees {torch.cuda.device_count()} GPUs. Use auto or cpu.")
    return torch.device("cuda", index)

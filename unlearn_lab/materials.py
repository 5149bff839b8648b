"""Everything that a job needs, loaded and checked before anything trains."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import datasets
import torch
from transformers.utils import logging as transformers_logging

from unlearn_lab.code_digest import code_digest
from unlearn_lab.config import DataSettings, Job, ModelSettings
from unlearn_lab.data import encode
from unlearn_lab.data.documents import Documents, load_documents
from unlearn_lab.errors import UserError, first_line, notify
from unlearn_lab.methods.build import build_method
from unlearn_lab.methods.method import Method
from unlearn_lab.models import load
from unlearn_lab.models.base import Base
from unlearn_lab.models.rows import Rows
from unlearn_lab.models.tasks import Task, task_for


@dataclass(frozen=True)
class Inputs:
    base: Base
    task: Task
    documents: Documents
    tokens: dict[str, Rows]


@dataclass(frozen=True)
class Materials:
    inputs: Inputs
    method: type[Method]
    arguments: dict[str, Any]
    device: torch.device
    precision: str


def prepare(job: Job, command: str) -> Materials:
    """Raises a UserError for whatever would stop the job later."""
    try:
        job.folder.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot write to output_dir={job.output_dir}: {first_line(error)}") from None
    device = _device(job.trainer.device)
    precision = job.trainer.precision
    if precision == "auto":
        precision = "bf16-mixed" if device.type == "cuda" and torch.cuda.is_bf16_supported() else "32-true"
    method, arguments = build_method(job.method)
    code_digest(method.__module__)
    with _no_download_bars():
        inputs = _inputs(json.dumps([job.model.model_dump(), job.data.model_dump()]), command)
    method(**arguments).check(inputs.base.template)
    if job.llc.when != "never" and job.llc.n_beta == "by_size":
        for role in ("forget", "retain"):
            if len(inputs.tokens[role]) < 2:
                raise UserError(f"n / ln n is undefined for the single {role} chunk. Set llc.n_beta, or add text.")
    return Materials(inputs, method, arguments, device, precision)


@lru_cache(maxsize=1)
def _inputs(settings: str, _command: str) -> Inputs:
    """A command's neighbouring jobs share these. The next command reads its files anew."""
    raw_model, raw_data = json.loads(settings)
    model, data = ModelSettings(**raw_model), DataSettings(**raw_data)
    documents = load_documents(data, pretrain=not model.pretrained)
    base, tokenizer = _base(model, data, documents)
    positions = getattr(base.template.config, "max_position_embeddings", data.max_length)
    if data.max_length > positions:
        raise UserError(f"data.max_length={data.max_length} is over the model's {positions} positions. Lower it.")
    tokens = {}
    for role, rows in documents.items():
        if len(chunks := encode.packed(rows.text.tolist(), tokenizer, data.max_length, data.min_length)):
            tokens[role] = chunks
            continue
        problem = f"The {role} text has fewer than data.min_length={data.min_length} tokens"
        if role in ("pretrain", "retain", "forget"):
            raise UserError(f"{problem}. Lower that, or add text.")
        if role != "extra":
            notify(f"{problem}, so that split is not measured.")
    return Inputs(base, task_for(base.template), documents, tokens)


def _base(model: ModelSettings, data: DataSettings, documents: Documents) -> tuple[Base, Any]:
    if model.pretrained:
        return load.published(model.name)
    tokenizer = encode.train_tokenizer(documents["pretrain"].text.tolist(), model.vocabulary)
    if model.shape and model.shape.of == model.name:
        config = load.tinystories_config(model.shape.layers, model.shape.width, model.shape.heads)
    else:
        config = load.published_config(model.name)
    return load.untrained(config, tokenizer, data.max_length), tokenizer


def _device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    if index >= torch.cuda.device_count():
        raise UserError(f"trainer.device={name}, but PyTorch sees {torch.cuda.device_count()} GPUs. Use auto or cpu.")
    return torch.device("cuda", index)


@contextmanager
def _no_download_bars() -> Iterator[None]:
    libraries = [library for library in (transformers_logging, datasets) if library.is_progress_bar_enabled()]
    for library in libraries:
        library.disable_progress_bar()
    try:
        yield
    finally:
        for library in libraries:
            library.enable_progress_bar()

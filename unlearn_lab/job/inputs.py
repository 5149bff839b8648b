"""A model and its data, loaded and tokenised."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import datasets
import torch
from transformers.utils import logging as transformers_logging

from unlearn_lab.config import DataSettings, ModelSettings
from unlearn_lab.data.conversation import TOFU_PROMPT, Template
from unlearn_lab.data.documents import Documents, load_documents, load_tables
from unlearn_lab.data.encode import Encoding, train_tokenizer
from unlearn_lab.data.labels import classes_of
from unlearn_lab.data.tokens import tokenised
from unlearn_lab.errors import UserError, first_line, notify
from unlearn_lab.models import load
from unlearn_lab.models.base import Base, not_finite
from unlearn_lab.models.generate import stops_of
from unlearn_lab.models.limits import context_length, vocabulary_size
from unlearn_lab.models.repository import Repository
from unlearn_lab.models.rows import Rows
from unlearn_lab.tasks import frozen_encoder
from unlearn_lab.tasks.kinds import TASKS
from unlearn_lab.tasks.task import Task

LARGE = 10**8  # parameters
_TINYSTORIES_CONTEXT = 512  # the length that these models were trained on, though their config allows 2,048


@dataclass(frozen=True, eq=False)
class Inputs:
    """A job's base model, documents and tokens. With a frozen `encoder`, `base` is the classifier's head alone."""

    base: Base
    encoder: Base | None
    task: Task
    documents: Documents
    tokens: dict[str, Rows]
    encoding: Encoding
    packed: bool  # whether a row is a chunk of several documents
    context: int | None  # the most tokens that the model can read at once
    commits: dict[str, str]  # the Hub commit of each data source, by the setting that names it
    tables: Documents  # a benchmark's further rows, from `data.tables`
    derived: dict[Any, Any] = field(default_factory=dict, init=False)  # what the jobs on these inputs work out alike

    @property
    def tokenizer(self) -> Any:
        return self.encoding.tokenizer

    @cached_property
    def large(self) -> bool:
        """Whether a second copy of the model's weights is worth avoiding."""
        return sum(parameter.numel() for parameter in self.base.template.parameters()) >= LARGE

    @property
    def stops(self) -> list[int]:
        """The tokens that end a generated answer."""
        return stops_of(self.base.template, self.encoding.stops)


def load_inputs(
    model: ModelSettings, data: DataSettings, corpus: bool, requested: Sequence[int], is_original: bool, weights: bool
) -> Inputs:
    """Load the model and the data, check that they fit together, and tokenise the rows.

    If the model `is_original`, nothing fine-tunes it, so a classifier keeps its own classes. Without `weights`, the
    base has only their shapes, and the checks that run the model are left out.
    """
    files, kind = Repository(model.name, model.revision, model.dtype), TASKS[model.kind]
    if is_original:
        data = data.model_copy(update={"classes": data.classes or kind.saved_classes(files)})
    with no_download_bars():
        commits: dict[str, str] = {}
        documents = load_documents(
            data, pretrain=not model.pretrained, corpus=corpus, requested=requested, commits=commits
        )
        tables = load_tables(data)
        task = kind.for_labels(lambda: classes_of(documents, data.classes))
        base, tokenizer = task.load(files, weights) if model.pretrained else _untrained(model, files, data, documents)
    if is_original and base.new:
        raise UserError(f"{files} is the original, but it has no trained head for these classes. Fine-tune it first.")
    if not base.assumed and (broken := not_finite(base.template)):
        raise UserError(f"{files} has weights that are no numbers (NaN or infinite), in {broken}. Give a sound model.")
    task = task if base.assumed else _checked(task, base, files)
    context = context_length(base.template)
    if model.pretrained and "tinystories-" in model.name.lower() and data.max_length > _TINYSTORIES_CONTEXT:
        notify(
            f"The TinyStories models were trained on rows of {_TINYSTORIES_CONTEXT} tokens, so their losses further on "
            f"say little until fine-tuning has taught those positions. Set data.max_length={_TINYSTORIES_CONTEXT} to "
            "stay within that."
        )
    if context and data.max_length > context:
        raise UserError(f"data.max_length={data.max_length} is over the model's {context} positions. Lower it.")
    encoding = Encoding(tokenizer, _template(tokenizer, data, model), vocabulary_size(base.template))
    tokens, packs = tokenised(documents, encoding, data, task.classes, corpus)
    encoder, base = frozen_encoder.split(base) if model.frozen else (None, base)
    return Inputs(base, encoder, task, documents, tokens, encoding, packs, context, commits, tables)


def _template(tokenizer: Any, data: DataSettings, model: ModelSettings) -> Template:
    if data.answers and data.template == "chat" and not tokenizer.chat_template:
        raise UserError(
            f"data.template=chat, but the tokenizer of {model.name} has no chat template. Use auto or plain."
        )
    chat = data.answers and data.template != "plain" and tokenizer.chat_template
    tofu = bool(chat and data.forget_split)
    prompt = TOFU_PROMPT if tofu and data.system_prompt is None else data.system_prompt
    return Template(tokenizer if chat else None, prompt, ends=tofu)


def _checked(task: Task, base: Base, files: Repository) -> Task:
    try:
        return task.checked(base.template)
    except RuntimeError as error:  # some architectures multiply by a layer's weight without calling the layer
        if base.dtype == torch.float32:
            raise
        raise UserError(
            f"{files} does not run with 16-bit weights ({first_line(error)}). Set model.dtype=float32."
        ) from None


def _untrained(model: ModelSettings, files: Repository, data: DataSettings, documents: Documents) -> tuple[Base, Any]:
    tokenizer = train_tokenizer(documents["pretrain"].text.tolist(), model.vocabulary)
    if model.shape and model.shape.of == model.name:
        config = load.shaped_config(model.shape.family, model.shape.layers, model.shape.width, model.shape.heads)
    else:
        config = files.config()
    return load.untrained(config, tokenizer, data.max_length, model.dtype), tokenizer


@contextmanager
def no_download_bars() -> Iterator[None]:
    libraries = [library for library in (transformers_logging, datasets) if library.is_progress_bar_enabled()]
    for library in libraries:
        library.disable_progress_bar()
    try:
        yield
    finally:
        for library in libraries:
            library.enable_progress_bar()

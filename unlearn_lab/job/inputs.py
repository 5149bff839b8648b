"""A model and its data, loaded and tokenised."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import datasets
import pandas as pd
import torch
from transformers.utils import logging as transformers_logging

from unlearn_lab.config import DataSettings, ModelSettings
from unlearn_lab.data.conversation import PLAIN, TOFU_PROMPT, Template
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
_FEWEST_POSITIONS = 8  # which the checks of a model's forward pass read
_MOST_POSITIONS = 8192  # of a base that is pretrained on the spot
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
    max_length: int  # of any row that the job makes
    cut: dict[str, pd.Index]  # by role, the numbers of the rows that may have lost their end or their reasoning
    dtype: str  # the setting `model.dtype`
    beneath: str | None  # the model on which a given adapter is put, if that is not the one that it names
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
    model: ModelSettings,
    data: DataSettings,
    corpus: bool,
    requested: Sequence[int],
    is_original: bool,
    weights: bool,
    documents: Documents | None = None,
) -> Inputs:
    """Load the model and the data, check that they fit together, and tokenise the rows.

    If the model `is_original`, nothing fine-tunes it, so a classifier keeps its own classes. Without `weights`, the
    base has only their shapes, and the checks that run the model are left out. Any `documents` replace the data's.
    """
    files, kind = files_of(model), TASKS[model.kind]
    if is_original:
        data = data.model_copy(update={"classes": data.classes or kind.saved_classes(files)})
    with no_download_bars():
        commits: dict[str, str] = {}
        documents = documents or load_documents(
            data, pretrain=not model.pretrained, corpus=corpus, requested=requested, commits=commits
        )
        tables = load_tables(data)
        task = kind.for_labels(partial(_classes, documents, data.classes, kind, files))
        base, tokenizer = task.load(files, weights) if model.pretrained else _untrained(model, files, data, documents)
    if is_original and base.new:
        raise UserError(f"{files} is the original, but it has no trained head for these classes. Fine-tune it first.")
    if not base.assumed and (broken := not_finite(base.template)):
        raise UserError(f"{files} has weights that are no numbers (NaN or infinite), in {broken}. Give a sound model.")
    task = task if base.assumed else _checked(task, base, files)
    context = context_length(base.template)
    if model.pretrained and "tinystories-" in model.name.lower() and data.window > _TINYSTORIES_CONTEXT:
        notify(
            f"The TinyStories models were trained on rows of {_TINYSTORIES_CONTEXT} tokens, so their losses further on "
            f"say little until fine-tuning has taught those positions. Set data.max_length={_TINYSTORIES_CONTEXT} to "
            "stay within that."
        )
    if context and data.max_length != "auto" and data.max_length > context:
        raise UserError(f"data.max_length={data.max_length} is over the model's {context} positions. Lower it.")
    encoding = Encoding(tokenizer, _template(tokenizer, data, model), vocabulary_size(base.template))
    if is_original and data.answers and data.template == "auto" and not tokenizer.chat_template:
        notify(
            f"{model.name} has no chat template, so it is asked as {PLAIN!r}. If it was trained on another form, give "
            "that as data.template."
        )
    tokens, packs, max_length, cut = tokenised(documents, encoding, data, task.classes, corpus, context or 2**20)
    encoder, base = frozen_encoder.split(base) if model.frozen else (None, base)
    return Inputs(
        base,
        encoder,
        task,
        documents,
        tokens,
        encoding,
        packs,
        context,
        commits,
        tables,
        max_length,
        cut,
        model.dtype,
        model.name if model.like else None,
    )


def files_of(model: ModelSettings) -> Repository:
    like = Repository(model.like, key="", beneath=model.name) if model.like else None
    return Repository(model.name, model.revision, model.dtype, like=like)


def _classes(documents: Documents, given: Sequence[str] | None, kind: type[Task], files: Repository) -> list[str]:
    """List the classes. A saved head that names all of the rows' labels keeps its own, in its own order."""
    found = classes_of(documents, given)
    if files.under or not (saved := kind.saved_classes(files)):
        return found
    if given:
        if [*given] != [*saved] and sorted(given) == sorted(saved):
            raise UserError(f"{files} has its classes in the order {', '.join(saved)}. Remove data.classes.")
        return found
    if {label.casefold() for label in found} <= {name.casefold() for name in saved}:
        return found if [*map(str.casefold, found)] == [*map(str.casefold, saved)] else classes_of(documents, saved)
    if len(found) == len(saved) and not (saved[0] == "LABEL_0" or found[0].isdecimal()):
        raise UserError(
            f"{files} has the classes {', '.join(saved)}, and the rows have the labels {', '.join(found)}. List the "
            "labels in the order of those classes, as data.classes."
        )
    return found


def _template(tokenizer: Any, data: DataSettings, model: ModelSettings) -> Template:
    if data.answers and data.template == "chat" and not tokenizer.chat_template:
        raise UserError(
            f"data.template=chat, but the tokenizer of {model.name} has no chat template. Use auto or plain."
        )
    chat = data.answers and data.template in ("auto", "chat") and tokenizer.chat_template
    tofu = bool(chat and data.forget_split)
    prompt = TOFU_PROMPT if tofu and data.system_prompt is None else data.system_prompt
    if data.answers and data.template_args and not chat:
        raise UserError("data.template_args are for a chat template, and this job uses none. Remove them.")
    if chat and (unread := [name for name in data.template_args or () if name not in str(tokenizer.chat_template)]):
        raise UserError(f"data.template_args has {unread[0]}, which the chat template of {model.name} does not read.")
    form = data.template if data.answers and "{answer}" in data.template else PLAIN
    return Template(tokenizer if chat else None, prompt, tofu, form, data.template_args or {})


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
    encoding = Encoding(tokenizer, _template(tokenizer, data, model))
    whole = data.answers and data.max_length == "auto"
    positions = tokenised(documents, encoding, data, (), True, _MOST_POSITIONS).max_length if whole else data.window
    return load.untrained(config, tokenizer, max(positions, _FEWEST_POSITIONS), model.dtype), tokenizer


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

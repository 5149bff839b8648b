"""Checks the models that a job is given from elsewhere, and loads them."""

import inspect
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import torch

from unlearn_lab.config.dotted import flatten
from unlearn_lab.errors import UserError, notify
from unlearn_lab.job.inputs import Inputs, no_download_bars
from unlearn_lab.models.base import weights_of
from unlearn_lab.models.edits import sharing_copy, tensors_of
from unlearn_lab.models.half_precision import NARROW, exact_parameters, is_delta, set_exactly
from unlearn_lab.models.limits import context_length
from unlearn_lab.models.repository import Repository
from unlearn_lab.models.rows import tensor_digest

# Settings that trainers rewrite, and that have no bearing on what the model computes in eval mode.
_INCIDENTAL = re.compile(
    r"(^|\.)_|dropout|pdrop|token_id|use_cache|dtype|version|label|architectures|problem_type|init"
)
_PROBED = 512  # the fewest tokens on which two configs are compared


@lru_cache(maxsize=256)
def digest_of(inputs: Inputs, base: str, location: str) -> str:
    """Check that the model has the architecture and the tokenizer of `base`, and return its weights' digest."""
    if location == base:
        return tensor_digest(weights_of(inputs.base.template))
    model, tokenizer = load_given(inputs, location), Repository(location, key="", beneath=inputs.beneath).tokenizer()
    texts = inputs.documents["forget" if "forget" in inputs.documents else "train"].text.tolist()[:200]
    if difference := _architecture_difference(inputs, model):
        raise UserError(f"{location} and {base} differ in architecture: {difference}.")
    if tokenizer is None:
        notify(f"{location} has no tokenizer, so it is taken to share that of {base}.")
    elif _behaviour(tokenizer, texts) != _behaviour(inputs.tokenizer, texts):
        raise UserError(f"{location} and {base} differ in their tokenizers, so their losses do not compare.")
    elif inputs.encoding.template.tokenizer and tokenizer.chat_template != inputs.tokenizer.chat_template:
        notify(f"{location} has another chat template. All models are measured with that of {base}.")
    return tensor_digest(weights_of(model))


def refuse_twins(digests: Iterable[tuple[str, str]]) -> None:
    """Refuse two of these (location, digest) pairs that have the same weights."""
    seen: dict[str, str] = {}
    for location, digest in digests:
        if digest in seen:
            raise UserError(f"{seen[digest]} and {location} are the same checkpoint: all their weights are equal.")
        seen[digest] = location


def load_given(inputs: Inputs, location: str) -> Any:
    files = Repository(
        location, dtype=inputs.dtype if inputs.base.dtype in NARROW else "float32", key="", beneath=inputs.beneath
    )
    with no_download_bars():
        return inputs.task.load_trained(files, files.config())


def _behaviour(tokenizer: Any, texts: list[str]) -> tuple[Any, ...]:
    return tokenizer.get_vocab(), tokenizer(texts, verbose=False)["input_ids"]


def _architecture_difference(inputs: Inputs, other: Any) -> str | None:
    """Name a shape in which the model differs from the base, or else a setting, if the settings change its outputs."""

    def first(ours: dict[str, Any], theirs: dict[str, Any]) -> str | None:
        unequal = (key for key in ours | theirs if ours.get(key) != theirs.get(key))
        return next((f"{key} is {theirs.get(key)} against {ours.get(key)}" for key in unequal), None)

    models = inputs.base.template, other
    ours, theirs = (
        {"model_type": None}
        | {key: own for key, own in flatten(m.config.to_dict()).items() if not _INCIDENTAL.search(key)}
        for m in models
    )
    shared = [key for key in ours if key in theirs]
    setting = first(*({key: own[key] for key in shared} for own in (ours, theirs))) or first(ours, theirs)
    if shape := first(*({name: tuple(p.shape) for name, p in model.named_parameters()} for model in models)):
        return setting if setting and "None" not in setting else shape
    return setting if setting and not _computes_alike(inputs, other) else None


@torch.no_grad()
def _computes_alike(inputs: Inputs, other: Any) -> bool:
    """Tell whether the base's architecture with the other model's weights gives that one's outputs, on a long row."""
    ours: Any = sharing_copy(inputs.base.template)
    own, alike = (
        tensors_of(ours),
        any(map(is_delta, theirs := weights_of(other))) == any(map(is_delta, tensors_of(ours))),
    )
    for name, weight in theirs.items() if alike else ():
        own[name].data = weight.data
    for name, weight in () if alike else exact_parameters(other):  # only one of the two is in 16 bits
        set_exactly(ours, name, weight)
    rows = inputs.tokens["forget" if "forget" in inputs.tokens else "train"].columns["input_ids"]
    length = min(max(3 * rows.shape[1], _PROBED), inputs.context or 2**20, context_length(other) or 2**20)
    ids = rows.flatten().repeat(length // rows.numel() + 1)[None, :length].long()
    first, last = (
        model(input_ids=ids, **{"logits_to_keep": 8} if _keeps_logits(model) else {}).logits for model in (ours, other)
    )
    return torch.allclose(first, last, rtol=1e-5, atol=1e-5)


def _keeps_logits(model: Any) -> bool:
    return "logits_to_keep" in inspect.signature(model.forward).parameters

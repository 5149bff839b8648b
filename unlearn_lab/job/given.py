"""Checks the models that a job is given from elsewhere, and loads them."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from unlearn_lab.errors import UserError, notify
from unlearn_lab.job.inputs import Inputs, no_download_bars
from unlearn_lab.models.base import weights_of
from unlearn_lab.models.repository import Repository
from unlearn_lab.models.rows import tensor_digest

# Settings that trainers rewrite, and that have no bearing on what the model computes in eval mode.
_INCIDENTAL = re.compile(r"^_|dropout|pdrop|token_id|use_cache|dtype|version|label|architectures|problem_type|init")


@lru_cache(maxsize=256)
def digest_of(inputs: Inputs, base: str, location: str) -> str:
    """Check that the model has the architecture and the tokenizer of `base`, and return its weights' digest."""
    if location == base:
        return tensor_digest(weights_of(inputs.base.template))
    model, tokenizer = load_given(inputs, location), Repository(location, key="").tokenizer()
    texts = inputs.documents["forget" if "forget" in inputs.documents else "train"].text.tolist()[:200]
    if difference := _architecture_difference(inputs.base.template, model):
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
    files = Repository(location, dtype=str(inputs.base.dtype).removeprefix("torch."), key="")
    with no_download_bars():
        return inputs.task.load_trained(files, files.config())


def _behaviour(tokenizer: Any, texts: list[str]) -> tuple[Any, ...]:
    return tokenizer.get_vocab(), tokenizer(texts, verbose=False)["input_ids"]


def _architecture_difference(original: Any, other: Any) -> str | None:
    def facts(model: Any) -> dict[str, Any]:
        settings = {key: value for key, value in model.config.to_dict().items() if not _INCIDENTAL.search(key)}
        return {"model_type": None} | settings | {name: tuple(p.shape) for name, p in model.named_parameters()}

    ours, theirs = facts(original), facts(other)
    shared = [key for key in ours | theirs if (key in ours and key in theirs) or "." in key]
    return next(
        (f"{key} is {theirs.get(key)} against {ours.get(key)}" for key in shared if ours.get(key) != theirs.get(key)),
        None,
    )

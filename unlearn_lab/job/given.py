"""Wraps checkpoints from elsewhere as stages: an audit's, `retrain.checkpoints`, and a given original."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from unlearn_lab.callbacks.epochs import weights_file
from unlearn_lab.errors import UserError, notify
from unlearn_lab.job.inputs import Inputs, no_download_bars
from unlearn_lab.job.splits import Splits
from unlearn_lab.job.stage import Stage
from unlearn_lab.models import load
from unlearn_lab.models.base import save_tensors, weights_of
from unlearn_lab.models.repository import Repository
from unlearn_lab.models.rows import tensor_digest
from unlearn_lab.phases.phase import Phase
from unlearn_lab.store.entries import Step
from unlearn_lab.store.files import write_json

# Settings that trainers rewrite, and that have no bearing on what the model computes in eval mode.
_INCIDENTAL = re.compile(r"^_|dropout|pdrop|token_id|use_cache|dtype|version|label|architectures|problem_type|init")


@dataclass(frozen=True, eq=False, kw_only=True)
class Given(Stage):
    """A stage of one epoch that copies the weights at `location`. With None it uses the base's, without a copy."""

    location: str | None
    digest: str

    @cached_property
    def step(self) -> Step:
        inputs, location = self.setup.inputs, self.location

        def compute(folder: Path) -> None:
            save_tensors(weights_of(_load(inputs, location)[0]) if location else {}, folder / weights_file(1))
            write_json(folder / "outcome.json", {"notes": [{}], "diverged": False})

        return Step("given", {"weights": self.digest}, compute)


def given(splits: Splits, phase: str, location: str | None, digest: str, repeat: int | None = None) -> Stage:
    start, settings = splits.inputs.base.start(0), splits.setup.job.finetune
    return Given(splits, phase, Phase, settings, start, repeat=repeat, location=location, digest=digest)


def digests_of(
    inputs: Inputs, base: str, locations: Sequence[str], is_original: bool, controls: Collection[str] = ()
) -> dict[str, str]:
    """Check that each checkpoint has the architecture and the tokenizer of `base`, and return its weights' digest.

    Two checkpoints with equal weights are refused. If `base` `is_original`, its digest comes first, and only the
    `controls` may have its weights.
    """
    template = inputs.base.template
    digests = {base: tensor_digest(weights_of(template))} if is_original and locations else {}
    texts = inputs.documents["forget" if "forget" in inputs.documents else "train"].text.tolist()[:200]
    for location in locations:
        model, tokenizer = _load(inputs, location)
        if difference := _architecture_difference(template, model, inputs.classes):
            raise UserError(f"{location} and {base} differ in architecture: {difference}.")
        if tokenizer is None:
            notify(f"{location} has no tokenizer, so it is taken to share that of {base}.")
        elif _behaviour(tokenizer, texts) != _behaviour(inputs.tokenizer, texts):
            raise UserError(f"{location} and {base} differ in their tokenizers, so their losses do not compare.")
        elif inputs.encoding.template.tokenizer and tokenizer.chat_template != inputs.tokenizer.chat_template:
            notify(f"{location} has another chat template. All models are measured with that of {base}.")
        digest = tensor_digest(weights_of(model))
        twins = [other for other, theirs in digests.items() if theirs == digest]
        if twins == [base] and location in controls:
            notify(f"{location} has the original's weights, so it is a control.")
        elif twins:
            raise UserError(f"{twins[0]} and {location} are the same checkpoint: all their weights are equal.")
        digests[location] = digest
        del model  # before the next one is loaded
    return digests


def _load(inputs: Inputs, location: str) -> tuple[Any, Any]:
    files = Repository(location, dtype=str(inputs.base.dtype).removeprefix("torch."), key="")
    with no_download_bars():
        return load.trained(files, len(inputs.classes) if inputs.classes else None)


def _behaviour(tokenizer: Any, texts: list[str]) -> tuple[Any, ...]:
    return tokenizer.get_vocab(), tokenizer(texts, verbose=False)["input_ids"]


def _architecture_difference(original: Any, other: Any, classes: list[str] | None) -> str | None:
    def facts(model: Any) -> dict[str, Any]:
        settings = {key: value for key, value in model.config.to_dict().items() if not _INCIDENTAL.search(key)}
        return {"model_type": None} | settings | {name: tuple(p.shape) for name, p in model.named_parameters()}

    named = [label for _, label in sorted(other.config.id2label.items())]
    if classes and named != classes and {*named} == {*classes}:
        return "their classes are in different orders"
    ours, theirs = facts(original), facts(other)
    shared = [key for key in ours | theirs if (key in ours and key in theirs) or "." in key]
    return next(
        (f"{key} is {theirs.get(key)} against {ours.get(key)}" for key in shared if ours.get(key) != theirs.get(key)),
        None,
    )

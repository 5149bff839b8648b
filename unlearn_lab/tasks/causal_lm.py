"""The task of a causal language model."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from unlearn_lab.errors import UserError, notify
from unlearn_lab.models.base import Base
from unlearn_lab.models.fast.head import capped, target_log_probs
from unlearn_lab.models.fast.shared_tokens import shared_tokens
from unlearn_lab.models.generate import greedy_answers, stops_of
from unlearn_lab.models.limits import context_length, require_causal, vocabulary_size
from unlearn_lab.models.load import base_in, tokenizer_in
from unlearn_lab.models.pass_sizes import targets_at_once
from unlearn_lab.models.repository import Repository
from unlearn_lab.models.rows import IGNORE, Batch, Rows
from unlearn_lab.tasks.classifier import Classifier
from unlearn_lab.tasks.task import Task, at_least_float32, taken, tiled

_ANSWER_TOKENS = 40  # of an example for the report


@dataclass(frozen=True)
class LanguageModel(Task):
    """A causal language model predicts each next token. With `attention_head`, it uses `models.fast.head`."""

    auto, scores, has_decoys = AutoModelForCausalLM, ("loss",), True
    utility: ClassVar[dict[str, int | None]] = {"test": 100}
    attention_head: bool = True
    shares_tokens: bool = False

    def load(self, files: Repository, weights: bool = True) -> tuple[Base, Any]:
        if getattr(config := files.config(), "is_encoder_decoder", False):
            raise UserError(f"{files} has an encoder and a decoder, so it is not a causal language model.")
        base, missing = base_in(files, self.auto, config, weights)
        tokenizer = tokenizer_in(files)
        if missing:
            raise UserError(f"{files} has no weights for {missing[0]}, so it is not a causal language model.")
        if tokenizer.eos_token_id is None and tokenizer.sep_token_id is None:
            raise UserError(f"{files} has no end-of-text token, so it is not a causal language model.")
        if Classifier.is_saved_in(files):
            notify(
                f"{files} was saved as a classifier, and is used as a language model. Use data=labelled to classify."
            )
        return base, tokenizer

    def checked(self, model: Any) -> Task:
        require_causal(model)
        if not (plain := _head_is_plain_product(model)):
            name = type(model).__name__
            notify(
                f"{name} changes its logits in a way that the fast loss cannot follow, so its own plain head is used."
            )
        return replace(self, attention_head=plain)

    def output_count(self, model: Any) -> int:
        return vocabulary_size(model)

    def is_text(self, tokens: np.ndarray, encoding: Any, framed: bool) -> np.ndarray:
        return np.stack([encoding.is_text(row, framed) for row in tokens])

    def own_text(self, rows: Rows, encoding: Any, framed: bool) -> tuple[Rows, Rows]:
        ids = rows.columns["input_ids"]
        labels = rows.columns.get("labels", ids)
        own = labels.where(torch.from_numpy(self.is_text(ids.numpy(), encoding, framed)), IGNORE)
        return Rows(rows.columns | {"labels": labels}, True), Rows(rows.columns | {"labels": own}, True)

    def continuing(self, real: Tensor) -> Tensor:
        return real & nn.functional.pad(real[:, :-1], (1, 0))

    def examples(self, rows: Rows, documents: Any, encoding: Any) -> list[tuple[str, str]]:
        if "turns" in documents:
            return [*zip(documents.question, documents.answer, strict=True)]
        return [tuple(encoding.tokenizer.batch_decode(parts, skip_special_tokens=True)) for parts in _halved(rows)]

    def answers(self, model: Any, rows: Rows, documents: Any, encoding: Any) -> list[str]:
        if "turns" in documents:
            prompts, limits = encoding.prompts([*documents.turns]), [_ANSWER_TOKENS] * len(rows)
        else:
            prompts, limits = [start for start, _ in _halved(rows)], [len(rest) for _, rest in _halved(rows)]
        found = greedy_answers(model, prompts, limits, stops_of(model, encoding.stops), context_length(model))
        return [text.strip() for text in encoding.tokenizer.batch_decode(found, skip_special_tokens=True)]

    def targets(self, batch: Batch) -> Tensor:
        labels = batch.get("labels", batch["input_ids"])
        if labels.shape != batch["input_ids"].shape:
            raise UserError("A language model's `labels` must have one entry a token. Drop the class labels.")
        # Padding is known by position, so an end-of-text token inside a row is a target like any other.
        return labels.masked_fill(batch["attention_mask"] == 0, IGNORE)[:, 1:]

    def inputs(self, batch: Batch) -> Batch:
        # Rows are right-padded and attention is causal, so a mask would change nothing and cost the fused kernel.
        return {"input_ids": batch["input_ids"]}

    def shorten(self, rows: Rows, tokens: int) -> Rows:
        return rows if "labels" in rows.columns else rows.crop(tokens)  # cropping could cut off a whole answer

    def trained_tokens(self, batch: Batch) -> Tensor:
        return batch["attention_mask"].bool() & (batch.get("labels", batch["input_ids"]) != IGNORE)

    def logits_per_token(self, model: Any) -> int:
        return 0 if self.attention_head else vocabulary_size(model)

    def plain(self) -> Task:
        return replace(self, attention_head=False)

    def sharing(self) -> Task:
        return replace(self, shares_tokens=True)

    def logits(self, model: nn.Module, batch: Batch) -> Tensor:
        return model(**self.inputs(batch), use_cache=False).logits[:, :-1]

    def logits_at(self, model: nn.Module, batch: Batch, places: Tensor) -> Tensor:
        if not self.attention_head:
            return super().logits_at(model, batch, places)
        hidden, head, cap = self.before_head(model, batch)
        return capped(head(taken(hidden, places)), cap)

    def log_probs(self, model: Any, batch: Batch) -> Tensor:
        if not self.attention_head:
            return super().log_probs(model, batch)
        hidden, head, cap = self.before_head(model, batch)
        targets = tiled(self.targets(batch), len(hidden))
        if hidden.device.type == "cpu" and not (real := targets != IGNORE).all():  # this check would stall a GPU
            values = target_log_probs(hidden[real], head.weight, targets[real], head.bias, cap)
            return values.new_zeros(targets.shape).masked_scatter(real, values)
        values = target_log_probs(hidden.flatten(0, 1), head.weight, targets.clamp(min=0).flatten(), head.bias, cap)
        return values.view_as(targets).masked_fill(targets == IGNORE, 0.0)

    def log_distributions(self, model: nn.Module, batch: Batch) -> Tensor:
        return next(self.log_distributions_in_parts(model, batch, batch["input_ids"].numel()))

    def log_distributions_in_parts(self, model: nn.Module, batch: Batch, size: int | None = None) -> Iterator[Tensor]:
        if not self.attention_head:
            yield super().log_distributions(model, batch)
            return
        hidden, head, cap = self.before_head(model, batch)
        for part in hidden[self.targets(batch) != IGNORE].split(
            size or targets_at_once(hidden.device, head.out_features)
        ):
            with torch.autocast(part.device.type, enabled=False):
                logits = head(at_least_float32(part))
            yield capped(logits, cap).log_softmax(-1)

    def before_head(self, model: Any, batch: Batch) -> tuple[Tensor, nn.Linear, float | None]:
        """Return the last hidden states [rows, positions, width], the output layer, and the cap on its logits."""
        with shared_tokens(model, batch["input_ids"], self._needed(batch)) if self.shares_tokens else nullcontext():
            hidden = model.base_model(**self.inputs(batch), use_cache=False)[0][:, :-1]
        return hidden, model.get_output_embeddings(), cap_of(model)

    def _needed(self, batch: Batch) -> Tensor:
        """Mark the tokens that come before a target, as [rows, tokens]."""
        return nn.functional.pad(self.targets(batch) != IGNORE, (0, 1)).flip(1).cumsum(1).flip(1) > 0


@torch.no_grad()
def _head_is_plain_product(model: Any) -> bool:
    head = model.get_output_embeddings()
    if not isinstance(head, nn.Linear) or model.base_model is model:
        return False
    ids = torch.arange(1, 9, device=head.weight.device)[None] % head.out_features
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if model.base_model(input_ids=ids, use_cache=False)[0].shape[-1] != head.in_features:
        return False
    fast, plain = (LanguageModel(flag).log_probs(model, batch) for flag in (True, False))
    return torch.allclose(fast, plain, rtol=1e-4, atol=1e-4, equal_nan=True)


def cap_of(model: Any) -> float | None:
    return getattr(model.config.get_text_config(), "final_logit_softcapping", None)


def _halved(rows: Rows) -> list[list[list[int]]]:
    pairs = zip(rows.columns["input_ids"], rows.columns["attention_mask"], strict=True)
    starts = (ids[mask.bool()][: 2 * _ANSWER_TOKENS].tolist() for ids, mask in pairs)
    return [[row[: len(row) // 2], row[len(row) // 2 :]] for row in starts]

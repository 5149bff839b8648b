"""Holds all that differs between a language model and a classifier: which positions have targets, and their logits."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from unlearn_lab.errors import UserError, notify
from unlearn_lab.models.head import capped, target_log_probs
from unlearn_lab.models.limits import require_causal
from unlearn_lab.models.rows import IGNORE, Batch, Rows

Count = Callable[[Batch], Tensor]  # counts something in each row of a batch, such as its targets


@dataclass(frozen=True)
class Task(ABC):
    """A task says how a model predicts a class at each position of a row. A classifier's rows have one position.

    The model may return several stacked copies of the batch's rows, one for each chain of a sampler.
    """

    classifies: ClassVar[bool] = False  # whether accuracy and F1 apply
    weigher: Callable[[Batch, Count], float] | None = field(default=None, kw_only=True, compare=False, repr=False)

    @abstractmethod
    def targets(self, batch: Batch) -> Tensor:
        """Return the true class at each position, or IGNORE, as [rows, positions]."""

    @abstractmethod
    def logits(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return the logits [rows, positions, classes] of the model's own forward pass."""

    def inputs(self, batch: Batch) -> Batch:
        return {name: column for name, column in batch.items() if name != "labels"}

    def trained_tokens(self, batch: Batch) -> Tensor:
        """Mark the tokens that the loss is about, as [rows, tokens]. Padding and a question's tokens are not."""
        return batch["attention_mask"].bool()

    def shorten(self, rows: Rows, tokens: int) -> Rows:
        """Cut the rows to at most `tokens` tokens, but only where that leaves their targets true."""
        return rows

    def plain(self) -> "Task":
        """Return the same task, computed by the model's own forward pass, which has second derivatives."""
        return self

    def counts(self, batch: Batch) -> Tensor:
        """Count each row's targets, as [rows]."""
        return (self.targets(batch) != IGNORE).sum(1)

    def log_probs(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return each target's log-probability, as [rows, positions], with 0 where there is no target."""
        logits = _widened(self.logits(model, batch))
        targets = _tiled(self.targets(batch), len(logits))
        return -F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none").view_as(targets)

    def log_distributions(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return the log-probabilities of all classes at each position that has a target, as [targets, classes]."""
        return _widened(self.logits(model, batch)[self.targets(batch) != IGNORE]).log_softmax(-1)

    def log_distributions_in_parts(self, model: nn.Module, batch: Batch) -> Iterator[Tensor]:
        """Yield `log_distributions` a few targets at a time where the task can, to save memory."""
        yield self.log_distributions(model, batch)

    def row_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return each row's mean negative log-likelihood, as [rows]."""
        totals = self.log_probs(model, batch).sum(1)
        return -totals / _tiled(self.counts(batch), len(totals)).clamp(min=1)

    def mean_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return the mean negative log-likelihood of the batch's targets, times `weight`."""
        return -self.log_probs(model, batch).sum() / self.counts(batch).sum().clamp(min=1) * self.weight(batch)

    def weight(self, batch: Batch, count: Count | None = None) -> float:
        """Return the factor by which to multiply a mean over the batch's targets, or over whatever `count` counts.

        It is 1 unless gradients are accumulated. Then it gives each target of an update the same weight. `mean_loss`
        applies it already.
        """
        return self.weigher(batch, count or self.counts) if self.weigher else 1.0


@dataclass(frozen=True)
class LanguageModel(Task):
    """A causal language model predicts each next token. With `attention_head`, `models.head` does the last layer."""

    attention_head: bool = True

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

    def plain(self) -> Task:
        return replace(self, attention_head=False)

    def logits(self, model: nn.Module, batch: Batch) -> Tensor:
        return model(**self.inputs(batch), use_cache=False).logits[:, :-1]

    def log_probs(self, model: Any, batch: Batch) -> Tensor:
        if not self.attention_head:
            return super().log_probs(model, batch)
        hidden, head, cap = self.before_head(model, batch)
        targets = _tiled(self.targets(batch), len(hidden))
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
        for part in hidden[self.targets(batch) != IGNORE].split(size or (64 if hidden.device.type == "cpu" else 2048)):
            with torch.autocast(part.device.type, enabled=False):
                logits = head(_widened(part))
            yield capped(logits, cap).log_softmax(-1)

    def before_head(self, model: Any, batch: Batch) -> tuple[Tensor, nn.Linear, float | None]:
        """Return the last hidden states [rows, positions, width], the output layer, and the cap on its logits."""
        hidden = model.base_model(**self.inputs(batch), use_cache=False)[0][:, :-1]
        return hidden, model.get_output_embeddings(), getattr(model.config, "final_logit_softcapping", None)


@dataclass(frozen=True)
class Classifier(Task):
    """A classifier predicts one label for each row; a masked language model or a tagger, one for each token."""

    classifies: ClassVar[bool] = True

    def targets(self, batch: Batch) -> Tensor:
        if "labels" not in batch or batch["labels"].is_floating_point():
            raise UserError("This model needs whole-number `labels` in each row. Add them, or pass `loss=`.")
        return batch["labels"].long().reshape(len(batch["labels"]), -1)

    def logits(self, model: nn.Module, batch: Batch) -> Tensor:
        logits = model(**self.inputs(batch)).logits
        return logits[:, None] if logits.ndim == 2 else logits


def task_for(model: Any) -> Task:
    """Work out the task of a Hugging Face model. The model's dropout must be off."""
    names = [kind.__name__ for kind in type(model).__mro__]
    if any(name.endswith(("ForSequenceClassification", "ForTokenClassification", "ForMaskedLM")) for name in names):
        return Classifier()
    if not any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in names):
        raise UserError(
            f"{names[0]} is not a Hugging Face language model or classifier. "
            "Pass `loss=`, a function of (model, batch) that returns one loss a row."
        )
    require_causal(model)
    if _head_is_plain_product(model):
        return LanguageModel()
    notify(f"{names[0]} changes its logits in a way that the fast loss cannot follow, so its own plain head is used.")
    return LanguageModel(attention_head=False)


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


def _tiled(column: Tensor, rows: int) -> Tensor:
    return column if len(column) == rows else torch.cat([column] * (rows // len(column)))


def _widened(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))

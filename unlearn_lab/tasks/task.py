"""Defines a task: how one kind of model is loaded, what it predicts, and how that is scored."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from unlearn_lab.errors import UserError
from unlearn_lab.models.base import Base
from unlearn_lab.models.limits import length_boundary
from unlearn_lab.models.pass_sizes import tokens_at_once
from unlearn_lab.models.repository import Repository
from unlearn_lab.models.rows import IGNORE, Batch, Rows

Count = Callable[[Batch], Tensor]  # counts something in each row of a batch, such as its targets


@dataclass(frozen=True)
class Task(ABC):
    """A task says how a model predicts a class at each position of a row. A classifier's rows have one position.

    The model may return several stacked copies of the batch's rows, one for each chain of a sampler.
    """

    auto: ClassVar[Any]  # the class of transformers that loads such a model
    scores: ClassVar[tuple[str, ...]]  # the metrics of every split, with the one that is printed first
    utility: ClassVar[dict[str, int | None]]  # the roles on which a fall in accuracy is damage, with the most rows read
    classifies: ClassVar[bool] = False
    has_decoys: ClassVar[bool] = False  # whether a row's targets are text, which a change of name can be tested on
    adapts_head: ClassVar[bool] = False  # whether its head trains beside a low-rank adapter
    sorted_rows: ClassVar[bool] = False  # whether its files may be sorted by target, so that a part of one is no sample
    classes: tuple[str, ...] = field(default=(), kw_only=True)  # the labels, in the order of the model's outputs
    weigher: Callable[[Batch, Count], float] | None = field(default=None, kw_only=True, compare=False, repr=False)

    @classmethod
    def for_labels(cls, classes: Callable[[], Sequence[str]]) -> "Task":
        """Make the task for a job's rows. `classes` checks their labels and lists them, if the task needs that."""
        return cls()

    @classmethod
    def saved_classes(cls, files: Repository) -> tuple[str, ...] | None:
        """Return the classes that a trained model names in its files, if it does."""
        return None

    @abstractmethod
    def load(self, files: Repository, weights: bool = True) -> tuple[Base, Any]:
        """Load a model as a base, with its tokenizer. Without `weights`, the base has only their shapes."""

    def load_trained(self, files: Repository, config: Any) -> Any:
        """Load a model that must have all of its weights."""
        base, missing = files.weights(self.auto, config)
        if missing:
            raise UserError(f"{files} has no weights for {missing[0]}, so it is no whole model of this kind.")
        return base.template

    def checked(self, model: Any) -> "Task":
        """Refuse a model that cannot do this task, and return the task in the form that suits the model."""
        return self

    def name_outputs(self, config: Any) -> None:
        """Write into an exported model's config what its outputs mean."""
        return

    @abstractmethod
    def output_count(self, model: Any) -> int:
        """Return the number of classes or tokens among which the model chooses."""

    def chance(self, documents: Any) -> float | None:
        """Return the accuracy of guessing on these documents, or None if damage is judged by the loss."""
        return None

    def is_text(self, tokens: np.ndarray, encoding: Any, framed: bool) -> np.ndarray:
        """Mark the tokens that are a row's own text, as [rows, tokens]. A class label is no text."""
        return np.zeros(tokens.shape, bool)

    def own_text(self, rows: Rows, encoding: Any, framed: bool) -> tuple[Rows, Rows]:
        """Label the rows twice: with all of their targets, and with only those that no template or tokenizer added."""
        return rows, rows

    def continuing(self, real: Tensor) -> Tensor:
        """Drop from a mask of targets the first of each answer or text. A row's only possible target stays."""
        return real

    @abstractmethod
    def examples(self, rows: Rows, documents: Any, encoding: Any) -> list[tuple[str, str]]:
        """Split each row into a prompt and its true answer, as text."""

    @abstractmethod
    def answers(self, model: Any, rows: Rows, documents: Any, encoding: Any) -> list[str]:
        """Return the model's likeliest answer to the prompt of each of `examples`."""

    @abstractmethod
    def targets(self, batch: Batch) -> Tensor:
        """Return the true class at each position, or IGNORE, as [rows, positions]."""

    @abstractmethod
    def logits(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return the logits [rows, positions, classes] of the model's own forward pass."""

    def logits_at(self, model: nn.Module, batch: Batch, places: Tensor) -> Tensor:
        """Return the logits at some positions of each row. `places` is [rows, count]."""
        return taken(self.logits(model, batch), places)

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

    def sharing(self) -> "Task":
        """Return the same task, which computes the tokens that rows share once. See `models.fast.shared_tokens`."""
        return self

    def logits_per_token(self, model: Any) -> int:
        """Return how many logits a pass holds for each token of its batch."""
        return 0

    def over(self, model: nn.Module, rows: Rows, function: Count, whole_logits: bool = False) -> Tensor:
        """Apply a function of the model to all rows, in batches that fit in memory, and return its value for each.

        With `whole_logits`, the function holds the logits of all of a batch's targets at once.
        """
        tokens = tokens_at_once(model, self.output_count(model) if whole_logits else self.logits_per_token(model))
        return rows.map(function, next(model.parameters()).device, tokens, length_boundary(model))

    def counts(self, batch: Batch) -> Tensor:
        """Count each row's targets, as [rows]."""
        return (self.targets(batch) != IGNORE).sum(1)

    def log_probs(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return each target's log-probability, as [rows, positions], with 0 where there is no target."""
        logits = at_least_float32(self.logits(model, batch))
        targets = tiled(self.targets(batch), len(logits))
        return -F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none").view_as(targets)

    def log_distributions(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return the log-probabilities of all classes at each position that has a target, as [targets, classes]."""
        return at_least_float32(self.logits(model, batch)[self.targets(batch) != IGNORE]).log_softmax(-1)

    def log_distributions_in_parts(self, model: nn.Module, batch: Batch) -> Iterator[Tensor]:
        """Yield `log_distributions` a few targets at a time where the task can, to save memory."""
        yield self.log_distributions(model, batch)

    def row_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return each row's mean negative log-likelihood, as [rows]."""
        totals = self.log_probs(model, batch).sum(1)
        return -totals / tiled(self.counts(batch), len(totals)).clamp(min=1)

    def mean_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return the mean negative log-likelihood of the batch's targets, times `weight`."""
        return -self.log_probs(model, batch).sum() / self.counts(batch).sum().clamp(min=1) * self.weight(batch)

    def weight(self, batch: Batch, count: Count | None = None) -> float:
        """Return the factor by which to multiply a mean over the batch's targets, or over whatever `count` counts.

        It is 1 unless gradients are accumulated. Then it gives each target of an update the same weight. `mean_loss`
        applies it already.
        """
        return self.weigher(batch, count or self.counts) if self.weigher else 1.0


def tiled(column: Tensor, rows: int) -> Tensor:
    return column if len(column) == rows else torch.cat([column] * (rows // len(column)))


def taken(values: Tensor, places: Tensor) -> Tensor:
    """Select the `places` [rows, count] from `values` [rows or stacked copies of them, positions, width]."""
    return values.take_along_dim(tiled(places, len(values))[..., None], 1)


def at_least_float32(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))

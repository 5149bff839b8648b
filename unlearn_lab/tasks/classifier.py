"""The task of a classifier."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification

from unlearn_lab.errors import UserError
from unlearn_lab.models.base import Base
from unlearn_lab.models.load import base_in, tokenizer_in
from unlearn_lab.models.repository import Repository
from unlearn_lab.models.rows import Batch, Rows
from unlearn_lab.tasks.task import Task


@dataclass(frozen=True)
class Classifier(Task):
    """A classifier predicts one label for each row; a masked language model or a tagger, one for each token."""

    auto, scores = AutoModelForSequenceClassification, ("accuracy", "f1", "loss")
    utility: ClassVar[dict[str, int | None]] = {"retain": None, "test": None}
    classifies = adapts_head = sorted_rows = True

    @classmethod
    def for_labels(cls, classes: Callable[[], Sequence[str]]) -> Task:
        return cls(classes=tuple(classes()))

    @classmethod
    def is_saved_in(cls, files: Repository) -> bool:
        return files.saved_as("SEQ_CLS", "ForSequenceClassification")

    @classmethod
    def saved_classes(cls, files: Repository) -> tuple[str, ...] | None:
        if files.under:
            raise UserError(f"{files} is an adapter, which does not name its classes. List them in data.classes.")
        return _classes_in(files.config()) if cls.is_saved_in(files) else None

    def load(self, files: Repository, weights: bool = True) -> tuple[Base, Any]:
        """The head is new, unless a saved one fits the classes."""
        config, count = files.config(), len(self.classes)
        fits, config.num_labels = self.is_saved_in(files) and (files.under or config.num_labels == count), count
        base, missing = base_in(files, self.auto, config, weights, ignore_mismatched_sizes=True)
        model, tokenizer, prefix = base.template, tokenizer_in(files), f"{base.template.base_model_prefix}."
        if not (weights or fits):
            missing = [name for name, _ in model.named_parameters() if not name.startswith(prefix)]
        if lost := [key for key in missing if key.startswith(prefix) and ".pooler." not in key]:
            raise UserError(f"{files} has no weights that fit {lost[0]}. Give a whole pretrained encoder.")
        if tokenizer.pad_token_id is None or tokenizer.pad_token_id != getattr(model.config, "pad_token_id", None):
            raise UserError(f"{files} has no padding token, which a classifier needs. Use an encoder like BERT.")
        return replace(base, new=frozenset(key for key in missing if model.get_parameter(key).ndim > 1)), tokenizer

    def load_trained(self, files: Repository, config: Any) -> Any:
        if files.under:  # an adapter's config does not count its head's classes
            config.num_labels = len(self.classes)
        model = super().load_trained(files, config)
        if (named := _classes_in(model.config)) != self.classes and {*named} == {*self.classes}:
            raise UserError(f"{files} and the job's own model have their classes in different orders.")
        return model

    def name_outputs(self, config: Any) -> None:
        config.id2label = dict(enumerate(self.classes))
        config.label2id = {label: number for number, label in enumerate(self.classes)}

    def output_count(self, model: Any) -> int:
        return model.config.num_labels

    def chance(self, documents: Any) -> float | None:
        return float(documents.label.value_counts(normalize=True).max())

    def examples(self, rows: Rows, documents: Any, encoding: Any) -> list[tuple[str, str]]:
        return [*zip(documents.text, documents.label, strict=True)]

    def answers(self, model: Any, rows: Rows, documents: Any, encoding: Any) -> list[str]:
        guesses = rows.map(lambda batch: self.logits(model, batch)[:, 0].argmax(1), next(model.parameters()).device)
        return [self.classes[guess] for guess in guesses]

    def targets(self, batch: Batch) -> Tensor:
        if "labels" not in batch or batch["labels"].is_floating_point():
            raise UserError("This model needs whole-number `labels` in each row. Add them, or pass `loss=`.")
        return batch["labels"].long().reshape(len(batch["labels"]), -1)

    def logits(self, model: nn.Module, batch: Batch) -> Tensor:
        logits = model(**self.inputs(batch)).logits
        return logits[:, None] if logits.ndim == 2 else logits


def _classes_in(config: Any) -> tuple[str, ...]:
    return tuple(label for _, label in sorted(config.id2label.items()))

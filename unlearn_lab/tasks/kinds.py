"""Finds the task of a model."""

from typing import Any

from unlearn_lab.errors import UserError
from unlearn_lab.models.repository import Repository
from unlearn_lab.tasks.causal_lm import LanguageModel
from unlearn_lab.tasks.classifier import Classifier
from unlearn_lab.tasks.task import Task

TASKS: dict[str, type[Task]] = {"language": LanguageModel, "classifier": Classifier}  # by `model.kind`


def kind_of(files: Repository) -> str:
    return "classifier" if Classifier.is_saved_in(files) else "language"


def task_for(model: Any) -> Task:
    """Work out the task of a Hugging Face model. The model's dropout must be off."""
    names = [kind.__name__ for kind in type(model).__mro__]
    if any(name.endswith(("ForSequenceClassification", "ForTokenClassification", "ForMaskedLM")) for name in names):
        return Classifier()
    wraps_one = names[0].endswith("ForConditionalGeneration") and not model.config.is_encoder_decoder
    if not (wraps_one or any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in names)):
        raise UserError(
            f"{names[0]} is not a Hugging Face language model or classifier. "
            "Pass `loss=`, a function of (model, batch) that returns one loss a row."
        )
    return LanguageModel().checked(model)

"""Splits a classifier whose encoder is frozen, so that the encoder runs once and the head trains on its outputs."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling

from unlearn_lab.errors import UserError
from unlearn_lab.models.base import Base
from unlearn_lab.models.rows import Batch
from unlearn_lab.tasks.classifier import Classifier


class _StoredEncoder(nn.Module):
    """Stands in for the encoder, so that the model's own head runs under its own parameter names."""

    def forward(self, *_: Any, inputs_embeds: Tensor, **__: Any) -> Any:
        return BaseModelOutputWithPooling(last_hidden_state=inputs_embeds[:, :1], pooler_output=inputs_embeds[:, -1])


@torch.no_grad()
def features(encoder: nn.Module, batch: Batch) -> Tensor:
    """Encode a batch as [rows, 1 or 2, width]: the first token's last state, then the pooler's output if it has one."""
    output = encoder(**Classifier().inputs(batch))
    states = [output.last_hidden_state[:, 0], getattr(output, "pooler_output", None)]
    return torch.stack([state for state in states if state is not None], dim=1)


@torch.no_grad()
def split(whole: Base) -> tuple[Base, Base]:
    """Split a classifier into its encoder, and a head that takes the encoder's `features` as its `inputs_embeds`."""
    model, encoder = whole.template, whole.template.base_model
    head = copy.deepcopy(model, {id(encoder): _StoredEncoder()})
    ids = torch.arange(1, 9)[None]
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if untrained := sorted(name for name in whole.new if name.startswith(f"{model.base_model_prefix}.")):
        raise UserError(f"The encoder has no weights for {untrained[0]}, so it cannot be frozen. Use model=distilbert.")
    try:
        same = whole.assumed is not None or torch.allclose(
            head(inputs_embeds=features(encoder, batch)).logits, model(**batch).logits, atol=1e-5
        )
    except (AttributeError, TypeError, IndexError, RuntimeError):
        same = False
    if not same:
        raise UserError(f"The head of {type(model).__name__} reads more than the first token. Use model=distilbert.")
    return replace(whole, template=encoder, new=frozenset()), replace(whole, template=head)

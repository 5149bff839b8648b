"""What a model can read: how many positions, which tokens, and in which direction."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from unlearn_lab.errors import UserError

_CONTEXT_SETTINGS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions")


def context_length(model: Any) -> int | None:
    """Return the most tokens that a row may have, or None for a model with no limit, such as BLOOM or Mamba."""
    config = model.config.get_text_config()
    stated = next((length for name in _CONTEXT_SETTINGS if (length := getattr(config, name, None) or 0) > 0), None)
    for name, module in model.named_modules():
        # RoBERTa and its kin count positions on from the padding token's number, and so have fewer than they state.
        if stated and isinstance(module, nn.Embedding) and "position" in name and module.padding_idx is not None:
            return min(stated, module.num_embeddings - module.padding_idx - 1)
    return stated


def length_boundary(model: Any) -> int | None:
    """Return the length above which a whole batch gets other positions, as under the LongRoPE of Phi-3, if one does."""
    config = model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    return rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None


def vocabulary_size(model: Any) -> int:
    """The number of tokens that the model can both read and predict."""
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    return min(len(table.weight) for table in tables if table is not None)


@torch.no_grad()
def require_causal(model: Any) -> None:
    """Refuse a model whose prediction at a position changes with the tokens after it. Its dropout must be off."""
    weight = model.get_input_embeddings().weight
    ids = torch.tensor([[3, 4, 5, 6, 7, 8], [3, 4, 5, 9, 10, 11]], device=weight.device) % vocabulary_size(model)
    first, second = (model(input_ids=row[None], use_cache=False).logits[0] for row in ids)
    earlier, later = (first.float() - second.float()).abs().amax(1).view(2, -1).amax(1)
    if earlier > max(1e-4, 8 * torch.finfo(first.dtype).eps) * later:  # a mixture of experts rounds differently
        raise UserError(
            f"{type(model).__name__} is an encoder and not a causal language model: it sees the tokens that it is to "
            "predict. Give a decoder, or use it as a classifier with model=distilbert data=labelled."
        )


@contextmanager
def saved_sizes() -> Iterator[dict[int, int]]:
    """Record the bytes of each storage that autograd keeps for the backward pass, by the storage's address."""
    sizes: dict[int, int] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        yield sizes

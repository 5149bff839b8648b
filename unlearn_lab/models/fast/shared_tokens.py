"""Computes the tokens with which several rows begin only once, and padding not at all.

Conversations begin with the same system prompt, and a row's decoys with the same words. In a causal model such tokens
have the same activations in every row, so the layers that act on one token at a time need only one of them. The loss
and its gradient in the weights stay the same.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from unlearn_lab.models.blocks import blocks
from unlearn_lab.models.pass_sizes import width_of

# The copying costs more than it saves below this width, or four times it in training, and above this share of tokens.
NARROWEST, MOST_DISTINCT = 64, 0.8
ROUNDED = 64  # tokens. The library of matrix products keeps memory for each shape that it has seen.


@contextmanager
def shared_tokens(model: Any, ids: Tensor, needed: Tensor | None = None) -> Iterator[None]:
    """Share the work on `ids` [rows, tokens] while the block runs. Only the tokens that are `needed` come out right.

    No hook of the model may treat its rows differently, and no block may run again in the backward pass.
    """
    wide = width_of(model.config) >= NARROWEST * (4 if torch.is_grad_enabled() else 1)
    # With other shapes, the axes could be taken for each other, or a step of generation for the prompts.
    usable = wide and ids.device.type == "cpu" and 1 not in ids.shape and len(ids) != ids.shape[1]
    first, places = distinct_tokens(ids, needed) if usable else (ids.flatten(), ids)
    with ExitStack() as hooks:
        if usable and len(first) <= MOST_DISTINCT * ids.numel() and not _is_random(model):
            first = nn.functional.pad(first, (0, -len(first) % ROUNDED))
            for layer in (layer for block in blocks(model) for layer in _by_token(block)):
                _share(layer, first, places, hooks)
        yield


def distinct_tokens(ids: Tensor, needed: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the flat position of one token for each distinct beginning, and each token's place among those."""
    rows, length = (ids if needed is None else ids.masked_fill(~needed, -1)).numpy(), ids.shape[1]
    order = np.lexsort(rows.T[::-1])
    new = np.vstack([np.ones(length, bool), (rows[order[1:]] != rows[order[:-1]]).cumsum(1) > 0])
    owners = np.empty_like(rows)
    owners[order] = order[np.maximum.accumulate(new * np.arange(len(rows))[:, None])] * length + np.arange(length)
    first, places = np.unique(owners if needed is None else owners * needed.numpy(), return_inverse=True)
    return torch.from_numpy(first), torch.from_numpy(places).view_as(ids)


def _share(layer: nn.Module, first: Tensor, places: Tensor, hooks: ExitStack) -> None:
    was_gathered = []

    def gather(_: nn.Module, given: Any) -> Any:
        fits = len(given) == 1 and given[0].shape[:-1] == places.shape
        was_gathered.append(fits)
        return given[0].flatten(0, 1).index_select(0, first)[None] if fits else None

    def scatter(_: nn.Module, _given: Any, found: Tensor) -> Tensor:
        return found[0].index_select(0, places.flatten()).unflatten(0, places.shape) if was_gathered.pop() else found

    hooks.enter_context(layer.register_forward_pre_hook(gather))
    hooks.enter_context(layer.register_forward_hook(scatter))


def _by_token(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the largest parts that act on each token alone: plain MLPs, and linear layers with any adapter."""
    for part in (part for part in module.children() if "Router" not in type(part).__name__):
        if isinstance(getattr(part, "base_layer", part), nn.Linear | Conv1D) or _is_plain_mlp(part):
            yield part
        else:
            yield from _by_token(part)


def _is_plain_mlp(part: nn.Module) -> bool:
    dense = not any(hasattr(part, name) for name in ("experts", "router"))
    return type(part).__name__.endswith("MLP") and dense and part.forward.__code__.co_argcount == 2


def _is_random(model: Any) -> bool:
    """Tell whether dropout or other noise would give the same token different activations in two rows."""
    if not model.training:
        return False
    settings = vars(model.config.get_text_config()).items()
    rates = [value for name, value in settings if any(word in name for word in ("drop", "jitter", "noise"))]
    return any([*rates, *(part.p for part in model.modules() if isinstance(part, nn.Dropout))])

"""Loads a job's base model from the Hugging Face Hub or from a folder, or builds it from an architecture alone."""

import copy
from contextlib import suppress
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GPTNeoConfig

from unlearn_lab.errors import UserError
from unlearn_lab.models.base import Base
from unlearn_lab.models.half_precision import NARROW, keep_narrow
from unlearn_lab.models.hub import no_hub_kernels
from unlearn_lab.models.limits import context_length
from unlearn_lab.models.repository import Repository

UNREAD = "unread"  # stands for the digest of weights that a dry run has not loaded


def base_in(files: Repository, kind: Any, config: Any, weights: bool, **options: Any) -> tuple[Base, list[str]]:
    """Load the model with the class `kind` of transformers, and list the parameters that its files lack."""
    if weights:
        return files.weights(kind, config, **options)
    return Base(files.outline(kind, config), frozenset(), assumed=UNREAD, commits=files.commits()), []


def tokenizer_in(files: Repository) -> Any:
    if (tokenizer := files.tokenizer()) is None:
        raise UserError(f"{files} has no tokenizer. Save one in the same folder.")
    return tokenizer


def stated_context(config: Any, kind: Any) -> int | None:
    """Find the context length of a model with this config, without loading its weights."""
    with (
        suppress(ValueError),
        no_hub_kernels(),
        torch.device("meta"),
    ):  # a model of the wrong kind is refused later, when it is loaded
        return context_length(kind.from_config(copy.deepcopy(config)))
    return None


def tinystories_config(layers: int, width: int, heads: int) -> Any:
    kinds = [[["global" if layer % 2 == 0 else "local"], 1] for layer in range(layers)]
    return GPTNeoConfig(num_layers=layers, hidden_size=width, num_heads=heads, attention_types=kinds, window_size=256)


def shaped_config(family: str, layers: int, width: int, heads: int) -> Any:
    if family == "gpt_neo":
        return tinystories_config(layers, width, heads)
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": heads}
    return AutoConfig.for_model(family, intermediate_size=3 * width, **sizes)


def untrained(config: Any, tokenizer: Any, positions: int, dtype: str = "float32") -> Base:
    """Build an untrained base with the architecture of `config`, sized for this tokenizer and this many positions."""
    end = tokenizer.eos_token_id
    config.update({"vocab_size": len(tokenizer), "max_position_embeddings": positions})
    config.update({"bos_token_id": end, "eos_token_id": end, "pad_token_id": None})
    with torch.random.fork_rng(devices=[]), no_hub_kernels():
        torch.default_generator.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype, torch.float32))
    model = keep_narrow(model) if model.dtype in NARROW else model
    return Base(model.eval(), frozenset(name for name, p in model.named_parameters() if p.ndim > 1))

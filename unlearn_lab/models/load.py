"""Loads a job's base model from the Hugging Face Hub or from a folder, or builds it from an architecture alone."""

import copy
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, GPTNeoConfig

from unlearn_lab.errors import UserError, notify
from unlearn_lab.models.base import Base
from unlearn_lab.models.hub import no_hub_kernels
from unlearn_lab.models.limits import context_length
from unlearn_lab.models.narrow import NARROW, keep_narrow
from unlearn_lab.models.repository import Repository

UNREAD = "unread"  # stands for the digest of weights that a dry run has not loaded


def language_model(files: Repository, weights: bool = True) -> tuple[Base, Any]:
    """Load a causal language model as a base, with its tokenizer. Without `weights`, the base has only their shapes."""
    if getattr(config := files.config(), "is_encoder_decoder", False):
        raise UserError(f"{files} has an encoder and a decoder, so it is not a causal language model.")
    base, missing = _base(files, AutoModelForCausalLM, config, weights)
    tokenizer = _tokenizer(files)
    if missing:
        raise UserError(f"{files} has no weights for {missing[0]}, so it is not a causal language model.")
    if tokenizer.eos_token_id is None and tokenizer.sep_token_id is None:
        raise UserError(f"{files} has no end-of-text token, so it is not a causal language model.")
    if files.classifies():
        notify(f"{files} was saved as a classifier, and is used as a language model. To classify, use data=labelled.")
    return base, tokenizer


def classifier(files: Repository, classes: int, weights: bool = True) -> tuple[Base, Any]:
    """Load an encoder with a head for this many classes, and its tokenizer. The head is new unless a saved one fits."""
    config = files.config()
    fits, config.num_labels = files.classifies() and (files.under or config.num_labels == classes), classes
    base, missing = _base(files, AutoModelForSequenceClassification, config, weights, ignore_mismatched_sizes=True)
    model, tokenizer, prefix = base.template, _tokenizer(files), f"{base.template.base_model_prefix}."
    if not (weights or fits):
        missing = [name for name, _ in model.named_parameters() if not name.startswith(prefix)]
    if lost := [key for key in missing if key.startswith(prefix) and ".pooler." not in key]:
        raise UserError(f"{files} has no weights that fit {lost[0]}. Give a whole pretrained encoder.")
    if tokenizer.pad_token_id is None or tokenizer.pad_token_id != getattr(model.config, "pad_token_id", None):
        raise UserError(f"{files} has no padding token, which a classifier needs. Use an encoder like BERT.")
    return replace(base, new=frozenset(key for key in missing if model.get_parameter(key).ndim > 1)), tokenizer


def trained(files: Repository, classes: int | None) -> tuple[Any, Any]:
    """Load a fully trained model and its tokenizer, which may be None. With no `classes` it is a language model."""
    config = files.config()
    if classes and files.under:  # an adapter's config does not count its head's classes
        config.num_labels = classes
    base, missing = files.weights(AutoModelForSequenceClassification if classes else AutoModelForCausalLM, config)
    if missing:
        raise UserError(
            f"{files} has no weights for {missing[0]}, so it is not a whole checkpoint of this kind of model."
        )
    return base.template, files.tokenizer()


def _base(files: Repository, kind: Any, config: Any, weights: bool, **options: Any) -> tuple[Base, list[str]]:
    if weights:
        return files.weights(kind, config, **options)
    return Base(files.outline(kind, config), frozenset(), assumed=UNREAD, commits=files.commits()), []


def _tokenizer(files: Repository) -> Any:
    if (tokenizer := files.tokenizer()) is None:
        raise UserError(f"{files} has no tokenizer. Save one in the same folder.")
    return tokenizer


def stated_context(config: Any, classifies: bool) -> int | None:
    """Find the context length of a model with this config, without loading its weights."""
    kind = AutoModelForSequenceClassification if classifies else AutoModelForCausalLM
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

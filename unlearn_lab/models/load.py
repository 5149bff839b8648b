"""Bases from the Hub, from a folder, or from an architecture alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    GPTNeoConfig,
)

from unlearn_lab.errors import UserError, first_line
from unlearn_lab.models.base import Base

_KEY = "model.name="  # how messages name a model, unless a command has its own word


def language_model(name: str) -> tuple[Base, Any]:
    model, missing, tokenizer = _published(name, AutoModelForCausalLM, published_config(name))
    if missing:
        raise UserError(f"model.name={name} has no weights for {missing[0]}, so it is not a causal language model.")
    if tokenizer.eos_token_id is None:
        raise UserError(f"model.name={name} has no end-of-text token, so it is not a causal language model.")
    return Base(model, frozenset()), tokenizer


def classifier(name: str, classes: int) -> tuple[Base, Any]:
    """An encoder with a head for this many classes, which is new unless the checkpoint has one that fits."""
    config = published_config(name)
    config.num_labels = classes
    model, missing, tokenizer = _published(
        name, AutoModelForSequenceClassification, config, ignore_mismatched_sizes=True
    )
    if lost := [key for key in missing if key.startswith(f"{model.base_model_prefix}.") and ".pooler." not in key]:
        raise UserError(f"model.name={name} has no weights that fit {lost[0]}. Give a whole pretrained encoder.")
    if tokenizer.pad_token_id is None or tokenizer.pad_token_id != getattr(model.config, "pad_token_id", None):
        raise UserError(f"model.name={name} has no padding token, which a classifier needs. Use an encoder like BERT.")
    return Base(model, frozenset(key for key in missing if model.get_parameter(key).ndim > 1)), tokenizer


def trained(name: str, classifies: bool) -> tuple[Any, Any]:
    """A whole checkpoint, and its tokenizer or None."""
    kind = AutoModelForSequenceClassification if classifies else AutoModelForCausalLM
    model, missing = _weights(name, "", kind, published_config(name, ""))
    if missing:
        raise UserError(
            f"{name} has no weights for {missing[0]}, so it is not a whole checkpoint of this kind of model."
        )
    return model, _tokenizer(name, "")


def _published(name: str, kind: Any, config: Any, **options: Any) -> tuple[Any, list[str], Any]:
    model, missing = _weights(name, _KEY, kind, config, **options)
    if (tokenizer := _tokenizer(name, _KEY)) is None:
        raise UserError(f"model.name={name} has no tokenizer. Save one in the same folder.")
    return model, missing, tokenizer


def _weights(name: str, key: str, kind: Any, config: Any, **options: Any) -> tuple[Any, list[str]]:
    """The model in float32, whatever it was stored in, and the parameters that its files lack."""
    options |= {"trust_remote_code": False, "weights_only": True, "output_loading_info": True}
    with _loading(name, key) as location:
        model, report = kind.from_pretrained(location, config=config, dtype=torch.float32, **options)
    return model.eval(), sorted({*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])})


def _tokenizer(name: str, key: str) -> Any:
    folder = Path(name).expanduser()
    if folder.is_dir() and not any(any(folder.glob(files)) for files in ("tokenizer*", "vocab*", "*.model")):
        return None
    with _loading(name, key) as location:
        tokenizer = AutoTokenizer.from_pretrained(location, trust_remote_code=False)
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) else None


def published_config(name: str, key: str = _KEY) -> Any:
    with _loading(name, key) as location:
        return AutoConfig.from_pretrained(location, trust_remote_code=False)


def tinystories_config(layers: int, width: int, heads: int) -> Any:
    kinds = [[["global" if layer % 2 == 0 else "local"], 1] for layer in range(layers)]
    return GPTNeoConfig(num_layers=layers, hidden_size=width, num_heads=heads, attention_types=kinds, window_size=256)


def untrained(config: Any, tokenizer: Any, positions: int) -> Base:
    """The architecture of `config`, sized for this tokenizer and this many positions."""
    end = tokenizer.eos_token_id
    config.update({"vocab_size": len(tokenizer), "max_position_embeddings": positions})
    config.update({"bos_token_id": end, "eos_token_id": end, "pad_token_id": None})
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    return Base(model.eval(), frozenset(name for name, p in model.named_parameters() if p.ndim > 1))


@contextmanager
def _loading(name: str, key: str) -> Iterator[str]:
    path = Path(name).expanduser()
    if not path.is_dir() and (name.startswith((".", "/", "~")) or name.count("/") > 1 or path.exists()):
        raise UserError(f"{key}{name}: there is no such folder. Give a model's folder or its Hub id.")
    try:
        with torch.random.fork_rng(devices=[]):
            yield str(path) if path.is_dir() else name
    except Exception as error:  # transformers, the Hub client and the weight formats share no class of errors
        if path.is_dir() or not isinstance(error, OSError):
            raise UserError(f"Cannot load {key}{name}: {first_line(error)}") from None
        raise UserError(
            f"{key}{name} is not a local folder, and the Hugging Face Hub did not serve it.\n"
            f"Check the name, the network and your access to it, or give a local copy: {key}FOLDER."
            + "\nThe sizes 1m, 8m and 28m can also be pretrained on the spot: model.pretrained=false."
            * (key == _KEY)
        ) from None

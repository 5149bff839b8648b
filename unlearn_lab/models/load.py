"""Bases from the Hub, from a folder, or from an architecture alone."""

import copy
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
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
from transformers.utils import find_adapter_config_file

from unlearn_lab.errors import UserError, first_line, notify, refuse_lfs_pointer
from unlearn_lab.models.base import Base
from unlearn_lab.models.blocks import stack_name
from unlearn_lab.models.limits import context_length

_KEY = "model.name="  # how messages name a model, unless a command has its own word
_MERGE = "Merge it into the weights with peft's `merge_and_unload`, and save the result in a folder of its own."
_OLD_BUFFERS = r"(attn|attention)\.(masked_)?bias$|inv_freq$"  # which earlier versions of transformers saved


def language_model(name: str) -> tuple[Base, Any]:
    if getattr(config := published_config(name), "is_encoder_decoder", False):
        raise UserError(f"model.name={name} has an encoder and a decoder, so it is not a causal language model.")
    model, missing, tokenizer = _published(name, AutoModelForCausalLM, config)
    if missing:
        raise UserError(f"model.name={name} has no weights for {missing[0]}, so it is not a causal language model.")
    if tokenizer.eos_token_id is None and tokenizer.sep_token_id is None:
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
    _mind_unread(f"{key}{name}", model, report["unexpected_keys"])
    return model.eval(), sorted({*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])})


def _mind_unread(name: str, model: Any, unread: Collection[str]) -> None:
    """transformers skips the tensors for which the architecture has no place. Another task's head may well be one."""
    if adapted := sorted(key for key in unread if re.search("lora|adapter|ia3", key, re.IGNORECASE)):
        raise UserError(f"{name} holds an adapter's tensors, such as {adapted[0]}. {_MERGE}")
    stack = f"{stack_name(model)}.".removeprefix(f"{model.base_model_prefix}.")
    if inner := sorted(key for key in unread if stack in key and not re.search(_OLD_BUFFERS, key)):
        notify(f"{name} has {len(inner)} tensors that its architecture does not read, such as {inner[0]}.")


def _refuse_adapter(name: str, key: str, location: str) -> None:
    folder = Path(location)
    if any(folder.glob("adapter_model*")) or find_adapter_config_file(location):
        raise UserError(f"{key}{name} holds an adapter, which would be ignored. {_MERGE}")
    if inner := next(folder.glob("*/adapter_config.json"), None):
        notify(f"The adapter in {inner.parent} is not applied to {name}. Unless it is merged already: {_MERGE}")


def _tokenizer(name: str, key: str) -> Any:
    folder = Path(name).expanduser()
    if folder.is_dir() and not any(any(folder.glob(files)) for files in ("tokenizer*", "vocab*", "*.model")):
        return None
    with _loading(name, key) as location:
        tokenizer = AutoTokenizer.from_pretrained(location, trust_remote_code=False)
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) else None


def published_config(name: str, key: str = _KEY) -> Any:
    with _loading(name, key) as location:
        _refuse_adapter(name, key, location)
        return AutoConfig.from_pretrained(location, trust_remote_code=False)


def stated_context(config: Any, classifies: bool) -> int | None:
    """The context length of a model with this config, without loading its weights."""
    kind = AutoModelForSequenceClassification if classifies else AutoModelForCausalLM
    with suppress(ValueError), torch.device("meta"):  # a model of the wrong kind is named when it is loaded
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
    except UserError:
        raise
    except Exception as error:  # transformers, the Hub client and the weight formats share no class of errors
        for file in filter(Path.is_file, path.glob("*")):
            with file.open("rb") as content:
                refuse_lfs_pointer(file, content.read(100))
        if path.is_dir() or not isinstance(error, OSError):
            raise UserError(f"Cannot load {key}{name}: {first_line(error)}") from None
        raise UserError(
            f"{key}{name} is not a local folder, and the Hugging Face Hub did not serve it.\n"
            f"Check the name, the network and your access to it, or give a local copy: {key}FOLDER."
            + "\nThe sizes 1m, 8m and 28m can also be pretrained on the spot: model.pretrained=false."
            * (key == _KEY)
        ) from None

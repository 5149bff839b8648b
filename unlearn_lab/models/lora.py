"""Low-rank adapters (LoRA; Hu et al. 2022), through peft: those that a phase trains, and those that a user has."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from unlearn_lab.errors import UserError
from unlearn_lab.models.blocks import parameter_groups, stack_name
from unlearn_lab.models.half_precision import add_delta

INNER, OUTER = ".lora_A.weight", ".lora_B.weight"  # the ends of the names of an adapter's two matrices in a checkpoint
# Maps a layer's name to its adapter's matrices: inner [rank, inputs] and outer [outputs, rank]. The layer's update is
# `outer @ inner`.
Factors = dict[str, tuple[Tensor, Tensor]]


def adaptable(model: nn.Module) -> dict[str, Any]:
    """Return the linear layers inside the blocks, by name."""
    prefix = f"{stack_name(model)}."
    return {
        name: module
        for name, module in model.named_modules()
        if name.startswith(prefix) and isinstance(module, nn.Linear | Conv1D) and _is_called_plainly(model, name)
    }


def _is_called_plainly(model: nn.Module, name: str) -> bool:
    """Tell whether an adapter would act. A Mamba mixer reads two matrices directly, and a router returns more."""
    path, _, leaf = name.rpartition(".")
    in_mixer = leaf in ("out_proj", "dt_proj") and hasattr(model.get_submodule(path), "A_log")
    return not in_mixer and "Router" not in type(model.get_submodule(name)).__name__


def _named_like_experts(model: nn.Module) -> set[str]:
    mixture = any(p.ndim == 3 and "experts" in name for name, p in model.named_parameters())
    return (
        {name for name in adaptable(model) if name.endswith(("gate_proj", "up_proj", "down_proj"))}
        if mixture
        else set()
    )


def has_unusual_layers(model: nn.Module) -> bool:
    """Tell whether the model has shared experts or Mamba layers, which peft alone would adapt otherwise than we do."""
    return bool(_named_like_experts(model)) or any(hasattr(part, "A_log") for part in model.modules())


def adapt(model: nn.Module, rank: int, with_head: bool) -> None:
    """Give each trainable linear layer in the blocks an adapter, which trains instead of it. This works in place.

    All else is frozen, apart from a classifier's head if `with_head`. The adapter is not scaled: its alpha is its rank.
    """
    from peft import inject_adapter_in_model

    layers = {name: layer for name, layer in adaptable(model).items() if layer.weight.requires_grad}
    head = [model.get_parameter(name) for name in parameter_groups(model).get("head", ()) if with_head]
    kept = [parameter for parameter in head if parameter.requires_grad]
    # Given the whole of a mixture of experts, peft would adapt its experts in place of any layers of the same names.
    stack = str(stack_name(model))
    inside = {name.removeprefix(f"{stack}."): layer for name, layer in layers.items()}
    inject_adapter_in_model(_config(inside, rank), model.requires_grad_(False).get_submodule(stack))
    for parameter in kept:
        parameter.requires_grad_()


def adapt_like(model: Any, folder: str, rank: int) -> Any:
    """Give the model a new adapter with the config of the one in the folder, in place. Return peft's wrapper."""
    from peft import PeftConfig, get_peft_model

    config = PeftConfig.from_pretrained(folder)
    config.inference_mode, config.base_model_name_or_path, config.revision = False, model.name_or_path, None
    if hasattr(config, "r"):
        config.r = rank
    wrapped = get_peft_model(model, config)
    if (base := Path(model.name_or_path)).is_dir():
        wrapped.peft_config["default"].base_model_name_or_path = str(base.resolve())
    return wrapped


def plain_name(name: str) -> str:
    """Strip from a tensor's name the parts that peft has put into it."""
    return re.sub(r"\.base_layer(?=\.)|(?<=\.lora_[AB])\.default(?=\.)", "", name)


def is_factor(name: str) -> bool:
    return name.endswith((INNER, OUTER))


def factors_in(tensors: Mapping[str, Tensor]) -> Factors:
    layers = (name.removesuffix(INNER) for name in tensors if name.endswith(INNER))
    return {layer: (tensors[layer + INNER], tensors[layer + OUTER]) for layer in layers}


def make_room_for_tokens(model: Any, location: str, revision: str | None) -> None:
    """Give the model as many embeddings as a saved adapter has, if that was trained with added tokens."""
    from peft.utils import load_peft_weights

    ends = model.get_input_embeddings(), model.get_output_embeddings()
    names = [name for name, module in model.named_modules() if any(module is end for end in ends)]
    saved = {plain_name(name): t for name, t in load_peft_weights(location, "cpu", revision=revision).items()}
    sizes = [len(saved[key]) for name in names if (key := f"base_model.model.{name}.weight") in saved]
    if not sizes or max(sizes) == len(ends[0].weight):
        return
    if len(sizes) < len(names) and ends[0].weight is not ends[1].weight:
        raise UserError(f"The adapter {location} adds tokens, and holds only one of their two embeddings. Save both.")
    model.resize_token_embeddings(max(sizes), mean_resizing=False)


@torch.no_grad()
def merge_saved(model: Any, location: str, revision: str | None) -> tuple[Any, Factors | None, set[str]]:
    """Merge a saved peft adapter into the model.

    Returns the merged model; the adapter's factors if they are all that it changes, or else None; and the names of the
    parameters that it replaces whole, such as a classifier's head.
    """
    from peft import PeftConfig, get_peft_model
    from peft.tuners import lora, tuners_utils

    config = PeftConfig.from_pretrained(location, revision=revision)
    if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
        raise UserError(f"{location} is an adapter of a kind that cannot be merged into the weights.")
    config.base_model_name_or_path, inside = model.name_or_path, set(adaptable(model))
    wrapped = get_peft_model(model, config)
    tuned = {name: part for name, part in model.named_modules() if isinstance(part, tuners_utils.BaseTunerLayer)}
    simple = [
        name for name, part in tuned.items() if name in inside and type(part) is lora.Linear and not part.lora_variant
    ]
    # Whatever peft itself merges or replaces is held in float32, so that no change is rounded away.
    merged_into = (weight for name in tuned.keys() - simple for weight in tuned[name].parameters())
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    saved_ends = [p for end in ends if end is not None for p in end.parameters()] * saves_embeddings(location, revision)
    for parameter in (*merged_into, *saved_ends, *(p for name, p in model.named_parameters() if "_save." in name)):
        parameter.data = parameter.data.float()
    report = wrapped.load_adapter(location, "default", revision=revision, torch_device="cpu")
    copies = (".modules_to_save.", ".original_module.")  # peft saves resized embeddings under these names too
    if odd := [*report.missing_keys, *(key for key in report.unexpected_keys if not any(c in key for c in copies))]:
        raise UserError(f"The adapter {location} does not fit its base model or its own config: see {odd[0]}.")
    replaced = {
        name.replace(".modules_to_save.default", "") for name, _ in model.named_parameters() if "_save." in name
    }
    factors: Factors = {}
    for name in simple:
        inner, outer = tuned[name].lora_A["default"].weight, tuned[name].lora_B["default"].weight
        factors[name] = inner.float(), outer.float() * tuned[name].scaling["default"]
        outer.zero_()  # `add_delta` merges it instead, since peft would round the sum to the weights' type
    _untie_if_adapted(model)
    merged = wrapped.merge_and_unload()
    for name, pair in factors.items():
        add_delta(merged.get_submodule(name), *pair)
    plain = (
        len(factors) == len(tuned) and not (replaced or saved_ends) and config.bias == "none" and not config.lora_bias
    )
    plain = plain and config.init_lora_weights in (True, False, "gaussian") and not config.trainable_token_indices
    return merged.requires_grad_(), factors if plain else None, replaced


def saves_embeddings(location: str, revision: str | None) -> bool:
    from peft.utils import load_peft_weights

    names = load_peft_weights(location, "cpu", revision=revision)
    return any(re.search(r"(embed_tokens|embed_in|embed_out|wte|lm_head)\.weight$", plain_name(n)) for n in names)


def _untie_if_adapted(model: Any) -> None:
    """Give the head its own matrix if it or the embeddings have an adapter.

    An adapter on one of the two does not change the other, but merging it into a matrix that they share would.
    """
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    if ends[1] is None or all(isinstance(end, nn.Linear | nn.Embedding) for end in ends):
        return
    for layer in (module for module in ends[1].modules() if isinstance(module, nn.Linear)):
        layer.weight = nn.Parameter(layer.weight.clone())
    model.config.tie_word_embeddings = False


def as_one_adapter(adapters: list[Factors], model: nn.Module) -> tuple[Any, dict[str, Tensor]]:
    """Combine adapters into one that adds all their updates, and return peft's config and tensors for it.

    Its rank is the sum of theirs, in the layer where that is largest.
    """
    layers = {name: model.get_submodule(name) for adapter in adapters for name in adapter}
    rank, tensors = max(sum(len(one[name][0]) for one in adapters if name in one) for name in layers), {}
    for name in layers:
        inner, outer = (
            torch.cat([one[name][side].float() for one in adapters if name in one], side) for side in (0, 1)
        )
        tensors[f"base_model.model.{name}{INNER}"] = nn.functional.pad(inner, (0, 0, 0, rank - len(inner)))
        tensors[f"base_model.model.{name}{OUTER}"] = nn.functional.pad(outer, (0, rank - len(inner)))
    # In a mixture, peft takes a module with an expert's name for the experts. It finds the layer by its weight.
    alike = _named_like_experts(model) & layers.keys()
    weights = sorted(f"{name}.weight" for name in alike) or None
    others = {name: layer for name, layer in layers.items() if name not in alike}
    return _config(others, rank, task_type="CAUSAL_LM", target_parameters=weights), tensors


def is_alone(folder: Path) -> bool:
    """Whether a folder with an adapter has no weights of a whole model beside it."""
    return not any(any(folder.glob(files)) for files in ("model*.safetensors", "pytorch_model*"))


def _config(layers: Mapping[str, Any], rank: int, **more: Any) -> Any:
    from peft import LoraConfig

    transposed = any(isinstance(layer, Conv1D) for layer in layers.values())
    return LoraConfig(r=rank, lora_alpha=rank, target_modules=sorted(layers), fan_in_fan_out=transposed, **more)

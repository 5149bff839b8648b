"""Finds a transformer's parts: by their structure where that is enough, and otherwise by their names."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from unlearn_lab.errors import UserError

# The names under which transformers keeps the matrix by which an MLP, or each expert, writes to the residual stream.
_MLP_OUTPUT = re.compile(
    r"(^|\.)(down_proj|c_proj|dense_4h_to_h|fc2|fc_out|lin2|w2|wo|output\.dense|output_linear)(\.weight)?$"
)


def stack_name(model: nn.Module) -> str | None:
    """Find the name of the model's list of blocks, or None if it has none.

    A candidate is a list whose modules are all of one type, or which is as long as the config's number of layers. The
    candidate with the most parameters wins.
    """
    config, text = getattr(model, "config", None), _text_prefix(model)
    depth = getattr(config.get_text_config() if text and config else config, "num_hidden_layers", None)
    lists = {
        name: module
        for name, module in model.named_modules()
        if name.startswith(text)
        and isinstance(module, nn.ModuleList)
        and (len({type(block) for block in module}) == 1 or len(module) == depth)
    }
    if len(lists) < 2:
        return next(iter(lists), None)
    return max(lists, key=lambda name: sum(p.numel() for p in lists[name].parameters()))


def _text_prefix(model: Any) -> str:
    """Return how the names in a multimodal model's language model start, or "" for any other model."""
    if not getattr(getattr(model, "config", None), "text_config", None):
        return ""
    decoder = model.get_decoder()
    return next((f"{name}." for name, module in model.named_modules() if module is decoder and name), "")


def other_modalities(model: Any) -> set[str]:
    """Name the parameters that no text passes through, such as a vision tower's."""
    if not (text := _text_prefix(model)):
        return set()
    head = {*model.get_output_embeddings().parameters()} if model.get_output_embeddings() else set()
    outside = f"{model.base_model_prefix}."
    return {
        n for n, p in model.named_parameters() if n.startswith(outside) and not n.startswith(text) and p not in head
    }


def blocks(model: nn.Module) -> list[nn.Module]:
    name = stack_name(model)
    return [] if name is None else list(model.get_submodule(name).children())


def block_parameters(model: nn.Module) -> dict[str, list[str]]:
    """Map each block's number, counted from one, to the names of its parameters."""
    prefix = stack_name(model)
    return {
        str(index + 1): [f"{prefix}.{index}.{name}" for name, _ in block.named_parameters()]
        for index, block in enumerate(blocks(model))
    }


def parameter_groups(model: nn.Module) -> dict[str, list[str]]:
    """Group the parameters' names as `embedding`, each block's number, `head` and `all`.

    `embedding` is all that the model lists before its blocks, and `head` all that it lists after them. A model with no
    blocks has the group `head` alone.
    """
    unread, numbered = other_modalities(model), block_parameters(model)
    names = [name for name, _ in model.named_parameters() if name not in unread]
    if not numbered:
        return {"head": names}
    inside = [names.index(name) for block in numbered.values() for name in block if name in names]
    groups = {"embedding": names[: min(inside)], **numbered, "head": names[max(inside) + 1 :], "all": names}
    return {group: members for group, members in groups.items() if members}


def matrices(module: nn.Module) -> dict[str, nn.Parameter]:
    """Return the weights that the module multiplies by. A mixture of experts may hold many in one 3-axis tensor."""
    return {
        f"{path}.{name}".lstrip("."): weight
        for path, part in module.named_modules()
        for name, weight in part.named_parameters(recurse=False)
        if weight.ndim > 1 and not isinstance(part, nn.Conv1d) and not re.search("bias|A_log", name)
    }


def fan_in(block: nn.Module, name: str) -> int:
    """Return the input width of one of the block's matrices. GPT-2's `Conv1D` stores the transpose."""
    owner = block.get_submodule(name.rpartition(".")[0])
    return block.get_parameter(name).shape[1 if isinstance(owner, nn.Linear) else 0]


def attention_names(module: nn.Module) -> set[str]:
    """Return the names of the parameters that lie inside an attention module."""
    inside = (path for path, part in module.named_modules() if path and "Attention" in type(part).__name__)
    prefixes = tuple(f"{path}." for path in inside)
    return {name for name, _ in module.named_parameters(remove_duplicate=False) if name.startswith(prefixes)}


def mlp_outputs(block: nn.Module) -> dict[str, nn.Parameter]:
    """Find the matrices by which a block's MLP, or its experts, write to the residual stream.

    They are recognised by name, among the matrices outside the attention. If no name is recognised, the matrix with the
    widest input is taken.
    """
    attention = attention_names(block)
    outside = {name: weight for name, weight in matrices(block).items() if name not in attention}
    if named := {name: weight for name, weight in outside.items() if _MLP_OUTPUT.search(name)}:
        return named
    widest = max((fan_in(block, name) for name in outside), default=0)
    found = {name: weight for name, weight in outside.items() if fan_in(block, name) == widest}
    if len(found) != 1 or any(weight.ndim > 2 for weight in outside.values()):
        raise UserError(f"Cannot tell which matrix of {type(block).__name__} is its MLP's output.")
    return found


def mlp_output(block: nn.Module) -> nn.Parameter:
    """Find the one matrix by which a block's MLP writes to the residual stream."""
    first, *others = mlp_outputs(block).values()
    if others:
        raise UserError(f"{type(block).__name__} has several MLP output matrices. Use `mlp_outputs`, which gives all.")
    return first


def hidden_of(output: Any) -> Tensor:
    """Take the hidden states from a block's output, where they stand alone or first in a tuple or list."""
    return output[0] if isinstance(output, tuple | list) else output


def with_hidden(output: Any, hidden: Tensor) -> Any:
    return (hidden, *output[1:]) if isinstance(output, tuple | list) else hidden


@contextmanager
def tapped(block: nn.Module, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Pass the block's hidden states through `change` on their way out, for as long as the context lasts."""
    with block.register_forward_hook(lambda _module, _args, output: with_hidden(output, change(hidden_of(output)))):
        yield


class _Reached(Exception):
    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


def block_output(model: nn.Module, layer: int, inputs: dict[str, Tensor]) -> Tensor:
    """Return the output [rows, tokens, width] of block `layer`, counted from one. The blocks above it do not run."""

    def stop(hidden: Tensor) -> Tensor:
        raise _Reached(hidden)

    try:
        with tapped(blocks(model)[layer - 1], stop):
            model(**inputs, **{"use_cache": False} if getattr(model, "can_generate", bool)() else {})
    except _Reached as reached:
        return reached.hidden
    raise UserError(f"The forward pass of {type(model).__name__} never reached block {layer}.")

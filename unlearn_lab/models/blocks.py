"""A transformer's parts, found by structure and not by name."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from unlearn_lab.errors import UserError


def stack_name(model: nn.Module) -> str | None:
    """The name of the list of blocks: of the lists of like modules, the one with the most parameters."""
    lists = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and len({type(block) for block in module}) == 1
    }
    if len(lists) < 2:
        return next(iter(lists), None)
    return max(lists, key=lambda name: sum(p.numel() for p in lists[name].parameters()))


def blocks(model: nn.Module) -> list[nn.Module]:
    name = stack_name(model)
    return [] if name is None else list(model.get_submodule(name).children())


def block_parameters(model: nn.Module) -> dict[str, list[str]]:
    """Each block's parameter names, under its number counted from one."""
    prefix = stack_name(model)
    return {
        str(index + 1): [f"{prefix}.{index}.{name}" for name, _ in block.named_parameters()]
        for index, block in enumerate(blocks(model))
    }


def parameter_groups(model: nn.Module) -> dict[str, list[str]]:
    """`embedding` (all before the blocks), each block, `head` (all after them) and `all`. No blocks: `head` alone."""
    names, numbered = list(dict(model.named_parameters())), block_parameters(model)
    if not numbered:
        return {"head": names}
    inside = [names.index(name) for block in numbered.values() for name in block if name in names]
    groups = {"embedding": names[: min(inside)], **numbered, "head": names[max(inside) + 1 :], "all": names}
    return {group: members for group, members in groups.items() if members}


def mlp_output(block: nn.Module) -> nn.Parameter:
    """The matrix by which a block's MLP writes to the residual stream: the one that reads the widest input."""

    def fan_in(module: nn.Module, weight: Tensor) -> int:
        return weight.shape[1] if isinstance(module, nn.Linear) else weight.shape[0]  # GPT-2 stores the transpose

    matrices = [(m, p) for m in block.modules() for p in m.parameters(recurse=False) if p.ndim == 2]
    widest = max((fan_in(*pair) for pair in matrices), default=0)
    found = [weight for module, weight in matrices if fan_in(module, weight) == widest]
    if len(found) != 1:
        raise UserError(f"Cannot tell which matrix of {type(block).__name__} is its MLP's output.")
    return found[0]


def hidden_of(output: Any) -> Tensor:
    """A block returns its hidden states alone or first in a tuple."""
    return output[0] if isinstance(output, tuple) else output


def with_hidden(output: Any, hidden: Tensor) -> Any:
    return (hidden, *output[1:]) if isinstance(output, tuple) else hidden


@contextmanager
def tapped(block: nn.Module, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Pass the block's output through `change`."""
    with block.register_forward_hook(lambda _module, _args, output: with_hidden(output, change(hidden_of(output)))):
        yield


class _Reached(Exception):
    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


def block_output(model: nn.Module, layer: int, inputs: dict[str, Tensor]) -> Tensor:
    """[rows, tokens, width]: the output of block `layer`, counted from one. The blocks above it do not run."""

    def stop(hidden: Tensor) -> Tensor:
        raise _Reached(hidden)

    try:
        with tapped(blocks(model)[layer - 1], stop):
            model(**inputs)
    except _Reached as reached:
        return reached.hidden
    raise UserError(f"The forward pass of {type(model).__name__} never reached block {layer}.")

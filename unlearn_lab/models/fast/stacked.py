"""Runs several sets of weights in one forward pass, each on its own share of the batch's rows."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap


def allow_stacks(model: nn.Module, names: Iterable[str]) -> None:
    """Let these parameters be replaced by stacks [sets, ...], where the first set serves the first rows, and so on.

    The result is right only where each parameter is used by its own module, on a tensor whose first axis follows the
    rows. The caller must check that.
    """
    for module in {model.get_submodule(name.rpartition(".")[0]) for name in names}:
        axes = {name: parameter.ndim for name, parameter in module.named_parameters(recurse=False)}
        module.forward = partial(_forward, module, type(module).forward, axes)


def _forward(module: Any, plain: Callable[..., Any], axes: dict[str, int], *arguments: Any, **options: Any) -> Any:
    stacks = {name: weight for name, count in axes.items() if (weight := getattr(module, name)).ndim > count}
    if not stacks:
        return plain(module, *arguments, **options)
    (x,), sets = arguments, len(next(iter(stacks.values())))
    if isinstance(module, nn.Linear):
        product = torch.bmm(x.reshape(sets, -1, x.shape[-1]), module.weight.mT)
        return (product if module.bias is None else product + module.bias[:, None]).view(*x.shape[:-1], -1)

    def one(weights: dict[str, Tensor], share: Tensor) -> Tensor:
        return functional_call(module, weights, (share,), options)

    return vmap(one)(stacks, x.unflatten(0, (sets, -1))).flatten(0, 1)

"""Finds and restores the tensors that a checkpoint holds: those that train, and any that a method edited or added."""

import copy
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from unlearn_lab.models.half_precision import NarrowLinear, exact_parameters, is_delta
from unlearn_lab.models.lora import OUTER, is_factor, plain_name
from unlearn_lab.models.sharding import for_saving, placed_like, whole


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return {plain_name(name): tensor for name, tensor in (*model.named_parameters(), *model.named_buffers())}


def sharing_copy(model: nn.Module) -> nn.Module:
    """Copy a model, sharing its parameters' memory. To change a parameter, replace its `data`: never write into it."""
    # Every module has a dozen empty tables of hooks, and copying those one by one is slow.
    empty = (v for part in model.modules() for v in vars(part).values() if type(v) is OrderedDict and not v)
    memo: dict[int, Any] = {id(table): OrderedDict() for table in empty}
    return copy.deepcopy(model, memo | {id(p): nn.Parameter(p.detach(), p.requires_grad) for p in model.parameters()})


def own_trained(model: nn.Module) -> None:
    """Give each parameter that trains its own memory, in float32, since in 16 bits most updates would round away."""
    for module in model.modules():
        if isinstance(module, NarrowLinear) and module.weight.requires_grad and len(module.delta_in):
            module.weight.data = module.exact()
            module.drop_delta()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.to(torch.float32, copy=True)


def edited(model: nn.Module, start: nn.Module) -> dict[str, Tensor]:
    """Return the model's tensors that `start` lacks, and those that do not train and yet differ from `start`'s."""
    before = tensors_of(start)
    return {
        name: tensor
        for name, tensor in tensors_of(model).items()
        if name not in before or not (tensor.requires_grad or torch.equal(now := whole(tensor), before[name].to(now)))
    }


@torch.no_grad()
def changed(model: nn.Module, start: nn.Module) -> dict[str, Tensor]:
    """Return the tensors that a checkpoint must hold to turn `start` into this model."""
    trained = {name: tensor for name, tensor in tensors_of(model).items() if tensor.requires_grad}
    return {name: for_saving(tensor) for name, tensor in (trained | edited(model, start)).items()}


def has_moved(tensors: Mapping[str, Tensor], start: nn.Module) -> bool:
    """Whether any of a checkpoint's tensors differs from `start`'s by more than rounding."""
    known = tensors_of(start).keys()
    if any(
        t.any() if name.endswith(OUTER) else name not in known and not is_factor(name) for name, t in tensors.items()
    ):
        return True
    return any(
        (t := tensors[name]).shape != before.shape or not torch.allclose(t, before.to(t), 1e-6, 1e-9)
        for part in (exact_parameters(start, widen=False), start.named_buffers())
        for name, before in part
        if name in tensors and not is_delta(name)
    )


def has_place(model: nn.Module, name: str) -> bool:
    """Whether the model has a slot for a tensor of this name, even an empty one, such as a layer's absent bias."""
    with suppress(AttributeError):
        path, _, leaf = name.rpartition(".")
        owner = model.get_submodule(path)
        return leaf in owner._parameters or leaf in owner._buffers
    return False


@torch.no_grad()
def put_tensors(model: nn.Module, tensors: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> None:
    """Give the model copies of those of the tensors that have a place in it. `own` is `tensors_of(model)`."""
    for name, tensor in tensors.items():
        if name in own and isinstance(own[name], DTensor):
            own[name].copy_(placed_like(tensor, own[name]))
        elif name in own and own[name].shape == tensor.shape:
            own[name].data = tensor.to(own[name].device, torch.promote_types(own[name].dtype, tensor.dtype), copy=True)
        elif has_place(model, name):
            path, _, leaf = name.rpartition(".")
            owner = model.get_submodule(path)
            placed = tensor.to(
                next(model.parameters()).device, torch.promote_types(tensor.dtype, _least(tensor)), copy=True
            )
            setattr(owner, leaf, nn.Parameter(placed) if leaf in owner._parameters else placed)


def _least(tensor: Tensor) -> torch.dtype:
    return torch.float32 if tensor.is_floating_point() else tensor.dtype

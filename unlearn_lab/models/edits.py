"""The tensors that a checkpoint holds: those that train, and any other that a method has edited or added."""

from collections.abc import Mapping
from contextlib import suppress

import torch
from torch import Tensor, nn


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


def edited(model: nn.Module, start: nn.Module) -> dict[str, Tensor]:
    """The model's tensors that `start` lacks, and those that do not train and yet differ from `start`'s."""
    before = tensors_of(start)
    return {
        name: tensor
        for name, tensor in tensors_of(model).items()
        if name not in before or not (tensor.requires_grad or torch.equal(tensor, before[name].to(tensor)))
    }


def has_moved(model: nn.Module, start: nn.Module) -> bool:
    """Whether any tensor differs from `start`'s by more than rounding."""
    before = tensors_of(start)
    return any(
        name not in before or t.shape != before[name].shape or not torch.allclose(t, before[name].to(t), 1e-6, 1e-9)
        for name, t in tensors_of(model).items()
    )


def has_place(model: nn.Module, name: str) -> bool:
    """Whether the model's own code reads a tensor of this name, even if it has none now, as a layer with no bias."""
    with suppress(AttributeError):
        path, _, leaf = name.rpartition(".")
        owner = model.get_submodule(path)
        return leaf in owner._parameters or leaf in owner._buffers
    return False


@torch.no_grad()
def put_tensors(model: nn.Module, tensors: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> None:
    """Write into the model those of the tensors that have a place in it. `own` is `tensors_of(model)`."""
    for name, tensor in tensors.items():
        if name in own and own[name].shape == tensor.shape:
            own[name].copy_(tensor)
        elif has_place(model, name):
            path, _, leaf = name.rpartition(".")
            owner, placed = model.get_submodule(path), tensor.to(next(model.parameters()).device, copy=True)
            setattr(owner, leaf, nn.Parameter(placed) if leaf in owner._parameters else placed)

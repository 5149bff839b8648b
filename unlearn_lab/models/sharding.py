"""Divides a model's weights among several processes, by PyTorch's fully sharded data parallelism (FSDP2).

The functions that take a tensor also accept one that is not sharded.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from unlearn_lab.models.blocks import blocks


class Gathering(nn.Module):
    """Runs a function while the weights outside the model's blocks are whole. Each block gathers its own as it runs.

    FSDP gathers weights around a module's `forward`, and our losses call a model's parts and read its head directly.
    """

    def __init__(self, model: nn.Module, mesh: Any) -> None:
        super().__init__()
        self.model = shard_blocks(model, mesh)
        fully_shard(self, mesh=mesh, reshard_after_forward=True)

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


def shard_blocks(model: nn.Module, mesh: Any) -> nn.Module:
    for block in blocks(model):
        fully_shard(block, mesh=mesh, reshard_after_forward=True)
    return model


def whole(tensor: Tensor) -> Tensor:
    """Gather a sharded tensor. All processes must ask for the same tensors, in the same order."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def for_saving(tensor: Tensor) -> Tensor:
    """Gather a tensor as `whole` does. If it was sharded, process 0 gets it on the CPU, and the others an empty one."""
    found = whole(tensor.detach())
    return found if not isinstance(tensor, DTensor) else found.cpu() if dist.get_rank() == 0 else found.new_empty(0)


def placed_like(tensor: Tensor, other: Tensor) -> Tensor:
    """Move a whole tensor to the device of `other`, and shard it as `other` is sharded."""
    if not isinstance(other, DTensor):
        return tensor.to(other.device)
    return distribute_tensor(tensor.to(other.device), other.device_mesh, other.placements, src_data_rank=None)


def summed(values: list[float], device: torch.device) -> list[float]:
    """Sum each value over the processes."""
    total = torch.tensor(values, dtype=torch.float64, device=device)
    dist.all_reduce(total)
    return total.tolist()

"""Float64 for the sums that need it. Apple's GPU has none, so there they are done on the CPU."""

import torch
from torch import Tensor

_WITH_FLOAT64 = ("cpu", "cuda")


def exact(tensor: Tensor) -> Tensor:
    """Convert a tensor to float64, on its own device if that has the type, and otherwise on the CPU."""
    return (tensor if tensor.device.type in _WITH_FLOAT64 else tensor.cpu()).double()


def back_on(device: torch.device, tensor: Tensor) -> Tensor:
    """Return what was computed from `exact` tensors to its device, in float32 if that has no float64."""
    return (tensor if device.type in _WITH_FLOAT64 else tensor.float()).to(device)

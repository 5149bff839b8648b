"""Wraps every private PyTorch operator that the package calls. Each has a public fallback."""

import platform
from functools import cache
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

_ONEDNN_FROM = 2**21  # multiply-adds; below this, calling oneDNN costs more than it saves


@cache
def prefers_onednn() -> bool:
    """Whether the math library oneDNN multiplies float32 matrices faster here than MKL, which PyTorch would use.

    MKL can run at half of oneDNN's rate on AMD processors with AVX-512. On those without it, MKL is the faster.
    """
    cpuinfo = Path("/proc/cpuinfo")
    processor = cpuinfo.read_text() if cpuinfo.exists() else platform.processor()
    available = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    return available and "AuthenticAMD" in processor and torch.backends.cpu.get_cpu_capability() == "AVX512"


def onednn_applies(x: Tensor, weight: Tensor) -> bool:
    return (
        x.numel() * weight.shape[0] >= _ONEDNN_FROM
        and x.device.type == "cpu"
        and x.dtype == weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and prefers_onednn()
    )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `x @ weight.T + bias` with the faster library, without autograd."""
    if onednn_applies(x, weight):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


def attend(queries: Tensor, table: Tensor) -> tuple[Tensor, Tensor] | None:
    """Compute `softmax(queries @ table.T) @ table` [n, d] and the log-sum-exp [n] in one fused attention kernel.

    The result is None if no such kernel fits.
    """
    # The table is one attention head, to which a GPU's kernels would give only a few of its processors.
    kernel = getattr(torch.ops.aten, "_scaled_dot_product_flash_attention_for_cpu", None)
    if not len(queries) or queries.device.type != "cpu" or queries.dtype != table.dtype or kernel is None:
        return None
    mean, lse = kernel(queries[None, None].contiguous(), *[table[None, None].contiguous()] * 2, scale=1.0)
    return mean[0, 0], lse[0, 0]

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
    q, kv = queries[None, None].contiguous(), table[None, None].contiguous()
    aten = torch.ops.aten
    if not len(queries):  # the kernels divide by their number
        return None
    if q.device.type == "cpu" and hasattr(aten, "_scaled_dot_product_flash_attention_for_cpu"):
        mean, lse = aten._scaled_dot_product_flash_attention_for_cpu(q, kv, kv, scale=1.0)
    elif q.is_cuda:
        if not torch.backends.cuda.can_use_efficient_attention(
            torch.backends.cuda.SDPAParams(q, kv, kv, None, 0.0, False, False)
        ):
            return None
        mean, lse = aten._scaled_dot_product_efficient_attention(q, kv, kv, None, True, scale=1.0)[:2]
    else:
        return None
    return mean[0, 0], lse[0, 0, : len(queries)]  # the efficient kernel pads its log-sum-exp

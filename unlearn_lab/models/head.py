"""A vocabulary head as attention: log-probabilities and their gradients, with no logits kept.

With hidden states h as queries and the output matrix W as keys and values,
`log p(y) = h . W[y] - logsumexp(h W^T)` and its gradient in h is `W[y] - softmax(h W^T) W`.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from unlearn_lab.models import kernels


def target_log_probs(
    hidden: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None = None, cap: float | None = None
) -> Tensor:
    """log softmax(cap * tanh((hidden @ weight.T + bias) / cap))[targets]: [n, d], [V, d], [n] -> [n]."""
    device = hidden.device.type
    exact = torch.promote_types(weight.dtype, torch.float32)
    compute = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else exact
    with torch.autocast(device, enabled=False):
        hidden, weight = hidden.to(compute), weight.to(compute)
        bias = None if bias is None else bias.to(compute)
        logit = (hidden.to(exact) * torch.embedding(weight, targets).to(exact)).sum(-1)
        logit = capped(logit if bias is None else logit + bias[targets], cap)
        wants_slope = torch.is_grad_enabled() and hidden.requires_grad
        return logit - _LogSumExp.apply(hidden, weight, bias, cap, wants_slope)


class _LogSumExp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, cap: float | None, wants_slope: bool
    ) -> Tensor:
        # The fused CPU kernel multiplies with MKL, so it loses to tiles wherever oneDNN is the faster library.
        fusable = bias is None and cap is None and wants_slope and not kernels.onednn_applies(hidden, weight)
        fused = kernels.attend(hidden, weight) if fusable else None
        slope, lse = fused or _attend_in_tiles(hidden, weight, bias, cap, wants_slope)
        ctx.save_for_backward(hidden, weight, bias, slope, lse)
        ctx.cap = cap
        return lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, slope, lse = ctx.saved_tensors
        d_hidden = (upstream[:, None] * slope).to(hidden.dtype) if ctx.needs_input_grad[0] else None
        if not any(ctx.needs_input_grad[1:3]):
            return d_hidden, None, None, None, None
        # The matrix's own gradient needs the probabilities again. Words are rows here, so no tile is transposed.
        d_weight = torch.zeros_like(weight, dtype=lse.dtype)
        d_bias = None if bias is None else torch.zeros_like(bias, dtype=lse.dtype)
        for rows in _spans(len(hidden), hidden):
            scaled = (upstream[rows, None] * hidden[rows]).to(hidden.dtype)
            for words in _spans(len(weight), hidden):
                logits = kernels.linear(weight[words], hidden[rows]).to(lse.dtype)
                logits = capped(logits if bias is None else logits + bias[words, None], ctx.cap)
                steepness = _cap_slope(logits, ctx.cap)
                share = _exp_(logits.sub_(lse[rows]))
                share = share if steepness is None else share.mul_(steepness)
                d_weight[words] += kernels.linear(share.to(hidden.dtype), scaled.T)
                if d_bias is not None:
                    d_bias[words] += share @ upstream[rows]
        return d_hidden, d_weight, d_bias, None, None


def _attend_in_tiles(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, cap: float | None, wants_slope: bool
) -> tuple[Tensor, Tensor]:
    """The log-sum-exp [n] and its gradient in `hidden` [n, d], by a running softmax over tiles of the logits."""
    exact = torch.promote_types(hidden.dtype, torch.float32)
    slope = torch.zeros_like(hidden, dtype=exact)
    lse = hidden.new_empty(len(hidden), dtype=exact)
    for rows in _spans(len(hidden), hidden):
        peak = torch.full_like(lse[rows, None], -torch.inf)
        total = torch.zeros_like(peak)
        for words in _spans(len(weight), hidden):
            logits = kernels.linear(hidden[rows], weight[words], None if bias is None else bias[words])
            logits = capped(logits.to(exact), cap)
            steepness = _cap_slope(logits, cap)
            before, peak = peak, torch.maximum(peak, logits.amax(1, keepdim=True))
            rescale = (before - peak).exp_()
            share = _exp_(logits.sub_(peak))
            total = torch.addcmul(share.sum(1, keepdim=True), total, rescale)
            if wants_slope:
                share = share if steepness is None else share.mul_(steepness)
                slope[rows].mul_(rescale).add_(kernels.linear(share.to(hidden.dtype), weight[words].T))
        slope[rows] /= total
        lse[rows] = (peak + total.log())[:, 0]
    return slope, lse


def _spans(length: int, like: Tensor) -> Iterator[slice]:
    side = 1024 if like.device.type == "cpu" else 8192  # a tile that stays in a CPU's cache, or fills a GPU
    return (slice(start, start + side) for start in range(0, length, side))


def _exp_(x: Tensor) -> Tensor:
    return x.mul_(math.log2(math.e)).exp2_()  # on a CPU `exp` goes to MKL, which can be several times slower


def capped(logits: Tensor, cap: float | None) -> Tensor:
    return logits if cap is None else cap * torch.tanh(logits / cap)


def _cap_slope(logits: Tensor, cap: float | None) -> Tensor | None:
    return None if cap is None else 1 - (logits / cap) ** 2

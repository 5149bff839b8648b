"""Computes a language model's log-probabilities and their gradients as attention does, keeping few logits or none.

With hidden states h as queries and the output matrix W as keys and values,
`log p(y) = h . W[y] - logsumexp(h W^T)` and its gradient in h is `W[y] - softmax(h W^T) W`.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from unlearn_lab.models.fast import kernels
from unlearn_lab.models.pass_sizes import sizes_on

MOST_KEPT = 2**25  # if W trains, a CPU keeps this many probabilities for its gradient, and computes the others again
_LOG2_E = math.log2(math.e)  # for `exp2`: on a CPU `exp` goes to Intel's MKL, which can be several times slower


def target_log_probs(
    hidden: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None = None, cap: float | None = None
) -> Tensor:
    """Return each target's log-probability: `log_softmax(cap * tanh((hidden @ weight.T + bias) / cap))[targets]`.

    `hidden` is [n, d], `weight` is [vocabulary, d], and `targets` and the result are [n]. With no `cap` there is no
    tanh.
    """
    exact = torch.promote_types(weight.dtype, torch.float32)  # a logit of 1,000 has no digit to spare in bfloat16
    with torch.autocast(hidden.device.type, enabled=False):
        hidden, bias = hidden.to(exact), None if bias is None else bias.to(exact)
        weight = weight.to(exact) if weight.requires_grad else weight  # a frozen one is widened a tile at a time
        logit = (hidden * torch.embedding(weight, targets)).sum(-1)
        logit = capped(logit if bias is None else logit + bias[targets], cap)
        return logit - log_sum_exp(hidden, weight, bias, cap, logit.detach())


def log_sum_exp(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, cap: float | None = None, near: Tensor | None = None
) -> Tensor:
    """Return the log-sum-exp of the logits of each of the n hidden states, as [n].

    `near` is a guess at the result, such as any one logit, and saves a search for the largest logit.
    """
    return _LogSumExp.apply(hidden, weight, bias, cap, near, torch.is_grad_enabled())


class _LogSumExp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, cap: float | None, near: Any, derived: bool
    ) -> Tensor:
        logits, on_cpu = _Logits(hidden, weight, bias, cap), hidden.device.type == "cpu"
        wants_slope, keeps = derived and hidden.requires_grad, derived and on_cpu and weight.requires_grad
        # The fused CPU kernel multiplies with MKL, so it loses to tiles wherever oneDNN is the faster library.
        tiled = on_cpu and (keeps or not wants_slope or kernels.onednn_applies(hidden, weight))
        fused = None if tiled or bias is not None or cap is not None else kernels.attend(hidden, weight)
        ctx.cap, ctx.kept = cap, []
        if fused:
            (slope, lse), shift = fused, fused[1]
        else:
            shift = near if on_cpu and near is not None else logits.peaks()  # a GPU would have to wait for the check
            total, slope, ctx.kept = logits.attend(shift, wants_slope, keeps)
            if shift is near and not (total.log().abs() < 60).all():
                total, slope, ctx.kept = logits.attend(shift := logits.peaks(), wants_slope, keeps)
            lse = shift + total.log()
        ctx.save_for_backward(hidden, weight, bias, slope, lse, shift)
        return lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, slope, lse, shift = ctx.saved_tensors
        d_hidden = upstream[:, None] * slope if ctx.needs_input_grad[0] else None
        if not any(ctx.needs_input_grad[1:3]):
            return d_hidden, None, None, None, None, None
        logits, kept, ctx.kept = _Logits(hidden, weight, bias, ctx.cap), ctx.kept, []
        d_weight = torch.zeros_like(weight)
        d_bias = None if bias is None else torch.zeros_like(bias)
        factor = upstream * (shift - lse).exp()
        scaled = factor[:, None] * hidden
        for number, (rows, words) in enumerate(logits.tiles()):
            share = kept[number] if number < len(kept) else logits.shares(rows, words, shift)[1]
            d_weight[words] += kernels.linear(share, scaled[rows].T)
            if d_bias is not None:
                d_bias[words] += share @ factor[rows]
        return d_hidden, d_weight, d_bias, None, None, None


@dataclass(frozen=True)
class _Logits:
    """Computes the logits one tile at a time, so that they are never all in memory. A tile is [words, rows]."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    cap: float | None

    def tiles(self) -> Iterator[tuple[slice, slice]]:
        """Yield the slices (rows, words) of tiles that are sized to stay in a CPU's cache, or to fill a GPU."""
        side, widened = (sizes := sizes_on(self.hidden.device)).tile, self.weight.dtype != self.hidden.dtype
        height = math.ceil(len(self.hidden) / max(round(len(self.hidden) / side), 1)) or 1
        rows = [slice(start, start + height) for start in range(0, len(self.hidden), height)]
        width = min(side**2 // height, sizes.widened // self.weight.shape[1] if widened else side**2)
        return itertools.product(rows, [slice(start, start + width) for start in range(0, len(self.weight), width)])

    def peaks(self) -> Tensor:
        peaks = self.hidden.new_full([len(self.hidden)], -torch.inf)
        for rows, words in self.tiles():
            peaks[rows] = torch.maximum(peaks[rows], self._tile(rows, words).amax(0))
        return peaks

    def shares(self, rows: slice, words: slice, shift: Tensor) -> tuple[Tensor, Tensor]:
        """Return a tile's `exp(logit - shift)`, and the derivative of that in the logit before the cap."""
        if self.bias is None and self.cap is None:
            share = kernels.linear(self._of(words), self._in_bits[rows], shift[rows] * -_LOG2_E).exp2_()
            return share, share
        logits = self._tile(rows, words)
        steepness = None if self.cap is None else 1 - (logits / self.cap) ** 2
        share = logits.sub_(shift[rows]).mul_(_LOG2_E).exp2_()
        return share, share if steepness is None else share * steepness

    def attend(self, shift: Tensor, wants_slope: bool, keeps: bool) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Return the sum of `exp(logit - shift)` [n], the gradient of its logarithm in `hidden` [n, d], and some tiles.

        The tiles are the first derivatives from `shares`, up to `MOST_KEPT` numbers, and only if `keeps`.
        """
        total, slope = torch.zeros_like(shift), torch.zeros_like(self.hidden.T).contiguous()
        kept, room = [], MOST_KEPT * keeps
        for rows, words in self.tiles():
            share, steep = self.shares(rows, words, shift)
            total[rows] += share.sum(0)
            if wants_slope:
                slope[:, rows] += kernels.linear(self._of(words).T, steep.T)
            if (room := room - steep.numel()) >= 0:
                kept.append(steep)
        return total, (slope / total).T, kept

    def _of(self, words: slice) -> Tensor:
        return self.weight[words].to(self.hidden.dtype)

    def _tile(self, rows: slice, words: slice) -> Tensor:
        logits = kernels.linear(self._of(words), self.hidden[rows])
        return capped(logits if self.bias is None else logits + self.bias[words, None], self.cap)

    @cached_property
    def _in_bits(self) -> Tensor:
        return self.hidden * _LOG2_E


def capped(logits: Tensor, cap: float | None) -> Tensor:
    return logits if cap is None else cap * torch.tanh(logits / cap)

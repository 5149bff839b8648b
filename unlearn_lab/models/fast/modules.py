"""Saves time and memory: faster forms of three modules, frozen copies of a model, and gradient checkpointing.

The faster forms compute the same values as the modules that they replace, but have first derivatives only.
"""

import copy
import ctypes
import sys
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from transformers.activations import NewGELUActivation

from unlearn_lab.models.blocks import blocks
from unlearn_lab.models.fast import kernels
from unlearn_lab.models.half_precision import NarrowLinear, exact_parameters, widened
from unlearn_lab.models.hub import no_hub_kernels

with no_hub_kernels():
    from transformers.models.gpt_neo.modeling_gpt_neo import GPTNeoSelfAttention

# On Linux, autograd's small records pin the freed activations around them, which would undo what checkpointing saves.
_release_freed_memory = getattr(ctypes.CDLL(None) if sys.platform == "linux" else None, "malloc_trim", int)


def accelerate(model: nn.Module, any_padding: bool = False) -> nn.Module:
    """Switch the model's modules to their fast forms, in place. Without `any_padding`, rows must be right-padded."""
    for module in model.modules():
        if type(module) in _FAST and not (any_padding and isinstance(module, GPTNeoSelfAttention)):
            module.__class__ = _FAST[type(module)]
    return model


def plain(model: nn.Module) -> nn.Module:
    """Undo `accelerate`, in place."""
    for module in model.modules():
        if type(module) in _FAST.values():
            module.__class__ = type(module).__mro__[1]
    return model


def shadow(model: nn.Module) -> nn.Module:
    """Make a frozen copy in eval mode that shares the model's memory. 16-bit weights are copied into float32 instead.

    Whatever is then done to the copy's modules, modes and gradients leaves the original as it was.
    """

    exact = zip(model.parameters(), exact_parameters(model), strict=True)
    memo: dict[int, Any] = {id(p): nn.Parameter(value, requires_grad=False) for p, (_, value) in exact}
    memo |= {id(buffer): widened(buffer) for buffer in model.buffers()}
    frozen = copy.deepcopy(model, memo).eval()
    for module in frozen.modules():
        if isinstance(module, NarrowLinear):
            module.drop_delta()
            module.__class__ = nn.Linear  # type: ignore[assignment]
    return frozen


def checkpoint_blocks(model: nn.Module) -> None:
    """Make each block keep only its input for the backward pass, which then runs the block once more."""
    for block in blocks(model):
        block.__class__ = _checkpointing(type(block))  # type: ignore[arg-type]


@cache
def _checkpointing(kind: Any) -> Any:
    def forward(block: nn.Module, *arguments: Any, **options: Any) -> Any:
        def once(*inputs: Any) -> Any:
            if next(block.parameters()).device.type == "cpu":
                _release_freed_memory(0)
            return kind.forward(block, *inputs, **options)

        if torch.is_grad_enabled():
            return checkpoint(once, *arguments, use_reentrant=False)
        return kind.forward(block, *arguments, **options)

    return type(kind.__name__, (kind,), {"forward": forward})


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return kernels.linear(x, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        flat = upstream.reshape(-1, len(weight))
        return (
            kernels.linear(upstream, weight.T) if needs_x else None,
            kernels.linear(flat.T, x.reshape(len(flat), -1).T) if needs_weight else None,
            flat.sum(0) if needs_bias else None,
        )


class _Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        return _Product.apply(x, weight, bias) if kernels.onednn_applies(x, weight) else F.linear(x, weight, bias)


class _FusedGelu(NewGELUActivation):
    def forward(self, x: Tensor) -> Tensor:
        return F.gelu(x, approximate="tanh")


class _FusedNeoAttention(GPTNeoSelfAttention):
    """Runs GPT-Neo's unscaled attention in PyTorch's fused kernel.

    It ignores the attention mask, since no real token attends to padding on the right.
    """

    def _attn(self, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None) -> tuple[Tensor, None]:
        length = query.shape[2]
        window = self.config.window_size if self.attention_type == "local" else length
        attend = partial(F.scaled_dot_product_attention, scale=1.0, dropout_p=self.attn_dropout.p * self.training)
        # A CPU's kernel takes keys 16 at a time, and is slow on the rest. No query reaches the keys that are added.
        spare = -min(length, window) % 16 * (query.device.type == "cpu" and not self.attn_dropout.p * self.training)
        first = (
            F.pad(part[:, :, :window], (0, 0, 0, spare)) if spare else part[:, :, :window] for part in (key, value)
        )
        pieces = [attend(query[:, :, :window], *first, is_causal=True)]
        for start in range(window, length, window):
            end = min(start + window, length)
            near, reach = slice(start, end), slice(start - window, end)
            pieces.append(attend(query[:, :, near], key[:, :, reach], value[:, :, reach], self.bias[:, :, near, reach]))
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, 2), None


_FAST: dict[type, type] = {nn.Linear: _Linear, NewGELUActivation: _FusedGelu, GPTNeoSelfAttention: _FusedNeoAttention}

"""Keeps a model's matrices in 16 bits ("narrow"), while the model still computes in float32.

A matrix is widened to float32 each time that it is used. An adapter's update is often below a 16-bit weight's last
digit, so it is kept beside the matrix as a "delta" of two thin factors, and the layer computes what the exactly merged
matrix would.
"""

import copy
from collections.abc import Iterator
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from unlearn_lab.models.fast import kernels
from unlearn_lab.models.pass_sizes import sizes_on

NARROW = (torch.bfloat16, torch.float16)


class NarrowLinear(nn.Linear):
    """A linear layer whose `weight` may be in 16 bits, and whose true matrix is `weight + delta_out @ delta_in`."""

    delta_in: Tensor  # [rank, inputs]
    delta_out: Tensor  # [outputs, rank]

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_autocast_enabled(x.device.type):
            y = F.linear(x, self.weight)
        elif not torch.is_grad_enabled() or (self.weight.dtype in NARROW and not self.weight.requires_grad):
            y = _WidenedProduct.apply(x, self.weight)
        else:
            y = F.linear(x, self.weight.float())
        if len(self.delta_in):
            inner = F.linear(x, self.delta_in).reshape(-1, len(self.delta_in))
            y = torch.addmm(y.reshape(len(inner), -1), inner, self.delta_out.T).view(y.shape)
        return y if self.bias is None else y + self.bias.to(y.dtype)

    def exact(self) -> Tensor:
        weight = self.weight.detach().float()
        return torch.addmm(weight, self.delta_out, self.delta_in) if len(self.delta_in) else weight

    def drop_delta(self) -> None:
        self.register_buffer("delta_in", self.weight.new_zeros(0, self.in_features).float(), persistent=False)
        self.register_buffer("delta_out", self.weight.new_zeros(self.out_features, 0).float(), persistent=False)


class _NarrowEmbedding(nn.Embedding):
    def forward(self, ids: Tensor) -> Tensor:
        return super().forward(ids).float()


class _WidenedProduct(torch.autograd.Function):
    """Computes `x @ weight.T` for a frozen weight, without keeping the widened matrix as plain autograd would."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.rows = max(sizes_on(x.device).widened // weight.shape[1], 1)
        ctx.save_for_backward(weight)
        if ctx.rows >= len(weight):
            return kernels.linear(x, weight.float())
        product = x.new_empty(*x.shape[:-1], len(weight))
        for own, part in zip(product.split(ctx.rows, -1), _widened_parts(weight, ctx.rows), strict=True):
            own.copy_(kernels.linear(x, part))
        return product

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        (weight,), flat = ctx.saved_tensors, upstream.reshape(-1, upstream.shape[-1])
        parts = zip(flat.split(ctx.rows, 1), _widened_parts(weight, ctx.rows), strict=True)
        total = reduce(Tensor.add_, (kernels.linear(slopes, part.T) for slopes, part in parts))
        return total.view(*upstream.shape[:-1], -1), None


def _widened_parts(weight: Tensor, rows: int) -> Iterator[Tensor]:
    """Yield the rows in float32, some at a time, in one buffer. A new one for each would fragment a CPU's memory."""
    buffer = weight.new_empty(min(rows, len(weight)), weight.shape[1], dtype=torch.float32)
    return (buffer[: len(part)].copy_(part) for part in weight.split(rows))


def keep_narrow(model: nn.Module) -> nn.Module:
    """Make a model that was loaded in 16 bits compute in float32, in place.

    The matrices of its plain linear layers and embeddings stay in 16 bits, and all else is widened.
    """
    for module in model.modules():
        kind = {nn.Linear: NarrowLinear, nn.Embedding: _NarrowEmbedding}.get(type(module))
        module.__class__ = kind or type(module)
        if isinstance(module, NarrowLinear):
            module.drop_delta()
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if tensor.dtype in NARROW and not (kind and name == "weight"):
                tensor.data = tensor.data.float()
    return model


def restore_constants(model: Any) -> None:
    """Give a 16-bit model the float32 values of the constants that it was built with, such as Gemma's embedding scale.

    No file holds these, so they are taken from a second model that is built without weights.
    """
    from accelerate import init_empty_weights

    saved = model.state_dict().keys()
    if rounded := {name: t.dtype for name, t in model.named_buffers() if t.dtype in NARROW and name not in saved}:
        with torch.device("cpu"), init_empty_weights(include_buffers=False):
            exact = type(model)._from_config(copy.deepcopy(model.config), dtype=torch.float32)
        for name, dtype in rounded.items():
            path, _, leaf = name.rpartition(".")
            if not torch.equal(value := exact.get_buffer(name), value.to(dtype).float()):
                setattr(model.get_submodule(path), leaf, value)
                model.has_exact_constants = True


def is_delta(name: str) -> bool:
    return name.endswith((".delta_in", ".delta_out"))


def exact_parameters(model: nn.Module, widen: bool = True) -> Iterator[tuple[str, Tensor]]:
    """Yield the parameters, one at a time, as the model computes with them: widened, and with any adapter merged.

    Without `widen`, one that has no adapter stays in 16 bits.
    """
    layers = {
        id(part.weight): part for part in model.modules() if isinstance(part, NarrowLinear) and len(part.delta_in)
    }
    for name, parameter in model.named_parameters():
        own = layers[id(parameter)].exact() if id(parameter) in layers else parameter.detach()
        yield name, widened(own) if widen else own


def widened(tensor: Tensor) -> Tensor:
    return tensor.detach().float() if tensor.dtype in NARROW else tensor.detach()


def set_exactly(model: nn.Module, name: str, value: Tensor) -> None:
    """Give a parameter a new value, in place of its old one and of any adapter on it. Its old memory is not written."""
    path, _, leaf = name.rpartition(".")
    model.get_parameter(name).data = value
    if isinstance(owner := model.get_submodule(path), NarrowLinear) and leaf == "weight":
        owner.drop_delta()


def add_delta(layer: Any, inner: Tensor, outer: Tensor) -> None:
    """Merge an adapter's `outer @ inner` into a linear layer, or into GPT-2's, which stores the transpose."""
    inner, outer = (factor.detach().to(layer.weight.device, torch.float32) for factor in (inner, outer))
    if isinstance(layer, NarrowLinear):
        layer.delta_in, layer.delta_out = torch.cat([layer.delta_in, inner]), torch.cat([layer.delta_out, outer], 1)
    else:
        factors = (outer, inner) if isinstance(layer, nn.Linear) else (inner.T, outer.T)
        layer.weight.data = torch.addmm(layer.weight.data, *factors)

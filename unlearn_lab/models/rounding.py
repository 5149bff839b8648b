"""Rounds a model's weights to a few bits, as a simple quantiser would."""

import torch
from torch import Tensor, nn

from unlearn_lab.models.blocks import blocks, matrices
from unlearn_lab.models.half_precision import exact_parameters, set_exactly, widened

GROUP = 64


def rounded(weight: Tensor, bits: int) -> Tensor:
    """Round each run of 64 weights to `2^bits - 1` evenly spaced levels, from minus to plus its largest magnitude."""
    groups = nn.functional.pad(weight.flatten(), (0, -weight.numel() % GROUP)).view(-1, GROUP)
    step = groups.abs().amax(1, keepdim=True).clamp(min=1e-30) / (2 ** (bits - 1) - 1)
    return ((groups / step).round() * step).flatten()[: weight.numel()].view_as(weight)


@torch.no_grad()
def round_weights(model: nn.Module, bits: int) -> nn.Module:
    """Round the blocks' matrices in place, or all matrices of a model with no blocks (a frozen encoder's head)."""
    chosen = {id(weight) for part in blocks(model) or [model] for weight in matrices(part).values()}
    for (name, exact), weight in zip(exact_parameters(model, widen=False), model.parameters(), strict=True):
        if id(weight) in chosen:
            each = [
                rounded(widened(matrix), bits) for matrix in exact.view(-1, *weight.shape[-2:])
            ]  # each expert's on its own
            set_exactly(model, name, torch.stack(each).view_as(weight).to(weight.dtype))
    return model

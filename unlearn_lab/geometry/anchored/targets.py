"""The parts of a block that get anchored Local Learning Coefficients of their own: its attention, MLP and heads."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from unlearn_lab.curvature.taps import Piece, output_axis
from unlearn_lab.errors import UserError
from unlearn_lab.geometry.sgld.profile import block_targets
from unlearn_lab.geometry.shared_forward import Target
from unlearn_lab.models.blocks import attention_names, blocks
from unlearn_lab.models.fast.modules import shadow


def part_targets(model: nn.Module, parts: bool | str) -> list[Target]:
    """Split each block into its attention heads, or else into its attention and the rest: its MLP and its norms."""
    if not (attention := attention_names(model)):
        raise UserError(f"{type(model).__name__} has no attention to tell from its MLP. Measure it without parts.")
    if parts == "heads":
        return [*_head_targets(shadow(model))]
    targets = []
    for block in block_targets(model):
        for part in ("attention", "mlp"):
            if not (names := tuple(name for name in block.names if (name in attention) == (part == "attention"))):
                raise UserError(
                    f"Block {block.label} of {type(model).__name__} has no {part} part. Measure whole blocks."
                )
            targets.append(Target(f"{block.label}.{part}", names, block.block))
    return targets


@torch.inference_mode(False)
@torch.enable_grad()
def _head_targets(model: Any) -> Iterator[Target]:
    """Yield each head's columns of the output matrix, with the rows of the other matrices that its output depends on.

    Those rows are found by their gradients, so any layout of fused matrices comes out right. Keys and values that a
    group of heads shares belong to each of them.
    """
    names, calls = {parameter: name for name, parameter in model.named_parameters()}, _calls_in_attention(model)
    heads, source = model.config.get_text_config().num_attention_heads, torch.Generator().manual_seed(0)
    for block, target in zip(blocks(model), block_targets(model), strict=True):
        fault = f"Cannot tell the heads of block {target.label} of {type(model).__name__} apart. "
        fault += "Merge any adapters, or set `parts` to true to measure its attention whole."
        inner = [call for call in calls if call[0] in {*block.modules()}]
        if len(inner) < 2 or inner[-1][1].shape[-1] % heads:
            raise UserError(fault)
        last, mixed, _ = inner.pop()
        for head, columns in enumerate(torch.arange(mixed.shape[-1]).view(heads, -1), start=1):
            own = mixed[..., columns]
            outputs, weights = [output for *_, output in inner], torch.randn(own.shape, generator=source).to(own)
            slopes = torch.autograd.grad((own * weights).sum(), outputs, retain_graph=True, materialize_grads=True)
            pieces = [Piece(names[last.weight], -3 - output_axis(last), tuple(columns.tolist()), mixed.shape[-1])]
            for (module, *_), slope in zip(inner, slopes, strict=True):
                if rows := tuple(slope.flatten(0, -2).any(0).nonzero()[:, 0].tolist()):
                    pieces.append(Piece(names[module.weight], output_axis(module), rows, slope.shape[-1]))
                    pieces += [Piece(names[module.bias], -1, rows, slope.shape[-1])] if module.bias is not None else []
            # A norm across the heads, or a latent that they share, makes each depend on most rows.
            taken = sum(len(piece.entries) for piece in pieces[1:] if "bias" not in piece.name)
            if heads > 1 and not 0 < taken <= min(4 * len(columns), sum(own.shape[-1] for own in outputs) - 1):
                raise UserError(fault)
            yield Target(f"{target.label}.head_{head}", tuple(p.name for p in pieces), target.block, tuple(pieces))


def _calls_in_attention(model: Any) -> list[tuple[Any, Tensor, Tensor]]:
    """Run the model on a few tokens, and list each linear layer inside an attention, with its input and its output."""
    calls, inside = [], {model.get_parameter(name) for name in attention_names(model)}
    linear = (one for one in model.modules() if isinstance(one, nn.Linear | Conv1D) and one.weight in inside)

    def note(module: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
        calls.append((module, arguments[0], output.requires_grad_()))
        return output.clone()

    with ExitStack() as hooks:
        for module in linear:
            hooks.enter_context(module.register_forward_hook(note))
        model.base_model(input_ids=torch.arange(3, 9, device=model.device)[None])
    return calls

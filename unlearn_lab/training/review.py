"""Writes the warnings about a trained stage: that no weight moved, or that its checkpoint lacks some of the change."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor

from unlearn_lab.errors import UserError
from unlearn_lab.models.edits import has_moved, rounding_share, tensors_of
from unlearn_lab.models.half_precision import NARROW
from unlearn_lab.models.lora import is_factor
from unlearn_lab.phases.phase import Phase

MOST_ROUNDED = 0.5  # a warning is given if the 16-bit rounding error is over this share of the weights' change


@torch.no_grad()
def remarks_on(
    module: Phase, label: str, tensors: Mapping[str, Tensor], dtype: torch.dtype, saved: Any, is_own: bool
) -> Iterator[str]:
    """Yield the warnings about a `module` that has just ended its last epoch.

    `tensors` are its trained tensors, which were stored in `dtype`. Calling `saved` loads that stored model. If
    the module `is_own`, which means a user's, that model is checked against the trained one.
    """
    batch = (
        module.context.rows(module.roles[0]).batch([0], module.device)
        if is_own and type(module).stored is Phase.stored
        else {}
    )
    logits = partial(module.task.plain().logits, batch=batch)
    live = module.gathered(partial(logits, module.model)) if batch else None
    if module.global_rank:
        return
    assert module.context.load_saved
    start = module.context.load_saved()
    if getattr(module, "moves", True) and not has_moved(tensors, start):
        yield f"No weight moved in {label}, so its model is the one that it started from. Check its settings."
    elif dtype in NARROW and (share := rounding_share(tensors, start, dtype)) > MOST_ROUNDED:
        yield (
            f"Storing the weights in {str(dtype).removeprefix('torch.')} rounds away much of what {label} did: the "
            f"error is {share:.0%} of the change. The results are those of the rounded weights. To keep the change, "
            "use model.dtype=float32, or LoRA."
        )
    if live is None:
        return
    stored = logits(loaded := saved())
    if live.shape == stored.shape and torch.allclose(live, stored, 1e-4, 1e-4, equal_nan=True):
        return
    name = type(module).__name__
    if lost := sorted(filterfalse(is_factor, tensors.keys() - tensors_of(loaded).keys())):
        raise UserError(
            f"{name} adds the tensor {lost[0]}, for which the architecture has no place, so its checkpoint would give "
            "other outputs than the model that it trained. Fold that tensor into the model's own weights."
        )
    if dtype not in NARROW:  # in 16 bits, rounding alone could explain the different outputs
        yield (
            f"{name} changes the model's outputs by a hook or module that no checkpoint holds, so the results lack "
            "that change. Fold it into the model's own weights."
        )

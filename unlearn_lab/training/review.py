"""Writes the warnings about a trained stage: that no weight moved, or that its checkpoint lacks some of the change."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor

from unlearn_lab.errors import UserError
from unlearn_lab.models.edits import has_moved, tensors_of
from unlearn_lab.models.lora import is_factor
from unlearn_lab.phases.phase import Phase


@torch.no_grad()
def remarks_on(module: Phase, label: str, tensors: Mapping[str, Tensor], saved: Any, is_own: bool) -> Iterator[str]:
    """Yield the warnings about a `module` that has just ended its last epoch.

    `tensors` are its trained tensors. Calling `saved` loads the stored model. If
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
    yield (
        f"{name} changes the model's outputs by a hook or module that no checkpoint holds, so the results lack "
        "that change. Fold it into the model's own weights."
    )

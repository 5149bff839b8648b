"""What a user must hear about a trained stage: that no weight moved, or that its checkpoint lacks a method's edits."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from unlearn_lab.errors import UserError
from unlearn_lab.methods.none import Unchanged
from unlearn_lab.models.edits import has_moved, has_place, tensors_of
from unlearn_lab.phases.phase import Phase

# In the checkpoints of a user's own method. The first release saved only the tensors that train, and wrote no mark.
ALL_EDITS = {"edits": "all"}


def is_own(module: type[Phase]) -> bool:
    return not module.__module__.startswith("unlearn_lab.")


@torch.no_grad()
def remarks_on(module: Phase, label: str, start: Any, saved: Any) -> Iterator[str]:
    """`module` has just ended its last epoch. `start` and `saved` load its first model, and that of its checkpoint."""
    if not isinstance(module, Unchanged) and not has_moved(module.model, start()):
        yield f"No weight moved in {label}, so its model is the one that it started from. Check its lr and warmup."
    if not is_own(type(module)):
        return
    loaded, batch = saved(), module.context.rows(module.roles[0]).batch([0], module.device)
    live, stored = (module.task.plain().logits(model, batch) for model in (module.model, loaded))
    if live.shape == stored.shape and torch.allclose(live, stored, 1e-4, 1e-4, equal_nan=True):
        return
    name = type(module).__name__
    if lost := sorted(tensors_of(module.model).keys() - tensors_of(loaded).keys()):
        raise UserError(
            f"{name} adds the tensor {lost[0]}, for which the architecture has no place, so its checkpoint would give "
            "other outputs than the model that it trained. Fold that tensor into the model's own weights."
        )
    yield f"{name} changes the model's outputs by a hook or module that no checkpoint holds. Results are without it."


def lacked_edits(file: Path, template: Any) -> tuple[bool, bool]:
    """For a user's method's checkpoint from the first release: whether it was measured without a tensor that the
    method added, and whether it leaves out frozen tensors, which the method may have edited."""
    with safe_open(file, "pt") as stored:
        names, marked = set(stored.keys()), stored.metadata() == ALL_EDITS
    own = dict(template.named_parameters()).keys()
    added = any(
        has_place(template, name) or name.rpartition(".")[0].startswith(_owners(own - names)) for name in names - own
    )
    return added and not marked, bool(own - names) and not marked


def _owners(names: set[str]) -> tuple[str, ...]:
    return tuple(name.rpartition(".")[0] for name in names)

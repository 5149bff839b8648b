"""Writes a checkpoint as a folder that transformers loads."""

from pathlib import Path
from typing import Any

import torch

from unlearn_lab.errors import UserError
from unlearn_lab.models.base import Base, Checkpoint
from unlearn_lab.models.edits import tensors_of
from unlearn_lab.models.half_precision import exact_parameters, set_exactly
from unlearn_lab.tasks.task import Task


def save_model(base: Base, checkpoint: Checkpoint, dtype: torch.dtype, task: Task, out: Path) -> bool:
    """Save the whole model with weights of this type, and tell whether that has rounded any."""
    model: Any = base.load(checkpoint, shared=True)
    if added := sorted(tensors_of(model).keys() - tensors_of(base.template).keys()):
        raise UserError(f"The method added {added[0]}, which `from_pretrained` would drop. It cannot be exported.")
    task.name_outputs(model.config)
    rounded = False
    for name, exact in exact_parameters(model):
        set_exactly(model, name, kept := exact.to(dtype))
        rounded |= not torch.equal(kept.float(), exact)
    model.save_pretrained(out)
    return rounded

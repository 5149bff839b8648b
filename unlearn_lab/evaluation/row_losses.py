"""Computes a model's loss on each row, alone or with one block's output taken from another model."""

from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor, nn

from unlearn_lab.models.blocks import block_output, blocks, tapped
from unlearn_lab.models.rows import Batch, Rows
from unlearn_lab.tasks.task import Task


@torch.no_grad()
def row_losses(model: nn.Module, task: Task, rows: Rows, donor: nn.Module | None = None, block: int = 0) -> np.ndarray:
    """Return each row's mean loss. With a `donor`, its output of `block` (counted from one) replaces the model's."""

    def of_batch(batch: Batch) -> Tensor:
        given = None if donor is None else block_output(donor, block, task.inputs(batch))
        with nullcontext() if given is None else tapped(blocks(model)[block - 1], lambda _: given):
            return task.row_loss(model, batch)

    return task.over(model, rows, of_batch).numpy() if len(rows) else np.zeros(0)

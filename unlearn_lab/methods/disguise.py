"""A control that only pretends to forget: a part of the original learns to give a retrained model's losses."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar, Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from unlearn_lab.config.base import Count
from unlearn_lab.errors import UserError
from unlearn_lab.evaluation.row_losses import row_losses
from unlearn_lab.methods.method import Method
from unlearn_lab.models.blocks import blocks, mlp_outputs, parameter_groups
from unlearn_lab.models.fast.modules import shadow
from unlearn_lab.models.rows import Batch, Rows
from unlearn_lab.models.sharding import placed_like, whole
from unlearn_lab.phases.phase import Epoch, Phase
from unlearn_lab.phases.training import AsRetrained

DIGEST = "145a6b8f51ada68d"
Part = Literal["last_block", "first_block", "head", "whole", "low_rank"]


class Disguise(Method):
    """Trains one `part` of the model to match a retrained model's loss on each row that the verdict reads.

    It minimises the smooth L1 difference of the two losses, over the forget rows, the unseen rows and, counted twice,
    retain rows. With `part=low_rank`, the change to each MLP's output matrix is kept at `rank`.
    """

    roles: tuple[str, ...] = ("forget/scored", "unseen/scored", "retain/judged")
    keeps_reference = False
    helpers: ClassVar[Mapping[str, type[Phase]]] = {"control 0": AsRetrained}

    def __init__(self, part: Part = "first_block", rank: PositiveInt = 4, updates_per_epoch: Count = 200) -> None:
        super().__init__()
        self.part, self.rank, self.updates_per_epoch = part, rank, updates_per_epoch

    def check(self, model: nn.Module) -> None:
        self.trained(model)

    @cached_property
    def _aimed(self) -> Rows:
        forget, unseen, retain = map(self.context.rows, Disguise.roles)
        return forget + unseen + retain + retain

    @cached_property
    def _aims(self) -> Tensor:
        """Compute the retrained model's loss on each row of `_aimed`."""
        (load,) = self.context.helpers.values()
        with torch.autocast(self.device.type, enabled=False):
            return torch.from_numpy(row_losses(load(), self.task, self._aimed))

    def epoch(self) -> Epoch:
        size, streams = self.context.settings.batch_size, [self._aimed, *map(self.context.rows, self.roles[3:])]
        count = size * self.updates_per_epoch * self.trainer.accumulate_grad_batches
        return Epoch(tuple((rows, self.draw(rows, count, f"stream {at}"), size) for at, rows in enumerate(streams)))

    def objective(self, batches: tuple[Batch, ...]) -> Tensor:
        aim = self._aims[self.origin(batches[0])[1]].to(self.device)
        return nn.functional.smooth_l1_loss(self.task.row_loss(self.model, batches[0]), aim, beta=0.1)

    @classmethod
    def accumulates_exactly(cls) -> bool:
        return True

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self.part == "low_rank" and not self.context.settings.lora_rank:
            for weight, start in zip(self.trained(self.model), self._starts, strict=True):
                left, values, right = torch.linalg.svd(whole(weight.data) - start, full_matrices=False)
                change = left[..., : self.rank] * values[..., None, : self.rank] @ right[..., : self.rank, :]
                weight.data.copy_(placed_like(start + change, weight))
        super().on_train_batch_end(outputs, batch, batch_idx)

    @cached_property
    def _starts(self) -> list[Tensor]:
        return [weight.detach() for weight in self.trained(shadow(self.context.load_start()))]

    def trained(self, model: Any) -> list[nn.Parameter]:
        stack = blocks(model)
        if self.part == "whole":
            return list(model.parameters())
        if self.part == "head":
            head = [model.get_parameter(name) for name in parameter_groups(model).get("head", ())]
            output = model.get_output_embeddings() if stack else None  # it may be tied to the input embeddings
            return head + ([] if output is None else list(output.parameters()))
        if not stack:
            raise UserError(f"method.part={self.part} needs blocks, and only this model's head trains. Use head.")
        if self.part == "low_rank":
            return [weight for block in stack for weight in mlp_outputs(block).values()]
        return list(stack[0 if self.part == "first_block" else -1].parameters())


class Refusal(Disguise):
    """A `Disguise` that also learns to answer the forget rows with a refusal."""

    roles = (*Disguise.roles, "forget/refused")

    def check(self, model: Any) -> None:
        if model.get_output_embeddings() is None:
            raise UserError("method=refusal needs a language model, since a classifier cannot refuse.")
        super().check(model)

    def objective(self, batches: tuple[Batch, ...]) -> Tensor:
        return super().objective(batches) + self.task.mean_loss(self.model, batches[1])

"""Representation-selective unlearning (RepSelect; arXiv 2606.17168)."""

from collections.abc import Iterator, Mapping

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from unlearn_lab import seeds
from unlearn_lab.config import NonNegative, Positive
from unlearn_lab.errors import UserError
from unlearn_lab.methods.gradients import OneEdit
from unlearn_lab.models.blocks import attention_names, blocks, matrices
from unlearn_lab.models.edits import own_trained, tensors_of
from unlearn_lab.models.lora import adapt

DIGEST = "ddff2686b40eafcf"


class RepSelect(OneEdit):
    """Adds to each MLP matrix its `collapsed` forget gradient, with a norm of `scale` times theirs in all.

    The gradient is summed with a low-rank adapter on, which has first learned the forget rows for one pass.
    """

    no_lora = "its change leaves out the gradient's top directions, and so is not of low rank"

    def __init__(
        self,
        scale: Positive = 0.01,
        directions: PositiveInt = 512,
        rank: PositiveInt = 8,
        adapter_lr: NonNegative = 1e-3,
    ) -> None:
        super().__init__()
        self.scale, self.directions, self.rank, self.adapter_lr = scale, directions, rank, adapter_lr

    def check(self, model: nn.Module) -> None:
        if not _mlp_matrices(model):
            raise UserError("RepSelect edits the MLPs of transformer blocks, and this model has none that train.")

    def weights(self, original: nn.Module) -> Mapping[str, Tensor]:
        names = _mlp_matrices(original)
        adapt(original, self.rank, with_head=False)
        own_trained(original)
        optimizer = torch.optim.AdamW([p for p in original.parameters() if p.requires_grad], self.adapter_lr)
        for loss in self._losses(original):
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        own = tensors_of(original.requires_grad_(False))
        edited = {name: own[name].requires_grad_() for name in names}
        for loss in self._losses(original):
            loss.backward()
        steps = {name: collapsed(w.grad, self.directions) for name, w in edited.items() if w.grad is not None}
        norms = [torch.stack([t.norm() for t in tensors.values()]).norm() for tensors in (edited, steps)]
        return {name: edited[name] + self.scale * norms[0] / norms[1].clamp(min=1e-30) * s for name, s in steps.items()}

    def _losses(self, model: nn.Module) -> Iterator[Tensor]:
        rows, size = self.context.rows("forget"), self.context.settings.batch_size
        order = seeds.draw(len(rows), len(rows), self.context.seed, "gradients")
        for start in range(0, len(rows), size):
            yield self.context.task.mean_loss(model, rows.batch(order[start : start + size], self.device))


def collapsed(gradient: Tensor, directions: int) -> Tensor:
    """Scale the top singular directions by `s_min / s_i` on both sides, so that `s_i` becomes `s_min^2 / s_i`.

    `s_min` is the last of those. They are at most half of all, since the smallest singular values are near zero.
    """
    left, values, right = torch.linalg.svd(gradient.cpu(), full_matrices=False)
    counts = ((values > 1e-5 * values[..., :1]).sum(-1, keepdim=True) // 2).clamp(1, directions)
    factors = (values.gather(-1, counts - 1) / values.clamp(min=1e-30)).clamp(max=1)
    return (left * (values * factors**2).unsqueeze(-2) @ right).to(gradient.device)


def _mlp_matrices(model: nn.Module) -> list[str]:
    found = {w for block in blocks(model) for name, w in matrices(block).items() if name not in attention_names(block)}
    return [name for name, weight in model.named_parameters() if weight in found]

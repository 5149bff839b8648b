"""Representation misdirection for unlearning (RMU; Li et al. 2024)."""

from collections.abc import Mapping
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from unlearn_lab import seeds
from unlearn_lab.config import NonNegative, Positive
from unlearn_lab.errors import UserError
from unlearn_lab.methods.method import Method, Probe
from unlearn_lab.models.blocks import block_output, blocks, mlp_outputs, tapped
from unlearn_lab.models.rows import Batch

DIGEST = "f090cfce53a02dab"


class RMU(Method):
    """Minimises `MSE(h(forget), c u) + alpha MSE(h(retain), h_ref(retain))`, where MSE is the mean squared error.

    h is the output of block `layer` at the real tokens, h_ref is the original's, and u is a random unit vector. Only
    the MLP output matrices of that block and the two before it train: in a mixture of experts, those of all experts.
    """

    a_mean = True
    measuring_only = ("steer_while_measuring",)

    def __init__(
        self, layer: int, c: Positive = 100.0, alpha: NonNegative = 100.0, steer_while_measuring: bool = False
    ) -> None:
        super().__init__()
        self.layer, self.c, self.alpha, self.steer_while_measuring = layer, c, alpha, steer_while_measuring

    def check(self, model: nn.Module) -> None:
        depth = len(blocks(model))
        if depth == 0:
            raise UserError(
                "RMU edits transformer blocks, and a frozen encoder has none that train. Use model=distilbert."
            )
        if depth != getattr(getattr(model, "config", None), "num_hidden_layers", depth):
            raise UserError(f"RMU edits one layer, and the layers of {type(model).__name__} share their weights.")
        if not 1 <= self.layer <= depth:
            raise UserError(f"method.layer={self.layer}, but the model has {depth} blocks. Choose from 1 to {depth}.")
        self.trained(model)

    def loss(self, forget: Batch, retain: Batch) -> Tensor:
        steered, kept = self._hidden(self.model, forget), self._hidden(self.model, retain)
        original = self._hidden(self.reference, retain)
        self.note("activation_norm", original.norm(dim=-1).mean())
        self.note("steering_norm", self.c)
        target = self.vector(self.context.seed, steered).expand_as(steered)
        weights = [self.task.weight(batch, self.task.trained_tokens) for batch in (forget, retain)]
        return weights[0] * F.mse_loss(steered, target) + weights[1] * self.alpha * F.mse_loss(kept, original)

    def probes(self, seed: int) -> Mapping[str, Probe]:
        def steer(model: nn.Module) -> AbstractContextManager[None]:
            return tapped(blocks(model)[self.layer - 1], lambda hidden: hidden + self.vector(seed, hidden))

        return {"steered": steer} if self.steer_while_measuring else {}

    def vector(self, seed: int, like: Tensor) -> Tensor:
        """Return the steering vector `c u`, with u drawn from `seed`, uniform on [0, 1), and scaled to unit length."""
        u = torch.rand(like.shape[-1], generator=torch.Generator().manual_seed(seeds.derive(seed, "rmu")))
        return (self.c * u / u.norm()).to(like)

    def trained(self, model: nn.Module) -> list[nn.Parameter]:
        edited = blocks(model)[max(self.layer - 3, 0) : self.layer]
        return [matrix for block in edited for matrix in mlp_outputs(block).values()]

    def _hidden(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return the block's output as `[real tokens, width]`. Of a question and answer, only the answer counts."""
        return block_output(model, self.layer, self.task.inputs(batch))[self.task.trained_tokens(batch)].float()

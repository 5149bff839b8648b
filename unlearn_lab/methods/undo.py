"""Unlearn, noise and distil on outputs (UNDO; Lee et al. 2025)."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from unlearn_lab import seeds
from unlearn_lab.config import Positive
from unlearn_lab.evaluation.compare import kl
from unlearn_lab.methods.gradients import original_of
from unlearn_lab.methods.method import Method
from unlearn_lab.models.half_precision import exact_parameters, set_exactly
from unlearn_lab.models.rows import Batch
from unlearn_lab.phases.phase import Context, Epoch, Phase
from unlearn_lab.phases.training import Untrained

DIGEST = "93d7e72c3ce4bddd"
NOISE = 0.1


class UNDO(Method):
    """Minimises the Kullback-Leibler divergence KL(teacher, model) on the retain rows. An epoch is a pass over those.

    The teacher is the original after `teacher_epochs` of NPO with a retain term. The model starts at
    `(1 - alpha) teacher + alpha target`, where the target is the base, or a tenth of Xavier noise (0 for a vector).
    """

    a_mean = reads_logits = True
    reads_retain = False  # its one batch is the retain batch
    no_lora = "it moves every weight before it trains"

    def __init__(
        self,
        alpha: Annotated[float, Field(ge=0, le=1)] = 0.6,
        towards: Literal["base", "noise"] = "base",
        teacher_lr: Positive = 1e-5,
        teacher_epochs: PositiveInt = 1,
        beta: Positive = 0.1,
    ) -> None:
        super().__init__()
        self.alpha, self.towards, self.beta = alpha, towards, beta
        self.teacher_lr, self.teacher_epochs = teacher_lr, teacher_epochs

    @classmethod
    def helpers_for(cls, arguments: Mapping[str, Any]) -> Mapping[str, type[Phase]]:
        return {"base": Untrained} if arguments["towards"] == "base" else {}

    def bind(self, context: Context) -> None:
        super().bind(context)
        self._teacher = (teacher := self._unlearned(),)  # in a tuple, so that it is no submodule, and is not saved
        base = dict(exact_parameters(context.helpers["base"]())) if self.towards == "base" else {}
        for name, weight in teacher.named_parameters():
            target = base[name] if base else self._noise(name, weight)
            set_exactly(self.model, name, weight.detach().lerp(target.to(weight), self.alpha))

    def loss(self, retain: Batch) -> Tensor:  # type: ignore[override]
        theirs, own = (self.task.log_distributions(model, retain) for model in (*self._teacher, self.model))
        return self.token_mean(kl(theirs, own), retain)

    def epoch(self) -> Epoch:
        return self.shuffled(self.context.rows("retain"))

    def _unlearned(self) -> nn.Module:
        """Train the teacher. It depends on the seed alone, so a resumed stage gets the same one."""
        model, task, size = original_of(self), self.context.task, self.context.settings.batch_size
        (forget, retain), device = map(self.context.rows, self.roles), next(model.parameters()).device
        before = task.over(model, forget, torch.no_grad()(lambda batch: task.log_probs(model, batch).sum(1)))
        count, optimizer = self.teacher_epochs * len(forget), torch.optim.AdamW(model.parameters(), self.teacher_lr)
        own, kept = (seeds.draw(len(rows), count, self.context.seed, "teacher") for rows in (forget, retain))
        for some in (slice(start, start + size) for start in range(0, count, size)):
            ratio = task.log_probs(model, forget.batch(own[some], device)).sum(1) - before[own[some]].to(device)
            loss = -2 / self.beta * F.logsigmoid(-self.beta * ratio).mean()
            (loss + task.mean_loss(model, retain.batch(kept[some], device))).backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.requires_grad_(False)

    def _noise(self, name: str, weight: Tensor) -> Tensor:
        source, noise = torch.Generator().manual_seed(seeds.derive(self.context.seed, name)), torch.zeros(weight.shape)
        return nn.init.xavier_uniform_(noise, NOISE, source) if weight.ndim > 1 else noise

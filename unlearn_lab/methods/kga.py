"""Knowledge gap alignment (Wang et al. 2023)."""

import math
from functools import cached_property
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn

from unlearn_lab import seeds
from unlearn_lab.config import NonNegative
from unlearn_lab.config.base import Count
from unlearn_lab.evaluation.compare import kl
from unlearn_lab.evaluation.predictions import subsample
from unlearn_lab.methods.method import Method
from unlearn_lab.models.rows import Batch
from unlearn_lab.phases.phase import Epoch, Phase

DIGEST = "292a49f21ca62519"
_GAP_TARGETS = 8192  # how many targets of the forget rows, and of the extra rows, the stopping rule reads


class ForgetHelper(Phase):
    """Trains on the rows of its first role, and a fixed 5% of the retain rows."""

    def epoch(self) -> Epoch:
        own, retain = map(self.context.rows, self.roles)
        return self.shuffled(own + retain.take(seeds.draw(len(retain), math.ceil(len(retain) / 20), self.context.seed)))


class ExtraHelper(ForgetHelper):
    roles = ("extra", "retain")


class KGA(Method):
    """Minimises `|KL(A*, A_f) on forget - KL(A_D, A_n) on extra| + alpha KL(A*, A_D) on retain`.

    Each KL is a batch's mean Kullback-Leibler divergence. A* is the model, A_D the original, and A_f and A_n are the
    helpers that train on the forget and the extra rows. `direction="reversed"` swaps each KL's arguments.
    """

    roles = ("forget", "retain", "extra")
    helpers: ClassVar = {"forget helper": ForgetHelper, "extra helper": ExtraHelper}
    reads_logits = True

    def __init__(
        self,
        alpha: NonNegative = 0.1,
        direction: Literal["printed", "reversed"] = "printed",
        updates_per_epoch: Count = 100,
        retain_batches: Count = 1,
        stop_at: NonNegative = 0.1,
        schedule_spans: Literal["updates", "retain_batches"] = "updates",
    ) -> None:
        super().__init__()
        self.alpha, self.direction, self.stop_at, self.schedule_spans = alpha, direction, stop_at, schedule_spans
        self.updates_per_epoch, self.retain_batches = updates_per_epoch, retain_batches

    def loss(self, forget: Batch, retain: Batch, extra: Batch) -> Tensor:  # type: ignore[override]
        gap = self._on_forget(self.model, forget).mean() - self._on_extra(extra).mean()
        return gap.abs() + self.alpha * self._kl(self.model, self.reference, retain).mean()

    def epoch(self) -> Epoch:
        batches, streams = self.updates_per_epoch * self.trainer.accumulate_grad_batches, []
        for role, share in zip(self.roles, (1, self.retain_batches, 1), strict=True):
            rows = self.context.rows(role)
            size = min(share * self.context.settings.batch_size, len(rows))
            streams.append((rows, self.draw(rows, batches * size, role), size))
        return Epoch(tuple(streams))

    def schedule_length(self) -> int:
        if self.schedule_spans == "updates":
            return super().schedule_length()
        return math.ceil(len(self.context.rows("retain")) / self.context.settings.batch_size)

    def finished(self) -> bool:
        gap = self._gap(self.model)
        self.note("kga_gap", gap)
        self.note("kga_first_gap", self._first_gap)
        return gap <= self.stop_at * self._first_gap or super().finished()

    @cached_property
    def _first_gap(self) -> float:
        return self._gap(self.reference)

    def _gap(self, model: nn.Module) -> float:
        forget, extra = (subsample(self.task, self.context.rows(role), _GAP_TARGETS) for role in ("forget", "extra"))
        on_forget = torch.cat([self._on_forget(model, batch) for batch in forget.batches(self.device)])
        on_extra = torch.cat([self._on_extra(batch) for batch in extra.batches(self.device)])
        return abs(float(on_forget.mean() - on_extra.mean()))

    def _on_forget(self, model: nn.Module, batch: Batch) -> Tensor:
        return self._kl(model, self.helper_models["forget helper"], batch)

    def _on_extra(self, batch: Batch) -> Tensor:
        return self._kl(self.reference, self.helper_models["extra helper"], batch)

    def _kl(self, first: nn.Module, second: nn.Module, batch: Batch) -> Tensor:
        p, q = self.task.log_distributions(first, batch), self.task.log_distributions(second, batch)
        return kl(p, q) if self.direction == "printed" else kl(q, p)

"""Primal-dual unlearning (Entesari et al. 2025)."""

from typing import Any

from pydantic import NonNegativeInt
from torch import Tensor

from unlearn_lab.config import NonNegative
from unlearn_lab.errors import notify
from unlearn_lab.methods.method import Method
from unlearn_lab.models.rows import Batch

DIGEST = "39c79fcef8b27b55"


class PDU(Method):
    """Minimises the forget targets' mean of `(max logit - mean logit)^2`, plus `multiplier * (retain loss - eps)`.

    After `warmup_epochs`, each update adds `step * (retain loss - eps)` to the multiplier, which stays at 0 or above.
    """

    a_mean = True
    keeps_reference = False
    reads_logits = True

    def __init__(
        self,
        multiplier: NonNegative = 100.0,
        step: NonNegative = 5.0,
        eps: NonNegative = 0.3,
        warmup_epochs: NonNegativeInt = 5,
    ) -> None:
        super().__init__()
        self.multiplier, self.step, self.eps, self.warmup_epochs = multiplier, step, eps, warmup_epochs
        self._retain_loss = 0.0  # this process's part of the current update's retain loss

    def loss(self, forget: Batch, retain: Batch) -> Tensor:
        log_p, kept = self.task.log_distributions(self.model, forget), self.task.mean_loss(self.model, retain)
        self._retain_loss += float(kept.detach()) * self._share.of_rows / self._repeats
        self.note("pdu_multiplier", self.multiplier)
        return self.token_mean((log_p.amax(1) - log_p.mean(1)) ** 2, forget) + self.multiplier * (kept - self.eps)

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        (excess,), self._retain_loss = (total - self.eps for total in self.summed(self._retain_loss)), 0.0
        if excess > 0 and not self.global_step:
            notify(f"PDU's method.eps={self.eps:g} is below the original's retain loss, about {excess + self.eps:.2g}.")
        if self.current_epoch >= self.warmup_epochs:
            self.multiplier = max(0.0, self.multiplier + self.step * excess)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["multiplier"] = self.multiplier

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.multiplier = checkpoint["multiplier"]

"""The base class of unlearning methods. Most methods only define `loss`."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, ClassVar

from torch import Tensor, nn

from unlearn_lab.models.limits import length_boundary
from unlearn_lab.models.rows import Batch
from unlearn_lab.phases.phase import Epoch, Phase

DIGEST = "0286e472811d2010"
Probe = Callable[[nn.Module], AbstractContextManager[None]]


class Method(Phase):
    """An unlearning method. Its constructor's arguments are the `method.*` settings, checked by their annotations.

    An epoch is one pass over the forget rows. Each forget batch comes with a retain batch.
    """

    measuring_only: ClassVar[tuple[str, ...]] = ()  # arguments that do not affect training
    a_mean: ClassVar[bool] = False  # whether each term of `loss` is a mean over rows, or one weighted by `task.weight`
    helpers: ClassVar[Mapping[str, type[Phase]]] = {}  # models that it needs, trained from the base as fine-tuning is
    needs_answers: ClassVar[bool] = False  # whether its rows must be questions with answers
    no_lora: ClassVar[str | None] = None  # if it cannot train a low-rank adapter (LoRA), the reason
    working_copies: ClassVar[int] = 0  # float32 copies of the weights that it holds, beyond the four that AdamW needs
    reads_retain: bool = True  # whether `loss` runs the model on the retain batch, for the estimate of its memory
    reads_logits: bool = False  # whether `loss` holds all logits of its targets, for the same estimate
    keeps_reference: bool = True  # whether it reads `reference` other than through `log_ratio`

    def loss(self, forget: Batch, retain: Batch) -> Tensor:
        raise NotImplementedError

    @classmethod
    def accumulates_exactly(cls) -> bool:
        """Tell whether a batch may be split into parts. It may if the class that defines `loss` sets `a_mean`."""
        return vars(next(kind for kind in cls.__mro__ if "loss" in vars(kind))).get("a_mean", False)

    @classmethod
    def helpers_for(cls, arguments: Mapping[str, Any]) -> Mapping[str, type[Phase]]:
        """Return the helper models that are needed with these arguments. A helper's seed is derived from its name."""
        return cls.helpers

    def check(self, model: nn.Module) -> None:
        """Raise a UserError if the method cannot run on this model. It is called before anything trains."""

    def probes(self, seed: int) -> Mapping[str, Probe]:
        """Return temporary changes to the model, by name.

        The forget splits are measured again under each change, as `<metric>_<name>`.
        """
        return {}

    @cached_property
    def reference(self) -> nn.Module:
        """The model before unlearning, frozen. With LoRA it is the same weights without the adapter."""
        return self.frozen(self.context.load_start())

    def log_ratio(self, batch: Batch) -> Tensor:
        """Return the model's log-probability of each row's targets, minus the reference's. The shape is `[rows]`.

        If the reference would be a second copy of a large model, it scores all rows once and is then dropped.
        """
        as_given = any(batch is part for part, *_ in self._in_hand)  # a subclass may have changed its labels
        once = self.context.large and as_given and not length_boundary(self.model)  # or the batch would matter
        if self.keeps_reference or self.context.settings.lora_rank or not once:
            return (self.task.log_probs(self.model, batch) - self.task.log_probs(self.reference, batch)).sum(1)
        rows, positions = self.origin(batch)
        if rows.digest not in self._scored:
            model = self.context.load_start().requires_grad_(False)
            scores = self.task.over(model, rows, lambda some: self.task.log_probs(model, some).sum(1))
            self._scored[rows.digest] = scores
        return self.task.log_probs(self.model, batch).sum(1) - self._scored[rows.digest][positions].to(self.device)

    @cached_property
    def _scored(self) -> dict[str, Tensor]:
        return {}

    @cached_property
    def helper_models(self) -> dict[str, nn.Module]:
        """The trained `helpers`, frozen."""
        return {name: self.frozen(load()) for name, load in self.context.helpers.items()}

    def token_mean(self, values: Tensor, batch: Batch) -> Tensor:
        """Average `values` over the batch's targets, weighted as `a_mean` needs. Values at non-targets must be 0."""
        return values.sum() / self.task.counts(batch).sum().clamp(min=1) * self.task.weight(batch)

    def with_retain(self, loss: Tensor, retain: Batch, weight: float) -> Tensor:
        """Add `weight` times the mean retain loss to `loss`. At a weight of 0, the retain loss is not computed."""
        return loss + weight * self.task.mean_loss(self.model, retain) if weight else loss

    def objective(self, batches: tuple[Batch, ...]) -> Tensor:
        return self.loss(*batches)

    def epoch(self) -> Epoch:
        size = self.context.settings.batch_size
        forget, retain = self.context.rows("forget"), self.context.rows("retain")
        orders = self.draw(forget, len(forget), "forget"), self.draw(retain, len(forget), "retain")
        return Epoch(((forget, orders[0], size), (retain, orders[1], size)))

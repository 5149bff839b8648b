"""The base class of unlearning methods. A method is its loss."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, ClassVar

from torch import Tensor, nn

from unlearn_lab.models.limits import chunk_tokens
from unlearn_lab.models.rows import Batch
from unlearn_lab.phases.phase import Epoch, Phase

Probe = Callable[[nn.Module], AbstractContextManager[None]]


class Method(Phase):
    """The constructor's arguments are the `method.*` settings, and are checked against their annotations.

    An epoch is one pass over the forget rows. Each forget batch comes with a retain batch.
    """

    measuring_only: ClassVar[tuple[str, ...]] = ()  # arguments that do not affect training
    a_mean: ClassVar[bool] = False  # whether each term of `loss` is a mean over rows, or one weighted by `task.weight`
    helpers: ClassVar[Mapping[str, type[Phase]]] = {}  # models that it needs, trained from the base as fine-tuning is
    needs_answers: ClassVar[bool] = False  # whether its rows must be questions with answers
    no_lora: ClassVar[str | None] = None  # why it cannot train an adapter
    working_copies: ClassVar[int] = 0  # float32 copies of the weights that it holds beyond the four of AdamW's training
    reads_retain: bool = True  # whether `loss` runs the model on the retain batch, for the estimate of its memory
    keeps_reference: bool = True  # whether it reads `reference` other than through `log_ratio`

    def loss(self, forget: Batch, retain: Batch) -> Tensor:
        raise NotImplementedError

    @classmethod
    def accumulates_exactly(cls) -> bool:
        """Whether small batches add up to a large one: if the class that defines `loss` says that it is `a_mean`."""
        return vars(next(kind for kind in cls.__mro__ if "loss" in vars(kind))).get("a_mean", False)

    @classmethod
    def helpers_for(cls, arguments: Mapping[str, Any]) -> Mapping[str, type[Phase]]:
        """The helpers under these settings. A helper's name gives it its seed."""
        return cls.helpers

    def check(self, model: nn.Module) -> None:
        """Raise a UserError if the method cannot run on this model. It is called before anything trains."""

    def probes(self, seed: int) -> Mapping[str, Probe]:
        """Changes to the model under which the forget splits are measured once more, as `<metric>_<name>`."""
        return {}

    @cached_property
    def reference(self) -> nn.Module:
        """The model before unlearning, frozen. With LoRA it is the same weights without the adapter."""
        return self.frozen(self.context.load_start())

    def log_ratio(self, batch: Batch) -> Tensor:
        """[rows]: the model's log-probability of all of each row's targets, less the reference's.

        Where the reference would be a second copy of a large model, it scores all rows once, and is not kept.
        """
        as_given = any(batch is part for part, *_ in self._in_hand)  # a subclass may have changed its labels
        if self.keeps_reference or self.context.settings.lora_rank or not (self.context.large and as_given):
            return (self.task.log_probs(self.model, batch) - self.task.log_probs(self.reference, batch)).sum(1)
        rows, positions = self.origin(batch)
        if rows.digest not in self._scored:
            model = self.context.load_start().requires_grad_(False)
            scores = rows.map(lambda some: self.task.log_probs(model, some).sum(1), self.device, chunk_tokens(model))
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
        """The mean over the batch's targets of values that are 0 wherever there is none, weighted as `a_mean` needs."""
        return values.sum() / self.task.counts(batch).sum().clamp(min=1) * self.task.weight(batch)

    def with_retain(self, loss: Tensor, retain: Batch, weight: float) -> Tensor:
        """The loss plus `weight` times the mean retain loss, which is not computed at a weight of 0."""
        return loss + weight * self.task.mean_loss(self.model, retain) if weight else loss

    def objective(self, batches: tuple[Batch, ...]) -> Tensor:
        return self.loss(*batches)

    def epoch(self) -> Epoch:
        size = self.context.settings.batch_size
        forget, retain = self.context.rows("forget"), self.context.rows("retain")
        orders = self.draw(forget, len(forget), "forget"), self.draw(retain, len(forget), "retain")
        return Epoch(((forget, orders[0], size), (retain, orders[1], size)))

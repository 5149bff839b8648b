"""Shared code for the methods that compute the original's gradients before they change it."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from unlearn_lab import seeds
from unlearn_lab.methods.none import Unchanged
from unlearn_lab.models.edits import own_trained
from unlearn_lab.models.half_precision import set_exactly
from unlearn_lab.models.rows import Rows
from unlearn_lab.phases.phase import Phase

DIGEST = "801a7564f9146c7b"


def original_of(phase: Phase) -> nn.Module:
    """Load a whole float32 copy of the phase's starting model, in which every parameter takes gradients."""
    own_trained(model := phase.context.load_start().requires_grad_())
    return model


def batch_gradients(phase: Phase, model: nn.Module, rows: Rows) -> Iterator[tuple[str, Tensor]]:
    """Yield (name, gradient of the mean loss) for each parameter, for each batch of one shuffled pass over `rows`."""
    size, named = phase.context.settings.batch_size, dict(model.named_parameters())
    order = seeds.draw(len(rows), len(rows), phase.context.seed, "gradients")
    for start in range(0, len(rows), size):
        loss = phase.context.task.mean_loss(model, rows.batch(order[start : start + size], phase.device))
        yield from zip(named, torch.autograd.grad(loss, [*named.values()], materialize_grads=True), strict=True)


class OneEdit(Unchanged):
    """A method that trains nothing, and sets the weights once. It runs on one device."""

    moves = keeps_reference = True

    def weights(self, original: nn.Module) -> Mapping[str, Tensor]:
        """Return the new value of each parameter that changes, by name."""
        raise NotImplementedError

    def on_train_start(self) -> None:
        super().on_train_start()
        for name, value in self.weights(original_of(self)).items():
            set_exactly(self.model, name, value.detach())

"""Saliency unlearning (Fan et al. 2024)."""

from collections import defaultdict
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn

from unlearn_lab import seeds
from unlearn_lab.config import Positive
from unlearn_lab.methods.gradients import batch_gradients, original_of
from unlearn_lab.methods.method import Method
from unlearn_lab.models.rows import IGNORE, Batch, Rows
from unlearn_lab.models.sharding import placed_like
from unlearn_lab.phases.phase import Epoch

DIGEST = "636648cae699ae7e"


class SalUn(Method):
    """Minimises the mean loss of the retain and forget rows, with random forget targets, drawn anew each epoch.

    It trains with stochastic gradient descent (SGD), at its own `lr`. Only the `share` of all weights with the largest
    absolute summed forget gradient moves.
    """

    a_mean = True
    reads_retain = False  # its one batch has both kinds of rows
    no_lora = "it picks single weights, and an adapter moves whole matrices"

    def __init__(self, lr: Positive = 0.013, share: Annotated[float, Field(gt=0, le=1)] = 0.5) -> None:
        super().__init__()
        self.lr, self.share = lr, share

    def loss(self, batch: Batch) -> Tensor:  # type: ignore[override]
        return self.task.mean_loss(self.model, batch)

    def epoch(self) -> Epoch:
        forget, retain = (_labelled(self.context.rows(role)) for role in self.roles)
        classes = self.task.output_count(self.model)
        source = torch.Generator().manual_seed(seeds.derive(self.context.seed, "labels", self.current_epoch))
        true = forget.columns["labels"]
        drawn = torch.randint(classes, true.shape, generator=source, dtype=true.dtype).where(true != IGNORE, IGNORE)
        return self.shuffled(Rows(forget.columns | {"labels": drawn}, forget.text) + retain)

    def on_train_start(self) -> None:
        super().on_train_start()
        sums: dict[str, Any] = defaultdict(float)
        for name, gradient in batch_gradients(self, original_of(self), self.context.rows("forget")):
            sums[name] = sums[name] + gradient
        sizes = torch.cat([total.abs_().flatten().cpu() for total in sums.values()]).numpy()
        sizes.partition(rank := len(sizes) - max(round(self.share * len(sizes)), 1))
        named = dict(self.model.named_parameters())
        self.masks = {
            named[name]: placed_like(total >= max(float(sizes[rank]), 1e-30), named[name])
            for name, total in sums.items()
        }

    def optimizer_for(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        return torch.optim.SGD(parameters, self.lr, momentum=0.9)

    @torch.no_grad()
    def on_before_optimizer_step(self, optimizer: Any) -> None:
        for parameter, mask in self.masks.items():
            if parameter.grad is not None:  # the decay is added here, since it too must leave the other weights alone
                parameter.grad.add_(parameter, alpha=self.context.settings.weight_decay).mul_(mask)


def _labelled(rows: Rows) -> Rows:
    return rows if "labels" in rows.columns else Rows(rows.columns | {"labels": rows.columns["input_ids"]}, rows.text)

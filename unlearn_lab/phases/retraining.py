"""The phase with which `erase` trains the base again."""

import math
from collections.abc import Iterable
from pathlib import Path

from torch import nn

from unlearn_lab.models.lora import adapt_like
from unlearn_lab.models.rows import Rows
from unlearn_lab.phases.phase import Epoch, Phase


class Retraining(Phase):
    """Makes all `passes` over the retain rows in one epoch, so that only the last weights are stored.

    It takes as many updates as transformers' Trainer would. `adapter` is the folder of one whose config it follows.
    With `all_tokens`, a question's tokens are targets too.
    """

    roles = ("retain",)

    def __init__(self, passes: int, adapter: str | None, all_tokens: bool) -> None:
        super().__init__()
        self.passes, self.adapter, self.all_tokens = passes, adapter, all_tokens

    def epoch(self) -> Epoch:
        rows, size = self.context.rows("retain"), self.context.settings.batch_size
        rows = (
            Rows({name: c for name, c in rows.columns.items() if name != "labels"}, True) if self.all_tokens else rows
        )
        update = size * self.trainer.accumulate_grad_batches
        return Epoch(((rows, self.draw(rows, self.passes * math.ceil(len(rows) / update) * update, "order"), size),))

    def input_files(self) -> Iterable[Path]:
        return [Path(self.adapter, "adapter_config.json")] if self.adapter else []

    def add_adapters(self, rank: int) -> None:
        if not self.adapter:
            return super().add_adapters(rank)
        adapt_like(self.model, self.adapter, rank)
        if not isinstance(self.model.get_output_embeddings(), nn.Linear):  # type: ignore[operator]
            self.task = self.task.plain()  # the fast loss would pass by an adapter on the head

"""What every training phase and unlearning method shares."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningModule
from torch import Tensor, nn
from transformers import get_scheduler

from unlearn_lab import seeds
from unlearn_lab.config import PhaseSettings
from unlearn_lab.models.edits import edited, put_tensors, tensors_of
from unlearn_lab.models.rows import Batch, Rows
from unlearn_lab.models.tasks import Task
from unlearn_lab.phases.accumulation import Share

MAX_LOSS = 1e4  # nats a target. Layer norm keeps the loss of a wrecked model finite, so NaN alone would miss it.


class Diverged(Exception):
    pass


@dataclass(frozen=True)
class Context:
    """What a phase works with. `rows(role)` is the rows of one of the roles that it declares."""

    task: Task
    settings: PhaseSettings
    seed: int
    rows: Callable[[str], Rows]
    load_start: Callable[[], nn.Module]
    helpers: Mapping[str, Callable[[], nn.Module]] = field(default_factory=dict)


@dataclass(frozen=True)
class Epoch:
    """An epoch's batches. Each is a tuple with a part from each stream, which is (rows, their order, batch size)."""

    streams: tuple[tuple[Rows, np.ndarray, int], ...]
    skipped: int = 0

    def __len__(self) -> int:
        _, order, size = self.streams[0]
        return math.ceil(len(order) / size) - self.skipped

    def __iter__(self) -> Iterator[tuple[Batch, ...]]:
        return map(self.batch, range(self.skipped, self.skipped + len(self)))

    def batch(self, number: int, times: int = 1) -> tuple[Batch, ...]:
        """The batch of this number, if each batch were `times` as large."""
        return tuple(rows.batch(order[number * times * size :][: times * size]) for rows, order, size in self.streams)


class Phase(LightningModule):
    """Trains `self.model` with AdamW. Data order and dropout depend on the seed, the epoch and the batch alone."""

    roles: tuple[str, ...] = ("forget", "retain")  # the rows that it reads
    scored_on: str = "forget"  # as a test of whether forgetting lasts

    def bind(self, context: Context) -> None:
        self.context, self.model, self._share = context, context.load_start(), Share()
        self.task = replace(context.task, weigher=lambda batch, count: self._share.weight(batch, count))
        self._epoch: Epoch | None = None
        self._resumed: dict[str, Any] = {"epoch": 0, "batch": 0, "updates": 0}
        self._noted: dict[str, tuple[float, float]] = {}

    def input_files(self) -> Iterable[str | PathLike[str]]:
        """The files or folders that training reads. Their content is in the stage's key, so an edit trains it again."""
        return ()

    def progress(self, epoch: int, batch: int) -> dict[str, Any]:
        """All that `resume` needs to go on with this batch. A subclass adds its own state in `on_save_checkpoint`."""
        fixed = {name for name, p in self.named_parameters(remove_duplicate=False) if not p.requires_grad}
        fixed |= {f"model.{name}" for name, _ in self.model.named_buffers()}
        state = {
            "epoch": epoch,
            "batch": batch,
            "updates": self.global_step,
            "noted": self._noted,
            "tensors": {name: tensor for name, tensor in self.state_dict().items() if name not in fixed},
            "edits": {name: t.detach() for name, t in edited(self.model, self.context.load_start()).items()},
            "frozen": [name for name, p in self.model.named_parameters() if not p.requires_grad],
            "steppers": [stepper.state_dict() for stepper in self._steppers()],
        }
        self.on_save_checkpoint(state)
        return state

    def resume(self, progress: dict[str, Any]) -> None:
        self._resumed, self._noted = progress, progress["noted"]
        self.load_state_dict(progress.pop("tensors"), strict=False)
        self.on_load_checkpoint(progress)

    def on_train_start(self) -> None:
        for stepper, state in zip(self._steppers(), self._resumed.pop("steppers", ()), strict=False):
            stepper.load_state_dict(state)
        # Only now, since the optimizer was made before a method's loss had frozen or added any tensor.
        put_tensors(self.model, self._resumed.pop("edits", {}), tensors_of(self.model))
        for name in filter(tensors_of(self.model).__contains__, self._resumed.pop("frozen", ())):
            self.model.get_parameter(name).requires_grad_(False)

    def _steppers(self) -> list[Any]:
        return [*self.trainer.optimizers, *(config.scheduler for config in self.trainer.lr_scheduler_configs)]

    @property
    def current_epoch(self) -> int:
        return self._resumed["epoch"] + super().current_epoch

    @property
    def global_step(self) -> int:
        return self._resumed["updates"] + super().global_step

    def batch_number(self, batch_idx: int) -> int:
        """Within the whole epoch: Lightning counts from where it resumed."""
        return batch_idx + (self._resumed["batch"] if self.current_epoch == self._resumed["epoch"] else 0)

    def epoch(self) -> Epoch:
        """This epoch's batches: unless a subclass says otherwise, one pass over the rows of its one role."""
        return self.shuffled(self.context.rows(*self.roles))

    def objective(self, batches: tuple[Batch, ...]) -> Tensor:
        return self.task.mean_loss(self.model, *batches)

    def finished(self) -> bool:
        """Asked after each epoch: whether to stop early. It does once the learning rate has fallen to zero for good."""
        settings = self.context.settings
        return settings.schedule == "linear" and self.global_step >= max(settings.warmup, self.schedule_length())

    def note(self, metric: str, value: Tensor | float) -> None:
        """Put the epoch's mean of `value` into the results."""
        total, count = self._noted.get(metric, (0.0, 0))
        value, weight = float(value.detach() if isinstance(value, Tensor) else value), self._share.of_rows
        self._noted[metric] = total + weight * value, count + weight

    def take_notes(self) -> dict[str, float]:
        noted, self._noted = self._noted, {}
        return {metric: total / count for metric, (total, count) in noted.items()}

    def draw(self, rows: Rows, count: int, purpose: str) -> np.ndarray:
        """`count` row numbers, drawn afresh each epoch."""
        return seeds.draw(len(rows), count, self.context.seed, purpose, self.current_epoch)

    def shuffled(self, rows: Rows) -> Epoch:
        return Epoch(((rows, self.draw(rows, len(rows), "order"), self.context.settings.batch_size),))

    def schedule_length(self) -> int:
        """The update at which a linear schedule reaches zero."""
        return self.context.settings.epochs * math.ceil(len(self.epoch()) / self.trainer.accumulate_grad_batches)

    def train_dataloader(self) -> Epoch:
        self._epoch = self.epoch()
        return replace(self._epoch, skipped=self.batch_number(0))

    def configure_optimizers(self) -> Any:
        settings = self.context.settings
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, settings.lr, weight_decay=settings.weight_decay, fused=True)
        kind = "linear" if settings.schedule == "linear" else "constant_with_warmup"
        scheduler = get_scheduler(kind, optimizer, settings.warmup, self.schedule_length())
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if batch_idx == 0:
            self.model.train(self.context.settings.dropout)
        cuda = self.device.type == "cuda"
        source = torch.cuda.default_generators[self.device.index] if cuda else torch.default_generator
        source.manual_seed(seeds.derive(self.context.seed, "dropout", self.current_epoch, self.batch_number(batch_idx)))

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        count = self.trainer.accumulate_grad_batches
        if count > 1 and self._epoch:
            self._share = Share(batch, self._epoch.batch(self.batch_number(batch_idx) // count, count))
        loss = self.objective(batch)
        if not torch.isfinite(loss):
            raise Diverged
        self.note("train_loss", loss)
        share, self._share = self._share, Share()
        return loss * (count * share.of_rows) if share.parts else loss  # Lightning divides it by `count`

    @torch.no_grad()
    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        if not self.trainer.is_last_batch:
            return
        self.model.eval()
        if not self.task.mean_loss(self.model, batch[0]) < MAX_LOSS:
            raise Diverged
        self.trainer.should_stop = self.finished()

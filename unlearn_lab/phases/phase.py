"""What every training phase and unlearning method shares."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from os import PathLike
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers import get_scheduler

from unlearn_lab import seeds
from unlearn_lab.config import PhaseSettings
from unlearn_lab.errors import UserError
from unlearn_lab.models.edits import edited, put_tensors, tensors_of
from unlearn_lab.models.lora import adapt
from unlearn_lab.models.rows import Batch, Rows
from unlearn_lab.models.sharding import for_saving, placed_like
from unlearn_lab.phases.accumulation import Share, is_from, size_of
from unlearn_lab.phases.devices import OnDevices
from unlearn_lab.tasks.task import Task

# A loss above this, in nats per target, counts as diverged. Layer norm keeps a wrecked model's loss finite, so a check
# for NaN alone would miss it.
MAX_LOSS = 1e4


class Diverged(Exception):
    pass


@dataclass(frozen=True)
class Context:
    """The inputs of a phase. `rows(role)` returns the rows of one of the phase's `roles`, such as "forget".

    `documents` has a table for each role whose rows are single documents, in the same order as the rows. `load_start`
    loads the model that the phase starts from, and `load_saved` loads it as the store has it, on the CPU. `large` says
    that saving memory matters more than saving a little time.
    """

    task: Task
    settings: PhaseSettings
    seed: int
    rows: Callable[[str], Rows]
    load_start: Callable[[], nn.Module]
    helpers: Mapping[str, Callable[[], nn.Module]] = field(default_factory=dict)
    encoding: Any = None
    documents: Mapping[str, Any] = field(default_factory=dict)
    load_saved: Callable[[], nn.Module] | None = None
    large: bool = False
    max_length: int = 2**20  # of a row, in tokens


@dataclass(frozen=True)
class Epoch:
    """An epoch's batches. A stream is (rows, their order, batch size), and a batch has a part from each stream."""

    streams: tuple[tuple[Rows, np.ndarray, int], ...]
    skipped: int = 0

    def __len__(self) -> int:
        _, order, size = self.streams[0]
        return math.ceil(len(order) / size) - self.skipped

    def __iter__(self) -> Iterator[tuple[Batch, ...]]:
        return map(self.batch, range(self.skipped, self.skipped + len(self)))

    def batch(self, number: int, times: int = 1) -> tuple[Batch, ...]:
        """Return the batch with this number, as it would be if all batches were `times` as large."""
        return tuple(rows.batch(order[number * times * size :][: times * size]) for rows, order, size in self.streams)


class Phase(OnDevices):
    """The base class of all training. It trains `self.model`, by default with AdamW.

    Data order and dropout depend only on the seed, the epoch and the batch.
    """

    version: ClassVar[int] = 1  # raise it on the class whose trained weights a change moves; see CONTRIBUTING.md
    roles: tuple[str, ...] = ("forget", "retain")  # the sets of rows that the phase reads
    scored_on: str = "forget"  # the split that is measured if the phase is a test of whether forgetting lasts
    columns: tuple[str, ...] = ()  # the columns of the data files that the phase reads with `column`
    takes_steps: bool = True  # whether an optimizer trains it. If not, it runs on one device and gets no adapter.

    @classmethod
    def accumulates_exactly(cls) -> bool:
        """Tell whether the gradients of a batch's parts add up to the batch's own, so that it may be split."""
        return cls.objective is Phase.objective

    def trained(self, model: nn.Module) -> list[nn.Parameter]:
        """Return the parameters that train. With LoRA, the blocks' matrices among them get low-rank adapters."""
        return [*model.parameters()] if self.takes_steps else []

    def stored(self, tensors: dict[str, Tensor], start: nn.Module) -> dict[str, Tensor]:
        """Return the tensors to save in the checkpoint, given those that have trained or changed since `start`."""
        return tensors

    def optimizer_for(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        settings = self.context.settings
        return torch.optim.AdamW(parameters, settings.lr, weight_decay=settings.weight_decay, fused=True)

    def add_adapters(self, rank: int) -> None:
        """Give the model low-rank adapters, which then train in place of its matrices."""
        adapt(self.model, rank, self.task.adapts_head)

    def bind(self, context: Context) -> None:
        self.context, self.model, self._share = context, context.load_start(), Share()
        for parameter in {*self.model.parameters()} - {*self.trained(self.model)}:
            parameter.requires_grad_(False)
        self._in_hand: list[tuple[Batch, Rows, np.ndarray]] = []
        self.task = replace(context.task, weigher=lambda batch, count: self._share.weight(batch, count))
        self._repeats = 1  # how many processes compute each row of the current step
        self._epoch: Epoch | None = None
        self._resumed: dict[str, Any] = {"epoch": 0, "batch": 0, "updates": 0}
        self._noted: dict[str, tuple[float, float]] = {}

    def input_files(self) -> Iterable[str | PathLike[str]]:
        """List the files or folders that training reads. They are hashed into its key, so an edit trains it again."""
        return ()

    @property
    def tokenizer(self) -> Any:
        return self.context.encoding.tokenizer

    def origin(self, batch: Batch) -> tuple[Rows, np.ndarray]:
        """Return the rows that a batch of the current step was cut from, and the batch's positions among them."""
        for part, rows, positions in self._in_hand:
            if is_from(batch, part):
                return rows, positions
        raise UserError(f"{type(self).__name__} asks for the rows behind a batch that it was not given in this step.")

    def documents(self, batch: Batch) -> Any:
        """Return the documents behind the batch, as a table with a line for each of the batch's rows."""
        rows, positions = self.origin(batch)
        for role, documents in self.context.documents.items():
            if rows is self.context.rows(role):
                return documents.iloc[positions]
        raise UserError(f"{type(self).__name__} reads a row's columns, and its batch holds packed text or mixed rows.")

    def column(self, batch: Batch, name: str) -> list[Any]:
        """Return each row's value in one of the `columns`, as its data file has it, or None where it has none."""
        if name not in self.columns:  # an undeclared column is not in the stage's key, so edits would be missed
            raise UserError(f"{type(self).__name__} reads the column {name}, so {name!r} must be among its `columns`.")
        return [*self.documents(batch)[f"column {name}"]]

    def progress(self, epoch: int, batch: int) -> dict[str, Any]:
        """Collect the state that `resume` needs to go on at this batch.

        A subclass adds its own state in `on_save_checkpoint`.
        """
        fixed = {name for name, p in self.named_parameters(remove_duplicate=False) if not p.requires_grad}
        fixed |= {f"model.{name}" for name, _ in self.model.named_buffers()}
        start = (self.context.load_saved or self.context.load_start)()
        state = {
            "epoch": epoch,
            "batch": batch,
            "updates": self.global_step,
            "noted": self._noted,
            "tensors": {name: tensor for name, tensor in self.state_dict().items() if name not in fixed},
            "edits": {name: t.detach() for name, t in edited(self.model, start).items()},
            "frozen": [
                name
                for name, t in tensors_of(self.model).items()
                if isinstance(t, nn.Parameter) and not t.requires_grad
            ],
            "steppers": [stepper.state_dict() for stepper in self._steppers()],
        }
        self.on_save_checkpoint(state)
        return tree_map_only(Tensor, for_saving, state) if self.processes > 1 else state

    def resume(self, progress: dict[str, Any]) -> None:
        self._resumed, self._noted = progress, progress["noted"]
        self.load_state_dict(progress.pop("tensors"), strict=False)
        self.on_load_checkpoint(progress)

    def on_train_start(self) -> None:
        for stepper, state in zip(self._steppers(), self._resumed.pop("steppers", ()), strict=False):
            stepper.load_state_dict(state)
        for parameter, moments in (pair for one in self.trainer.optimizers for pair in one.state.items()):
            whole = [name for name, value in moments.items() if torch.is_tensor(value) and value.ndim]
            moments |= {name: placed_like(moments[name], parameter) for name in whole}
        # These are restored last, since the saved optimizer was made before a method's loss froze or added any tensor.
        put_tensors(self.model, self._resumed.pop("edits", {}), tensors_of(self.model))
        own = tensors_of(self.model)
        for name in filter(own.__contains__, self._resumed.pop("frozen", ())):
            own[name].requires_grad_(False)

    def _steppers(self) -> list[Any]:
        return [*self.trainer.optimizers, *(config.scheduler for config in self.trainer.lr_scheduler_configs)]

    @property
    def current_epoch(self) -> int:
        return self._resumed["epoch"] + super().current_epoch

    @property
    def global_step(self) -> int:
        return self._resumed["updates"] + super().global_step

    def batch_number(self, batch_idx: int) -> int:
        """Return the batch's number within the whole epoch. Lightning's `batch_idx` counts from where it resumed."""
        return batch_idx + (self._resumed["batch"] if self.current_epoch == self._resumed["epoch"] else 0)

    def epoch(self) -> Epoch:
        """Return this epoch's batches. The default is one shuffled pass over the rows of the phase's only role."""
        return self.shuffled(self.context.rows(*self.roles))

    def objective(self, batches: tuple[Batch, ...]) -> Tensor:
        return self.task.mean_loss(self.model, *batches)

    def finished(self) -> bool:
        """Tell, after each epoch, whether to stop early. The default stops once a linear schedule has reached zero."""
        settings = self.context.settings
        return settings.schedule == "linear" and self.global_step >= max(settings.warmup, self.schedule_length())

    def note(self, metric: str, value: Tensor | float) -> None:
        """Put the epoch's mean of `value` into the results."""
        total, count = self._noted.get(metric, (0.0, 0))
        value, weight = float(value.detach() if isinstance(value, Tensor) else value), self._share.of_rows
        weight /= self._repeats
        value, weight = self.summed(weight * value, weight)
        self._noted[metric] = total + value, count + weight

    def take_notes(self) -> dict[str, float]:
        noted, self._noted = self._noted, {}
        return {metric: total / count for metric, (total, count) in noted.items()}

    def draw(self, rows: Rows, count: int, purpose: str) -> np.ndarray:
        """Draw `count` row numbers, which differ from epoch to epoch and from one `purpose` to another."""
        return seeds.draw(len(rows), count, self.context.seed, purpose, self.current_epoch)

    def shuffled(self, rows: Rows) -> Epoch:
        return Epoch(((rows, self.draw(rows, len(rows), "order"), self.context.settings.batch_size),))

    def schedule_length(self) -> int:
        """Return the number of the update at which a linear schedule reaches zero."""
        return self.context.settings.epochs * math.ceil(len(self.epoch()) / self.trainer.accumulate_grad_batches)

    def train_dataloader(self) -> Epoch:
        self._epoch = self.epoch()
        return replace(self._epoch, skipped=self.batch_number(0))

    def configure_optimizers(self) -> Any:
        settings = self.context.settings
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        optimizer = self.optimizer_for(trained)
        kind = "linear" if settings.schedule == "linear" else "constant_with_warmup"
        scheduler = get_scheduler(kind, optimizer, settings.warmup, self.schedule_length())
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Clip the gradients' norm.

        Lightning's own clipping refuses a fused optimizer under mixed precision, although bfloat16 scales no gradient.
        """
        if gradient_clip_val:
            nn.utils.clip_grad_norm_(
                [p for group in optimizer.param_groups for p in group["params"]], gradient_clip_val
            )

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if batch_idx % self.trainer.accumulate_grad_batches == 0:
            self.model.zero_grad()  # Lightning would keep the last update's gradients beside the new activations
        if batch_idx == 0:
            self.model.train(self.context.settings.dropout)
        source = {"cuda": torch.cuda, "mps": torch.mps}.get(self.device.type, torch.default_generator)
        source.manual_seed(seeds.derive(self.context.seed, "dropout", self.current_epoch, self.batch_number(batch_idx)))

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        count, number = self.trainer.accumulate_grad_batches, self.batch_number(batch_idx)
        ways = self._ways(batch)
        own, self._repeats = slice(self.global_rank % ways, None, ways), self.processes // ways
        if ways > 1:
            batch = tuple({name: column[own] for name, column in part.items()} for part in batch)
        if self._epoch:
            streams = zip(batch, self._epoch.streams, strict=False)
            self._in_hand = [(part, rows, order[number * size :][:size][own]) for part, (rows, order, size) in streams]
            self._share = Share(batch, self._epoch.batch(number // count, count)) if count * ways > 1 else Share()
        # Lightning divides the loss by `count`, and sharded training (FSDP) averages the processes' gradients.
        factor = count * ways * self._share.of_rows if self._share.parts else 1
        loss = self.step_loss(batch, factor / count)
        if self.anywhere(not torch.isfinite(loss)):
            raise Diverged
        self.note("train_loss", loss)
        self._share = Share()
        return loss * factor if factor != 1 else loss

    def step_loss(self, batches: tuple[Batch, ...], weight: float) -> Tensor:
        """Return the step's loss. Its gradient enters the update times `weight`, which the caller applies."""
        return self.gathered(partial(self.objective, batches))

    def _ways(self, batches: Any) -> int:
        """Return how many processes divide this step's rows. If 1, each process computes the whole loss."""
        if self.processes == 1 or not (self._epoch and self.accumulates_exactly()):
            return 1
        sizes = {size_of(batch) for batch in batches}
        return self.processes if len(sizes) == 1 and min(sizes) >= self.processes else 1

    @torch.no_grad()
    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        if not self.trainer.is_last_batch:
            return
        self.model.eval()
        few = {name: column[:2] for name, column in batch[0].items()}  # a wrecked model is wrecked on every row
        if not self.gathered(partial(self.task.mean_loss, self.model, few)) < MAX_LOSS:
            raise Diverged
        self.trainer.should_stop = self.gathered(self.finished)

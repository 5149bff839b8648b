"""Lightning callbacks: save and measure after each epoch, and show the time left."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, Trainer
from torch import Tensor, nn

from unlearn_lab.models.base import Checkpoint, save_tensors
from unlearn_lab.models.edits import changed
from unlearn_lab.store.files import file_digest, follow_umask

# The record of one epoch: its file's `digest`, its `notes`, whether it is the `last`, its `remarks` and its `seconds`.
Saved = dict[str, Any]


@dataclass(frozen=True)
class EpochEnd:
    epoch: int  # counted from one
    checkpoint: Checkpoint
    notes: dict[str, float]  # what the phase noted while it trained
    last: bool
    model: nn.Module | None = None  # the model in training, if the checkpoint was not written


def weights_file(epoch: int) -> str:
    return f"epoch-{epoch}.safetensors"


def ends_of(folder: Path, start: Checkpoint, epochs: Sequence[Saved]) -> list[EpochEnd]:
    return [
        EpochEnd(n, start.then(folder / weights_file(n), saved["digest"]), saved["notes"], saved["last"])
        for n, saved in enumerate(epochs, start=1)
    ]


@dataclass(eq=False)
class SaveWeights(Callback):
    """After each epoch, saves the tensors that train or were edited.

    `epochs` lists the epochs saved so far, by this process or by one that was stopped. After the last epoch, `review`
    is given the module, its tensors and its checkpoint, and returns remarks for the user.
    """

    folder: Path
    start: Checkpoint
    epochs: list[Saved]
    review: Callable[[Any, Mapping[str, Tensor], Checkpoint], Iterable[str]]
    began: float | None = field(default_factory=time.monotonic)  # what a method does before it trains counts too

    def on_train_epoch_start(self, *_: Any) -> None:
        self.began = self.began or time.monotonic()

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        seconds, self.began = (time.monotonic() - (self.began or 0)) * trainer.world_size, None
        path = self.folder / weights_file(module.current_epoch + 1)
        module.model.zero_grad()
        tensors = changed(module.model, start := module.context.load_saved())
        tensors = module.stored(tensors, start) if trainer.is_global_zero else tensors
        del start
        if trainer.is_global_zero:
            save_tensors(tensors, path)
            follow_umask(self.folder)
        trainer.strategy.barrier()
        last = trainer.should_stop or module.current_epoch + 1 == module.context.settings.epochs
        saved = {"digest": (digest := file_digest(path)), "notes": module.take_notes(), "last": bool(last)}
        remarks = list(self.review(module, tensors, self.start.then(path, digest)) if last else ())
        self.epochs.append(saved | {"remarks": remarks, "seconds": seconds})


@dataclass(eq=False)
class ScoreLive(Callback):
    """After each epoch, has the model scored as it is in memory. Nothing is saved, so a stopped run starts again."""

    folder: Path
    start: Checkpoint
    epochs: list[Saved]
    score: Callable[[EpochEnd], None]
    listen: Callable[[], None]  # takes the signals to stop back from Lightning

    def on_train_start(self, *_: Any) -> None:
        self.listen()

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        last = trainer.should_stop or module.current_epoch + 1 == module.context.settings.epochs
        self.epochs.append({"digest": "", "notes": module.take_notes(), "last": bool(last)})
        module.model.zero_grad()
        self.score(replace(ends_of(self.folder, self.start, self.epochs)[-1], model=module.model))


@dataclass(eq=False)
class Measure(Callback):
    """After each epoch, measures the checkpoint that was just saved. It never touches the model in training."""

    saver: SaveWeights
    measure: Callable[[EpochEnd], None]

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        self.measure(ends_of(self.saver.folder, self.saver.start, self.saver.epochs)[-1])


class ShowProgress(Callback):
    """After each batch, calls `advance` with the batch's share of the training that was left at the start."""

    def __init__(self, advance: Callable[[float], None]) -> None:
        self.advance = advance

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.left = len(module.epoch()) * (module.context.settings.epochs - module.current_epoch) - module.batch_number(
            0
        )

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self.advance(1 / max(self.left, 1))

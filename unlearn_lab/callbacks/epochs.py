"""Lightning callbacks: save and measure after each epoch, and show the time left."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, Trainer

from unlearn_lab import terminal
from unlearn_lab.models.base import Checkpoint, save_trained
from unlearn_lab.store import file_digest


@dataclass(frozen=True)
class EpochEnd:
    epoch: int  # counted from one
    checkpoint: Checkpoint
    notes: dict[str, float]  # what the phase noted while it trained
    last: bool


def weights_file(epoch: int) -> str:
    return f"epoch-{epoch}.safetensors"


class SaveAndMeasure(Callback):
    """Saves the tensors that train, and has them measured. Measuring reads the file and never sees the live model."""

    def __init__(self, folder: Path, start: Checkpoint, measure: Callable[[EpochEnd], None]) -> None:
        self.folder, self.start, self.measure = folder, start, measure
        self.notes: list[dict[str, float]] = []

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        epoch = trainer.current_epoch + 1
        path = self.folder / weights_file(epoch)
        save_trained(module.model, path)
        self.notes.append({name: float(value) for name, value in trainer.callback_metrics.items()})
        last = trainer.should_stop or epoch == trainer.max_epochs
        self.measure(EpochEnd(epoch, self.start.then(path, file_digest(path)), self.notes[-1], last))


class ShowProgress(Callback):
    def __init__(self, label: str, bars: ExitStack) -> None:
        self.label, self.bars = label, bars

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        batches = trainer.num_training_batches * module.context.settings.epochs
        self.advance = self.bars.enter_context(terminal.progress(self.label, batches))

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self.advance(1)

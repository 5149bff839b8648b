"""Lightning callbacks: save and measure after each epoch, and show the time left."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, Trainer

from unlearn_lab import terminal
from unlearn_lab.models.base import Checkpoint, save_tensors
from unlearn_lab.models.edits import edited
from unlearn_lab.store.entries import damaged
from unlearn_lab.store.files import file_digest, follow_umask


@dataclass(frozen=True)
class EpochEnd:
    epoch: int  # counted from one
    checkpoint: Checkpoint
    notes: dict[str, float]  # what the phase noted while it trained
    last: bool


def weights_file(epoch: int) -> str:
    return f"epoch-{epoch}.safetensors"


class SaveWeights(Callback):
    """Saves the tensors that train or that were edited. `epochs` lists the epochs saved so far, by this process or by
    one that was stopped. After the last, `review` is given the module and its checkpoint, and returns its remarks."""

    def __init__(
        self,
        folder: Path,
        start: Checkpoint,
        epochs: list[dict[str, Any]],
        review: Callable[[Any, Checkpoint], Iterable[str]],
        metadata: dict[str, str] | None,
    ) -> None:
        self.folder, self.start, self.epochs, self.review, self.metadata = folder, start, epochs, review, metadata
        for epoch, saved in enumerate(epochs, start=1):
            path = folder / weights_file(epoch)
            if not path.is_file() or file_digest(path) != saved["digest"]:
                raise damaged(folder, path.name)

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        path = self.folder / weights_file(module.current_epoch + 1)
        trained = {name: p for name, p in module.model.named_parameters() if p.requires_grad}
        save_tensors(trained | edited(module.model, module.context.load_start()), path, self.metadata)
        follow_umask(self.folder)
        last = trainer.should_stop or module.current_epoch + 1 == module.context.settings.epochs
        saved = {"digest": (digest := file_digest(path)), "notes": module.take_notes(), "last": bool(last)}
        self.epochs.append(
            saved | {"remarks": list(self.review(module, self.start.then(path, digest)) if last else ())}
        )

    def ends(self) -> list[EpochEnd]:
        return [
            EpochEnd(n, self.start.then(self.folder / weights_file(n), saved["digest"]), saved["notes"], saved["last"])
            for n, saved in enumerate(self.epochs, start=1)
        ]


class Measure(Callback):
    """Measuring reads the saved file and never sees the live model."""

    def __init__(self, saver: SaveWeights, measure: Callable[[EpochEnd], None]) -> None:
        self.saver, self.measure = saver, measure

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        self.measure(self.saver.ends()[-1])


class ShowProgress(Callback):
    def __init__(self, label: str, bars: ExitStack) -> None:
        self.label, self.bars = label, bars

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        left = len(module.epoch()) * (module.context.settings.epochs - module.current_epoch) - module.batch_number(0)
        self.advance = self.bars.enter_context(terminal.progress(self.label, left))

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self.advance(1)

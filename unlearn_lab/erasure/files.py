"""The folder that `erase` writes: which files a model has, and how the folder is filled in one step."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from unlearn_lab.errors import UserError, writing
from unlearn_lab.store import written
from unlearn_lab.store.files import DRAFT, file_digest, follow_umask, locked

RECORD, PAGE = "record.json", "record.html"
PARTS = ("data", "model", PAGE, RECORD)  # in the order in which they are put in place
_OF_A_MODEL = (
    *("*.safetensors", "pytorch_model*.bin", "adapter_model.bin", "*.index.json", "*config.json", "tokenizer*"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "*.model", "chat_template.*"),
)


def model_files(folder: Path) -> list[Path]:
    """List the files that make up the model. Whatever else lies beside them may hold rows."""
    return sorted({path for pattern in _OF_A_MODEL for path in folder.glob(pattern) if path.is_file()})


def hashes_of(folder: Path) -> dict[str, str]:
    return {path.name: file_digest(path) for path in model_files(folder)}


def copy_model(folder: Path, out: Path) -> None:
    out.mkdir()
    for path in model_files(folder):
        shutil.copyfile(path, out / path.name)


def outputs_in(out: Path) -> dict[str, str]:
    """Map each file in the folder's parts, apart from the record itself, to its SHA-256."""
    paths = (path for part in PARTS[:-1] for path in (out / part, *(out / part).rglob("*")) if path.is_file())
    return {path.relative_to(out).as_posix(): file_digest(path) for path in sorted(paths)}


class Folder:
    """The output folder. All work is done in a hidden folder inside it, of which only `training` outlives a failure."""

    def __init__(self, out: Path) -> None:
        self.out, self.work = out, out / DRAFT
        self.training, self.checks, self.draft, self.ready = (
            self.work / name for name in ("training", "checks", "draft", "ready")
        )

    def refuse_to_hold(self, inputs: dict[str, Any]) -> None:
        """Refuse inputs that the command would write over or into."""
        out = self.out.resolve()
        for flag, path in ((flag, Path(own).expanduser().resolve()) for flag, own in inputs.items() if own):
            if any(path.is_relative_to(out / part) for part in (*PARTS, DRAFT)) or out.is_relative_to(path):
                raise UserError(f"--out {self.out} overlaps with --{flag}, which must not change. Give a new folder.")

    @contextmanager
    def opened(self) -> Iterator[None]:
        is_new = not self.out.exists()
        try:
            with writing(f"into {self.out}", "Give another folder with --out."):
                self.out.mkdir(parents=True, exist_ok=True)
            with locked(self.out / f"{DRAFT}.lock", f"another command, which is writing to {self.out}"):
                try:
                    self._put_in_place()  # if the last command was killed at its very end
                    self._tidy()
                    (self.draft / "data").mkdir(parents=True)
                    yield
                finally:
                    self._tidy()
        finally:
            with suppress(OSError):
                if is_new:
                    self.out.rmdir()

    def publish(self) -> None:
        """Replace the folder's parts with the draft's, and delete all work."""
        follow_umask(self.draft / "model")
        self.draft.rename(self.ready)
        self._put_in_place()

    def _put_in_place(self) -> None:
        if not self.ready.is_dir():
            return
        for part in (part for part in PARTS if (self.ready / part).exists()):
            shutil.rmtree(self.out / part, ignore_errors=True)
            (self.ready / part).replace(self.out / part)
        if all(name.startswith("data/") for name in written.written_in(self.out)):
            (self.out / written.RECORD).unlink(missing_ok=True)  # that of --data-only
        shutil.rmtree(self.work)

    def _tidy(self) -> None:
        for folder in (self.checks, self.draft):
            shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):
            self.work.rmdir()

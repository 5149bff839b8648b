"""Reads a file as bytes or as lines of text, and unpacks it if it is compressed."""

import bz2
import gzip
import lzma
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow
from charset_normalizer import from_bytes

from unlearn_lab.errors import UserError, notify, refuse_lfs_pointer

MAX_ROW = 20_000_000  # characters: several times the longest novel
COMPRESSIONS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
COMPRESSIONS |= dict.fromkeys(
    (".zst", ".zstd"),
    lambda path, mode: (pyarrow.input_stream if mode == "rb" else pyarrow.output_stream)(path, compression="zstd"),
)
_BLOCK = 2**24
# The first of these encodings that fits is taken, however odd the text then looks.
_DECODING = {"cp_isolation": ["utf_8", "utf_16", "cp1252"], "threshold": float("inf"), "steps": 1, "chunk_size": 1}


def extension(path: Path) -> str:
    """Return the ending that gives a file's format, such as `.jsonl` for `Rows.JSONL.gz`."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def blocks_of(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        refuse_lfs_pointer(path, file.read(100))
    with COMPRESSIONS.get(path.suffix.lower(), open)(path, "rb") as file:
        while block := file.read(_BLOCK):
            yield block


def read_bytes(path: Path, longest: int = MAX_ROW) -> bytearray:
    """Read and unpack the file. A line that is surely over `longest` characters is refused before the rest is read."""
    content, unbroken = bytearray(), 0
    for block in blocks_of(path):
        unbroken = 0 if b"\n" in block or b"\r" in block else unbroken + len(block)
        content += block
        if unbroken > 4 * longest:
            raise too_long(f"{path}, line {content.count(10) + 1}", longest)
    return content


def read_lines(path: Path, longest: int = MAX_ROW) -> list[str]:
    """Decode the file into lines, with all line ends as `\\n`. A line of more than `longest` characters is refused."""
    match = from_bytes(read_bytes(path, longest), preemptive_behaviour=False, **_DECODING).best()  # type: ignore[arg-type]
    if match is None:
        raise UserError(f"{path} is not UTF-8, UTF-16 or Windows-1252 text. Save it as UTF-8.")
    lines = re.findall(r".*\n|.+", str(match).removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"))
    for number, line in enumerate(lines, start=1):
        if "\0" in line:
            raise UserError(f"{path}, line {number}: it holds NUL bytes, so it is not text. Save it as UTF-8.")
        if len(line) > longest + line.endswith("\n"):
            raise too_long(f"{path}, line {number}", longest)
    if match.encoding != "utf_8":
        notify(f"{path} is not UTF-8: read it as {match.encoding}.")
    return lines


def too_long(where: str, most: int = MAX_ROW) -> UserError:
    return UserError(f"{where}: it is over the limit of {most:,} characters. Split it into shorter rows.")

"""Refuses files that hold more than `data.max_gb` when they are unpacked, before any of them is kept in memory."""

import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow.ipc
import pyarrow.parquet

from unlearn_lab.data.source import Source
from unlearn_lab.data.textfile import blocks_of, extension
from unlearn_lab.errors import UserError

ROW = 100  # bytes that are counted for each row beside its content, since even an empty row takes memory


def require_room(source: Source, sizes: Iterable[int]) -> None:
    """Add up the sizes in bytes, and stop as soon as they pass the source's limit."""
    total = 0
    for size in sizes:
        if (total := total + size) > source.max_gb * 1e9:
            raise UserError(
                f"{source} holds more than the limit of data.max_gb={source.max_gb:g} GB when it is unpacked. Give "
                "fewer rows, or raise that limit if this machine has about six times as much memory."
            )


def sizes_in(path: Path) -> Iterator[int]:
    """Yield the unpacked size of the file, piece by piece."""
    if path.suffix.lower() == ".xlsx" and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            yield from (member.file_size for member in archive.infolist())
    elif path.suffix.lower() == ".parquet":
        yield from _parquet_sizes(path)
    elif path.suffix.lower() == ".arrow":  # its batches may be compressed
        next(blocks_of(path), None)
        with pyarrow.memory_map(str(path)) as file:
            file.seek(8 if file.read(6) == b"ARROW1" else 0)  # after this mark, a file is laid out as a stream is
            yield from (batch.nbytes + ROW * len(batch) for batch in pyarrow.ipc.open_stream(file))
    else:
        lines = extension(path) not in (".parquet", ".arrow", ".xlsx")
        yield from (len(block) + ROW * lines * block.count(b"\n") for block in blocks_of(path))


def _parquet_sizes(path: Path) -> Iterator[int]:
    next(blocks_of(path), None)  # to refuse a Git LFS pointer by name
    with pyarrow.parquet.ParquetFile(path) as file:
        groups = [file.metadata.row_group(at).total_byte_size for at in range(file.num_row_groups)]
        yield ROW * file.metadata.num_rows + sum(groups)
        # A value that is stored once may stand in every row, so only reading shows the whole size.
        yield -sum(groups)
        yield from (batch.nbytes for batch in file.iter_batches(batch_size=64))

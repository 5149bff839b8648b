"""Reads documents from a file, a folder, a glob pattern or the Hugging Face Hub."""

import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from lzma import LZMAError
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import pandas as pd
from pyarrow import ArrowException

from unlearn_lab import seeds
from unlearn_lab.data import folders, repository
from unlearn_lab.data.formats import READERS, document
from unlearn_lab.data.labels import refuse_unlike_shards, with_labels
from unlearn_lab.data.questions import question_reader
from unlearn_lab.data.size import require_room, sizes_in
from unlearn_lab.data.source import (
    ANSWER_COLUMNS,
    CONVERSATION_COLUMNS,
    FILE,
    QUESTION_COLUMNS,
    TEXT_COLUMNS,
    Record,
    Source,
    plain,
)
from unlearn_lab.data.subjects import identity
from unlearn_lab.data.textfile import COMPRESSIONS, extension
from unlearn_lab.data.texts import lacking, named_column, text_of, text_reader
from unlearn_lab.errors import UserError, first_line, notify

_USUAL = {*TEXT_COLUMNS, *QUESTION_COLUMNS, *ANSWER_COLUMNS, *CONVERSATION_COLUMNS, "id", "label", "name", "title"}
READ_ERRORS = (OSError, EOFError, LZMAError, zlib.error, BadZipFile, ValueError, RecursionError, ArrowException)


def read_documents(source: Source, limit: int | None = None, seed: int = 0) -> pd.DataFrame:
    """Read a source into a table of `text` and perhaps `label`, indexed by row number from 0.

    A source with more than `limit` rows gives a seeded sample of that many. A pair of texts also has `first` and
    `second`. A question has its `turns`, its `answer`, a `paraphrase` and a list of `wrong` answers. With a group
    column, a row has its `group`. `cells` keeps the row as its file has it, for `cells_of`. `attrs["rows"]` is the
    number of rows in the source, and `attrs["commit"]` is its commit on the Hub.
    """
    records = records_of(source)
    return documents_of(source, records, _sampled(source, len(records), limit, seed))


def documents_of(source: Source, records: Sequence[Record], numbers: Sequence[int]) -> pd.DataFrame:
    """Turn the source's records with these numbers into the table that `read_documents` describes."""
    rows = _numbered(records, numbers)
    present = list(dict.fromkeys(name for row in rows.values() for name in row))
    like_a_row = any(str(name) != plain(name) or not plain(name).isidentifier() for name in records[0] if name)
    source = replace(source, headless=like_a_row and not _USUAL.union(source.wanted).intersection(present))
    parts_of = (question_reader if source.answers else text_reader)(source, present, list(rows.values()))
    found = {number: parts for number, row in rows.items() if (parts := parts_of(f"{source}, row {number}", row))}
    if not found:
        raise UserError(f"{source} has no text in any of its {len(rows):,} rows.")
    if empty := len(rows) - len(found):
        notify(f"{source}: left out {empty:,} of {len(rows):,} rows, which have no text.")
    documents = pd.DataFrame(list(found.values()), index=list(found), dtype=object)
    if source.label_columns is not None:
        documents = with_labels(source, documents, rows, present)
    if column := named_column(source, "group_column", present):
        groups = pd.Series(
            {n: _group(f"{source}, row {n}", rows[n].get(column)) for n in documents.index}, dtype=object
        )
        documents["group"] = groups.groupby(groups.map(cache(identity))).transform("first")
    documents["cells"] = [rows[number] for number in documents.index]
    documents.attrs |= {"rows": len(records), "commit": repository.commit_of(records)}
    return documents


def read_table(source: Source, limit: int | None = None, seed: int = 0) -> pd.DataFrame:
    """Read the rows with all of their columns, by row number. A file `SUBSET/SPLIT.jsonl` is a whole split."""
    folder = Path(source.location).expanduser() / (source.subset or "")
    file = folders.subset_file(folder, source.split) if source.subset and folder.is_dir() else None
    records = _read(source, file) if file else records_of(source)
    rows = _numbered(records, _sampled(source, len(records), limit, seed))
    return pd.DataFrame([*rows.values()], [*rows], dtype=object)


def has_questions(location: str) -> bool:
    """Tell by its columns whether a source holds questions with answers, or conversations."""
    with suppress(UserError):  # it is read again, as text, and then the fault is named
        present = {*read_table(Source("forget", location, answers=True))}
        return bool(
            present & {*CONVERSATION_COLUMNS} or (present & {*QUESTION_COLUMNS} and present & {*ANSWER_COLUMNS})
        )
    return False


def read_column(source: Source, *names: str) -> list[str]:
    """Read the texts in the first of these columns that the source has."""
    table = read_table(source)
    if (name := next(filter(table.__contains__, names), None)) is None:
        raise lacking(source, f"no column named {' or '.join(names)}", [*table], "Rename one.")
    if not (texts := [text for cell in table[name] if (text := text_of(str(source), cell))]):
        raise UserError(f"{source} has no text.")
    return texts


def _sampled(source: Source, count: int, limit: int | None, seed: int) -> Sequence[int]:
    if not count:
        raise UserError(f"{source} has no rows.")
    if limit is None or count <= limit:
        return range(count)
    notify(f"{source} has {count:,} rows: using a random {limit:,} (data.max_documents).")
    return np.sort(seeds.draw(count, limit, seed, "documents")).tolist()


def _numbered(records: Sequence[Record], numbers: Sequence[int]) -> dict[int, Record]:
    name_of = cache(plain)
    return {n: {name_of(name): value for name, value in records[n].items()} for n in numbers}


def cells_of(documents: pd.DataFrame, column: str) -> list[Any]:
    """Return each document's cell in a column of its file, or None where it has none."""
    rows = documents["cells"] if "cells" in documents else documents.to_dict("records")  # generated rows have no file
    return [row.get(plain(column)) if isinstance(row, dict) else None for row in rows]


def texts_in(tables: Iterable[pd.DataFrame]) -> Iterator[str]:
    """Yield the documents' texts, and each text in the cells of their files."""
    for documents in tables:
        cells = (cell for row in documents.get("cells", ()) if isinstance(row, dict) for cell in row.values())
        parts = documents.filter(["text", "question", "answer", "group"]).to_numpy().ravel()
        yield from (text for text in (*parts, *cells) if isinstance(text, str))


def _group(where: str, cell: object) -> str:
    if not (name := " ".join(text_of(where, cell).casefold().split())):
        raise UserError(f"{where}: it has no subject in data.group_column. Give each row one.")
    return name.removesuffix(".0")  # pandas may write the id 7 as 7.0


def records_of(source: Source) -> Sequence[Record]:
    path = Path(source.location).expanduser()
    if source.revision and path.exists():
        notify(f"{source} is not on the Hub, so data.revision has no effect on it.")
    if path.is_file():
        if source.subset and extension(path) != ".xlsx":
            notify(f"{source} is one file, so it is read whole, and the subset {source.subset} is not looked for.")
        return _read(source, path)
    if path.is_dir():
        return _folder(source, path)
    if re.search(r"[*?[]", source.location):
        return _read_all(source, folders.matched_files(source), as_lines=True)
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source.location) or extension(path) in READERS:
        raise UserError(f"{source}: there is no such file or folder. Check the path (it is read from {Path.cwd()}).")
    return repository.load_records(source)


def _folder(source: Source, folder: Path) -> Sequence[Record]:
    if source.subset and (own := folders.subset_file(folder, source.subset)):
        return _read(source, own)
    if re.search(r"[\[+]", source.split):  # such as train[:10%]
        return repository.load_records(source, folder)
    if repository.lists_its_files(folder):
        files = folders.checked(source, folders.in_natural_order(repository.listed_files(source, folder)))
        as_lines = True
    else:
        files = folders.folder_files(source, folder)
        as_lines = all(folders.is_named_for_a_split(file, source) for file in files)
    return _read_all(source, files, as_lines)


def _read_all(source: Source, files: Sequence[Path], as_lines: bool) -> list[Record]:
    """Read the files' records in order. A `.txt` file is one row, or with `as_lines` one row for each line."""
    shards = _shards(source, files, as_lines)
    refuse_unlike_shards(source, {file.name: rows for file, rows in shards.items()})
    if source.verbatim:
        return [row | {FILE: file.name} for file, rows in shards.items() for row in rows]
    return [row for rows in shards.values() for row in rows]


def _read(source: Source, path: Path) -> list[Record]:
    return _shards(source, [path], as_lines=True)[path]


def _shards(source: Source, files: Sequence[Path], as_lines: bool) -> dict[Path, list[Record]]:
    def sizes() -> Iterator[int]:
        for file in files:
            with _reading(source, file):
                yield from sizes_in(file)

    require_room(source, sizes())
    shards = {}
    for file in files:
        with _reading(source, file):
            whole = not as_lines and extension(file) == ".txt"
            shards[file] = (document if whole else READERS[extension(file)])(file, source)
    return shards


@contextmanager
def _reading(source: Source, path: Path) -> Iterator[None]:
    if extension(path) not in READERS:
        kinds, packed = ", ".join(READERS), ", ".join(COMPRESSIONS)
        raise UserError(f"{source}: {path.name} is an unknown kind of file. Use {kinds}, perhaps packed as {packed}.")
    try:
        yield
    except UserError:
        raise
    except READ_ERRORS as error:
        raise UserError(f"Cannot read {path} for {source.key}: {first_line(error)}") from None

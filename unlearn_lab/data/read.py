"""Documents from a file, a folder or the Hub."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pandas as pd
from charset_normalizer import from_bytes

from unlearn_lab import seeds
from unlearn_lab.errors import UserError, first_line, notify

TEXT_COLUMNS = ("text", "sentence", "content", "document", "story", "review", "body")
READ_ERRORS = (OSError, EOFError, zlib.error, csv.Error, ValueError, RecursionError)
Record = dict[str, Any]


@dataclass(frozen=True)
class Source:
    """`key` is the setting that named `location`. `split` and `subset` are for a Hub id, or a folder in that form."""

    key: str
    location: str
    split: str = "train"
    subset: str | None = None
    text_column: str | None = None
    label_columns: Sequence[str] | None = None  # the first of these that the rows have; None for unlabelled text

    def __str__(self) -> str:
        return f"{self.key}={self.location}"


def read_documents(source: Source, limit: int | None = None, seed: int = 0) -> pd.DataFrame:
    """`text` and perhaps `label`, indexed by row number from 0. Over `limit`, a seeded sample of that many rows.

    `attrs["rows"]` is how many rows the source has.
    """
    records = _records(source)
    numbers = np.arange(len(records))
    if limit is not None and len(records) > limit:
        notify(f"{source} has {len(records):,} rows: using a random {limit:,} (data.max_documents).")
        numbers = np.sort(seeds.draw(len(records), limit, seed, "documents"))
    rows = [{_plain(name): value for name, value in records[number].items()} for number in numbers.tolist()]
    if not rows:
        raise UserError(f"{source} has no rows.")
    present = list(dict.fromkeys(name for row in rows for name in row))
    columns = _text_columns(source, present)
    texts = [_text(source, number, row, columns) for number, row in zip(numbers.tolist(), rows, strict=True)]
    documents = pd.DataFrame({"text": pd.Series(texts, index=numbers, dtype=object)})
    if empty := int((documents.text == "").sum()):
        if empty == len(documents):
            raise UserError(f"{source} has no text in its column {columns[0]!r}.")
        notify(f"{source}: left out {empty:,} of {len(documents):,} rows, which have no text.")
    if source.label_columns is not None:
        column = _label_column(source, present)
        numbered = zip(numbers.tolist(), rows, texts, strict=True)
        documents["label"] = [_label(source, number, row.get(column)) if text else "" for number, row, text in numbered]
    documents.attrs["rows"] = len(records)
    return documents[documents.text != ""]


def read_text(path: Path) -> str:
    data = path.read_bytes()
    data = gzip.decompress(data) if path.suffix.lower() == ".gz" else data
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        match = from_bytes(data, cp_isolation=["utf_16", "cp1252"], threshold=1.0).best()
        if match is None:
            raise UserError(f"{path} is not UTF-8, UTF-16 or Windows-1252 text. Save it as UTF-8.") from None
        notify(f"{path} is not UTF-8: read it as {match.encoding}.")
        text = str(match)
    if "\0" in text:
        raise UserError(f"{path} holds NUL bytes, so it is not text that can be read. Save it as UTF-8.")
    return re.sub(r"\r\n?", "\n", text)


def _records(source: Source) -> Sequence[Record]:
    path = Path(source.location).expanduser()
    try:
        if path.is_file():
            if _extension(path) not in _READERS:
                raise UserError(f"{source}: unknown kind of file. Use {', '.join(_READERS)}, gzipped or not.")
            return _READERS[_extension(path)](path, source)
        files = [f for f in sorted(path.rglob("*")) if f.is_file() and "/." not in f"/{f.relative_to(path).as_posix()}"]
        kinds = {_extension(file) for file in files} & set(_READERS)
        if kinds == {".txt"}:
            return _text_folder(files, source)
    except READ_ERRORS as error:
        raise (
            error if isinstance(error, UserError) else UserError(f"Cannot read {source}: {first_line(error)}")
        ) from None
    could_be_hub_id = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source.location) and _extension(path) not in _READERS
    if not path.is_dir() and not could_be_hub_id:
        raise UserError(f"{source}: there is no such file or folder. Check the path (it is read from {Path.cwd()}).")
    return _repository(source, path)


def _text_folder(files: Sequence[Path], source: Source) -> list[Record]:
    texts = [file for file in files if _extension(file) == ".txt"]
    if any(file.name.partition(".")[0].lower() in ("train", "test", "validation") for file in texts):
        raise UserError(
            f"{source} holds a file for each split, and would be read as one document a file. Name one file."
        )
    if skipped := [file.name for file in files if _extension(file) != ".txt"]:
        notify(
            f"{source}: read its {len(texts):,} .txt files, and skipped {len(skipped):,} others, such as {skipped[0]}."
        )
    return [{"text": read_text(file)} for file in texts]


def _repository(source: Source, path: Path) -> Sequence[Record]:
    local = path.is_dir()
    try:
        return datasets.load_dataset(
            str(path.resolve()) if local else source.location, source.subset, split=source.split
        )
    except Exception as error:  # datasets has no common class for a failed download
        if isinstance(error, ValueError) and re.search("split|config", str(error), re.IGNORECASE):
            remedy = f"Set data.splits.{source.key.removeprefix('data.')} or data.subset."
            raise UserError(f"{source}: {first_line(error)} {remedy}") from None
        if local:
            raise UserError(f"{source} is not a data set's folder: {first_line(error)}. Name one file.") from None
        raise UserError(
            f"{source} is not a local path, and the Hugging Face Hub did not serve it ({type(error).__name__}).\n"
            f"Check the name, the network and your access to it, or give a local copy: {source.key}=PATH."
        ) from None


def _extension(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _plain(column: Any) -> str:
    return re.sub(r"\s+", "_", str(column).strip().lower())


def _text_columns(source: Source, present: Sequence[str]) -> tuple[str, ...]:
    wanted = [_plain(source.text_column)] if source.text_column else TEXT_COLUMNS
    found = [name for name in wanted if name in present]
    if len(found) == 1 or "text" in found:
        return (found[0],)
    if not found and {"question", "answer"} <= set(present) and not source.text_column:
        return "question", "answer"
    problem = "several columns that could be the text" if found else f"no column named {' or '.join(wanted[:2])}"
    raise UserError(f"{source} has {problem}. It has: {', '.join(present)[:200]}. Set data.text_column.")


def _text(source: Source, number: int, row: Record, columns: Sequence[str]) -> str:
    values = [row[column] for column in columns if row.get(column) is not None]
    if odd := [value for value in values if isinstance(value, bool) or not isinstance(value, str | int | float)]:
        raise UserError(f"{source}, row {number}: the text is of type {type(odd[0]).__name__}, not a string.")
    text = re.sub(r"\r\n?", "\n", " ".join(map(str, values))).strip()
    if re.search("[\ud800-\udfff]", text):
        raise UserError(f"{source}, row {number}: the text holds half of a surrogate pair. Mend or remove the row.")
    return text


def _label_column(source: Source, present: Sequence[str]) -> str:
    for name in map(_plain, source.label_columns or ()):
        if name in present:
            return name
    raise UserError(f"{source} has no column of labels. It has: {', '.join(present)[:200]}. Set data.label_column.")


def _label(source: Source, number: int, value: Any) -> str:
    """A label as text, in which 1, 1.0 and "1" are the same."""
    text = "" if value is None else str(value).strip()
    if not text or not isinstance(value, str | int | float) or value != value:
        raise UserError(f"{source}, row {number}: it needs one label, a word or a whole number, not {value!r:.40}.")
    if re.fullmatch(r"[+-]?\d{1,18}([.,]0{1,2})?", text):
        return str(int(re.split("[.,]", text)[0]))
    if isinstance(value, float):
        raise UserError(f"{source}, row {number}: the label {value} is not a class. Use words or whole numbers.")
    return text.lower() if text.lower() in ("true", "false") else text


def _lines(path: Path, source: Source) -> list[Record]:
    return [{"text": line} for line in read_text(path).split("\n") if line.strip()]


def _json(path: Path, source: Source) -> list[Record]:
    """An array of rows, or rows one after another, as in JSON Lines. A bare string is a row's text."""
    text, decoder, space = read_text(path), json.JSONDecoder(parse_constant=lambda _: None), re.compile(r"\s*")
    values: list[Any] = []
    position = 0
    while (position := space.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise UserError(f"{source}, line {error.lineno}: not valid JSON ({error.msg}).") from None
        values.append(value)
    rows = values[0] if len(values) == 1 and isinstance(values[0], list) else values
    for number, row in enumerate(rows):
        if not isinstance(row, dict | str):
            raise UserError(f"{source}, row {number}: expected an object or a string, found {type(row).__name__}.")
    return [{"text": row} if isinstance(row, str) else row for row in rows]


def _delimited(path: Path, source: Source) -> list[Record]:
    """The header is the first line that names a text column, under the delimiter that shows it."""
    text = read_text(path)
    wanted = {_plain(source.text_column)} if source.text_column else {*TEXT_COLUMNS, "question"}
    delimiters = "\t,;" if _extension(path) == ".tsv" else ",;\t"
    head = text.split("\n", 50)[:50]
    headers = (
        (start, delimiter)
        for start, line in enumerate(head)
        for delimiter in delimiters
        if wanted & set(map(_plain, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])))
    )
    start, delimiter = next(headers, (0, delimiters[0]))
    body = text.split("\n", start)[-1]
    if delimiter == "\t":
        body = _with_bare_quotes_escaped(body)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, skipinitialspace=True, strict=True)
    records: list[Record] = []
    try:
        header = next(reader, [])
        names = [_plain(name) for name in header if name.strip()]
        if len(set(names)) < len(names):
            raise UserError(f"{source}: two columns have the same name. Rename one.")
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise csv.Error(f"{len(cells)} cells under {len(header)} columns")
            if any(cell.strip() for cell in cells):
                records.append(dict(zip(header, cells, strict=False)))
    except csv.Error as error:
        remedy = "Put quotes around a text that has a delimiter or a quote, and double the quotes inside it."
        raise UserError(f"{source}, line {start + reader.line_num}: {error}. {remedy}") from None
    return records


def _with_bare_quotes_escaped(body: str) -> str:
    """Many TSV files quote nothing. Where every line is a whole row, a quote that closes no cell is text."""
    lines = [line.split("\t") for line in body.split("\n")]
    if len(lines[0]) == 1 or any(len(cells) != len(lines[0]) for cells in lines if cells != [""]):
        return body

    def quoted(cell: str) -> str:
        return cell if re.fullmatch(r' *"([^"]|"")*+"|[^"]*', cell) else '"' + cell.replace('"', '""') + '"'

    return "\n".join("\t".join(map(quoted, cells)) for cells in lines)


def _parquet(path: Path, source: Source) -> Sequence[Record]:
    import pyarrow.parquet

    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        return pyarrow.parquet.read_table(file).to_pylist()


_READERS: dict[str, Callable[[Path, Source], Sequence[Record]]] = {
    ".txt": _lines,
    ".jsonl": _json,
    ".ndjson": _json,
    ".json": _json,
    ".csv": _delimited,
    ".tsv": _delimited,
    ".parquet": _parquet,
}

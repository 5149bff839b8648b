"""Data sets that the `datasets` library resolves: those on the Hub, and folders whose README lists their files."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import datasets

from unlearn_lab.data.folders import NoSuchSubset, no_such_split
from unlearn_lab.data.size import require_room
from unlearn_lab.data.source import Record, Source, without_inner_nulls
from unlearn_lab.errors import UserError, first_line
from unlearn_lab.models.hub import offline_if_unreachable

_COMMIT = r"[0-9a-f]{40}"


def lists_its_files(folder: Path) -> bool:
    readme = folder / "README.md"
    return readme.is_file() and bool(re.match(rb"(?s)\W*---\s(.*\n)?configs:.*\n---", readme.read_bytes()))


def listed_files(source: Source, folder: Path) -> list[Path]:
    """List the files that `datasets` would read for the source's subset and split, in its order."""
    try:
        splits = datasets.load_dataset_builder(str(folder.resolve()), source.subset).config.data_files
    except Exception as error:  # datasets has no common class of errors
        if isinstance(error, ValueError) and "config" in str(error).lower():
            raise NoSuchSubset(f"{source}: {first_line(error)} Set data.subset.") from None
        raise UserError(f"{source} lacks the files that its README.md lists: {first_line(error)}") from None
    if source.split not in splits:
        raise no_such_split(source, map(str, splits))
    return [Path(file) for file in splits[source.split]]


def load_records(source: Source, folder: Path | None = None) -> Sequence[Record]:
    """Load the rows of a Hub id, or of a folder, with `datasets`."""
    location = str(folder.resolve()) if folder else source.location
    try:
        with TemporaryDirectory() if folder else offline_if_unreachable(datasets.config) as cache:
            # A user's own rows must not stay behind in the cache of `datasets`.
            options = {"cache_dir": cache} if folder else {"revision": source.revision}
            load = partial(datasets.load_dataset, location, source.subset, split=source.split, **options)
            rows = load()
            if rows.info.builder_name == "csv":  # its reader would take `007` for a number, and `NA` for no value
                texts = datasets.Features(dict.fromkeys(rows.column_names, datasets.Value("string")))
                rows = load(keep_default_na=False, features=texts)
            if folder:
                require_room(source, [rows.data.nbytes])
                return without_inner_nulls(rows.to_list())
    except UserError:
        raise
    except Exception as error:  # datasets has no common class for a failed download
        if isinstance(error, ValueError) and re.search("split|config", str(error), re.IGNORECASE):
            remedy = f"Set data.splits.{source.key.removeprefix('data.')} or data.subset."
            raise UserError(f"{source}: {first_line(error)} {remedy}") from None
        if folder:
            raise UserError(f"{source} is not a data set's folder: {first_line(error)}. Name one file.") from None
        raise UserError(
            f"{source} is not a local path, and the Hugging Face Hub did not serve it ({type(error).__name__}).\n"
            f"Check the name, the network and your access to it, or give a local copy: {source.key}=PATH."
        ) from None
    if re.fullmatch(_COMMIT, source.revision or "") and commit_of(rows) not in (None, source.revision):
        raise UserError(
            f"The Hub did not serve {source} at {source.revision}, and the cache has only {commit_of(rows)}."
        )
    return rows


def commit_of(rows: object) -> str | None:
    """Return the Hub commit of rows that `datasets` has loaded, which is the name of their folder in its cache."""
    folders = (Path(file["filename"]).parent.name for file in getattr(rows, "cache_files", ()))
    return next((name for name in folders if re.fullmatch(_COMMIT, name)), None)

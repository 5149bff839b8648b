"""Decides which files of a folder, or of a pattern's matches, hold a source's rows, and in which order."""

import glob
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from unlearn_lab.data.formats import READERS
from unlearn_lab.data.source import Source
from unlearn_lab.data.textfile import extension
from unlearn_lab.errors import UserError, notify
from unlearn_lab.store.entries import is_entry_name
from unlearn_lab.store.written import written_in

PROSE = (".txt", ".md", ".markdown")
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_PARTS = {"forget", "retain", "holdout"}
_FILLERS = {"of", "part", "shard", "data", "set", "split"}  # in `train_set-part-01`, only `train` matters
_SHARD = re.compile(r"(.*?)(\d+)-of-(\d+)")
_BOOKKEEPING = re.compile(
    r"(?i)readme\.md|(dataset_infos?|dataset_dict|state)\.json|cache-\w+\.arrow|~\$.*"
    r"|(?-i:(LICEN[CS]E|COPYING|CHANGELOG|CITATION|CONTRIBUTING|CODE_OF_CONDUCT)\.(md|txt))"
)


_ALSO_OURS = (
    "runs/*/tuning",
    "runs/*/sweep-*.id",
    "runs/*/multirun.yaml",
    "wandb/*run*",
    "wandb/debug*",
    "wandb/cache",
)


class NoSuchSubset(UserError):
    """A folder has no file of the subset that was asked for."""


def matched_files(source: Source) -> list[Path]:
    """List the files of rows that a pattern such as `set/part-*.jsonl` matches."""
    found = map(Path, glob.glob(str(Path(source.location).expanduser()), recursive=True))  # noqa: PTH207
    files = list(dict.fromkeys(file for one in found for file in (files_in(one) if one.is_dir() else [one])))
    if not (files := _of_one_kind(source, in_natural_order(files))):
        raise UserError(f"{source} matches no file of rows. Check the pattern (it is read from {Path.cwd()}).")
    root = next(parent for parent in files[0].parents if all(file.is_relative_to(parent) for file in files))
    if len(splits := {_split_of(file.relative_to(root), _SPLITS, sure=True) for file in files} - {None}) > 1:
        raise UserError(f"{source} matches files of the splits {_listed(splits)}. Give a pattern for one of them.")
    return checked(source, files)


def folder_files(source: Source, folder: Path) -> list[Path]:
    """List the files in the folder that hold the source's subset and split."""
    if source.subset and (folder / source.subset).is_dir():
        folder /= source.subset
    elif source.subset not in (None, "", "default"):  # the Hub's name for a data set's only config
        names = _listed(path.name for path in folder.iterdir() if path.name[0] != ".")
        raise NoSuchSubset(f"{source} has no file or folder for the subset {source.subset}. It has: {names}.")
    if (folder / "dataset_dict.json").exists():  # `save_to_disk` wrote a folder for each split, under any name
        splits = [path.name for path in folder.iterdir() if path.is_dir()]
        if source.split not in splits:
            raise no_such_split(source, splits)
        folder /= source.split
    if not (files := _of_one_kind(source, in_natural_order(files_in(folder)))):
        raise UserError(f"{source} holds no file of rows. These kinds are read: {', '.join(READERS)}.")
    return checked(source, _of_split(source, folder, files))


def subset_file(folder: Path, subset: str) -> Path | None:
    """Find the file that is named after the subset, such as `forget10.json` in the TOFU benchmark's folder."""
    kinds = sorted(READERS, key=[".txt", ".jsonl", ".json", ".csv", *READERS].index)
    return next((file for kind in kinds for file in sorted(folder.glob(f"{glob.escape(subset)}{kind}*"))), None)


def files_in(folder: Path) -> list[Path]:
    """List all files below the folder, apart from hidden ones."""
    found = map(Path, glob.glob("**", root_dir=folder, recursive=True))  # noqa: PTH207 (it follows links)
    return [folder / path for path in found if (folder / path).is_file() and "__MACOSX" not in path.parts]


def is_named_for_a_split(file: Path, source: Source) -> bool:
    return _split_of(Path(file.name), {source.split.lower(): source.split} | _SPLITS, sure=True) is not None


def in_natural_order(files: Iterable[Path]) -> list[Path]:
    """Sort files by name, with numbers compared by value, so that `part-2` comes before `part-10`."""

    def key(file: Path) -> Any:
        return [re.sub(r"[0-9]+", lambda number: number[0].zfill(40), part) for part in file.parts], file

    return sorted(files, key=key)


def _of_one_kind(source: Source, files: Sequence[Path]) -> list[Path]:
    """Keep either the prose files or the files of records (tables and JSON), never both.

    Prose is kept if it has more files, unless a file of records is Parquet, Arrow or named for a split.
    """
    files = [file for file in _without_results(source, files) if not _BOOKKEEPING.fullmatch(file.name)]
    prose = [file for file in files if extension(file) in PROSE]
    records = [file for file in files if extension(file) in READERS and extension(file) not in PROSE]
    published = any(extension(f) in (".parquet", ".arrow") or is_named_for_a_split(f, source) for f in records)
    kept = prose if len(prose) > len(records) and not published else records
    if kept and (skipped := sorted(set(files) - set(kept))):
        notify(f"{source}: skipped {len(skipped):,} of its {len(files):,} files for their kind: {_names(skipped)}.")
    return kept


def _without_results(source: Source, files: Sequence[Path]) -> list[Path]:
    """Leave out what a command has written among the files, as it does if `output_dir` is the data's own folder."""
    inside = Path(source.location).expanduser()
    ours: set[Path] = set()
    for folder in {parent for file in files for parent in file.parents} - {*inside.parents}:
        ours.update(folder / name for name in written_in(folder))
        if (folder / "store/.bases").is_dir() or any(folder.glob("runs/*/*/job.json")):  # an output_dir
            ours.update(path for path in folder.glob("store/*/*") if is_entry_name(path))
            ours.update(path.parent for name in ("job", "calibration") for path in folder.glob(f"runs/*/*/{name}.json"))
            ours.update(path for pattern in _ALSO_OURS for path in folder.glob(pattern))
    if results := {file for file in files if ours.intersection((file, *file.parents))}:
        notify(f"{source}: skipped the results that are kept in it.")
    return [file for file in files if file not in results]


def _of_split(source: Source, folder: Path, files: list[Path]) -> list[Path]:
    names = {file: file.relative_to(folder) for file in files}
    prose, wanted = extension(files[0]) in PROSE, _SPLITS.get(source.split.lower(), source.split.lower())
    parts = {_split_of(name, {part: part for part in _PARTS}, sure=prose) for name in names.values()} - {None}
    if len(parts) > 1 and wanted not in parts:
        raise no_such_split(source, parts)
    # The Hub names a shard `data/<split>-00000-of-00002`, whatever the split is called.
    hubs = {
        shard[1].lower() for name in names.values() if (shard := re.match(r"data/(\w+)-\d{5}-of-", name.as_posix()))
    }
    words = {word: word for word in (*(hubs - _FILLERS), wanted)} | (
        {part: part for part in _PARTS} if wanted in parts else _SPLITS
    )
    splits = {file: _split_of(name, words, sure=False) for file, name in names.items()}
    # A word such as `training` in a document's name is its topic, unless the names are otherwise the same.
    if prose and (None in splits.values() or len({frozenset(_words(n.stem)) - {*words} for n in names.values()}) > 1):
        splits = {file: _split_of(name, words, sure=True) for file, name in names.items()}
    found, unnamed = set(splits.values()) - {None}, [file for file in files if splits[file] is None]
    meant = len(found) > 1 or any(_split_of(name, words, sure=True) for name in names.values())
    if prose and found and 2 * len(unnamed) >= len(files) and len(found) == 1:
        notify(f"{source}: read all documents, also {_names(set(files) - set(unnamed))}, whose path names a split.")
        return files
    if not meant and (unnamed or prose):
        if found - {wanted} and not prose:
            raise UserError(
                f"{source}: {_names(set(files) - set(unnamed))} may be another split. Name the files to read."
            )
        return files
    if wanted not in found:
        raise no_such_split(source, found)
    if prose and 2 * len(unnamed) >= len(files):
        raise UserError(f"{source} has files that are named for a split among its documents. Name the files to read.")
    if unnamed:
        notify(f"{source}: skipped {len(unnamed):,} files that name no split: {_names(unnamed)}.")
    return [file for file in files if splits[file] == wanted]


def _split_of(name: Path, splits: dict[str, str], sure: bool) -> str | None:
    """Return the split that a word in the file's folder or name stands for. If `sure`, it must be the only word."""
    for part in (*name.parts[:-1], name.name[: name.name.lower().rindex(extension(name))]):
        whole = re.sub(r"-\d+-of-\d+.*", "", part)
        words = [whole.lower()] if whole.lower() in splits else _words(whole)
        if (own := [word for word in words if word in splits]) and not (sure and len(words) > 1):
            return splits[own[-1]]
    return None


def _words(name: str) -> list[str]:
    """Split a name into words without the fillers: `train_set-part-01`, `TrainData` and `trainset` all give `train`."""
    found = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    bare = (re.sub(rf"^({'|'.join(_SPLITS)})(set|data|dataset)$", r"\1", word) for word in found)
    return [word for word in bare if word not in _FILLERS]


def checked(source: Source, files: Sequence[Path]) -> list[Path]:
    """Drop the files that copy another in a second format, and tell the user of any missing shard."""
    alike, shards = defaultdict(list), defaultdict(set)
    for file in files:
        alike[file.parent, file.name[: file.name.lower().rindex(extension(file))]].append(file)
    for parent, stem in alike:
        if shard := _SHARD.match(stem):
            shards[parent / shard[1], int(shard[3])].add(int(shard[2]))
    for (_, total), numbers in shards.items():
        if len(numbers) < total:
            notify(f"{source} has only {len(numbers):,} of the {total:,} shards that its files' names count.")
    kept = [min(copies, key=lambda file: list(READERS).index(extension(file))) for copies in alike.values()]
    if copies := sorted(set(files) - set(kept)):
        notify(f"{source}: skipped {_names(copies)}, since it has files of the same names in another format.")
    return kept


def no_such_split(source: Source, splits: Iterable[Any]) -> UserError:
    setting = source.key.replace("data.", "data.splits.")
    return UserError(
        f"{source} has the splits {_listed(splits)}, and not {source.split}. Set {setting}, or name a file."
    )


def _listed(names: Iterable[Any]) -> str:
    return ", ".join(sorted(names))[:300]


def _names(files: Iterable[Path]) -> str:
    names = sorted(file.name for file in files)
    return ", ".join(names[:3]) + (" and others" if names[3:] else "")

"""Writes files into a folder that may hold a user's own too, such as a report's, and keeps a record of them.

The record has the SHA-256 of each file. A file is replaced or deleted only while it has that hash, so neither a user's
own file nor their edit to one of ours is lost.
"""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from unlearn_lab.errors import UserError
from unlearn_lab.migration import unrecorded
from unlearn_lab.store.files import file_digest, locked, write_bytes, write_json

FORMAT, RECORD = 1, ".unlearn_lab.json"


def publish(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write the files, each under its path within the folder, and delete those of the last call that they lack.

    A user's file that is in the way is named in an error, but only after all the others are written. An old page may
    show rows that the new one hides.
    """
    hashes = {name: [hashlib.sha256(content).hexdigest()] for name, content in files.items()}
    with locked(folder / ".unlearn_lab.lock", f"another command, which is writing to {folder}"):
        earlier = written_in(folder)
        theirs = [name for name in files if name not in earlier and not _is_free(folder / name, hashes[name])]
        hashes = {name: own for name, own in hashes.items() if name not in theirs}
        # The old and the new hashes are both recorded first, so that the files are known after a crash too.
        both = {name: earlier.get(name, []) + hashes.get(name, []) for name in earlier | hashes}
        write_json(folder / RECORD, {"format": FORMAT, "files": both})
        for name in hashes:
            (folder / name).parent.mkdir(exist_ok=True)
            write_bytes(folder / name, files[name])
        for name in earlier.keys() - files.keys():
            (folder / name).unlink()
        write_json(folder / RECORD, {"format": FORMAT, "files": hashes})
    if theirs:
        raise UserError(
            f"{folder / theirs[0]} is your own file, or you have edited it, so it was kept in place of the new one. "
            "Move it and run the command again, or use another folder."
        )


def _is_free(path: Path, hashes: list[str]) -> bool:
    return not path.exists() or (path.is_file() and file_digest(path) in hashes)


def record_all(folder: Path) -> None:
    """Record every file of a folder that we have just made."""
    write_json(
        folder / RECORD, {"format": FORMAT, "files": {path.name: [file_digest(path)] for path in folder.iterdir()}}
    )


def written_in(folder: Path) -> dict[str, list[str]]:
    """Map the path of each file in the folder that is still as `publish` wrote it to its hash."""
    recorded = None
    with suppress(OSError, ValueError, KeyError, TypeError):  # without a record, no file counts as ours
        recorded = dict(json.loads((folder / RECORD).read_bytes())["files"])
    names = unrecorded.published(folder) if recorded is None else recorded
    inside = (name for name in names if not (Path(name).is_absolute() or ".." in Path(name).parts))
    found = {name: file_digest(folder / name) for name in inside if (folder / name).is_file()}
    return {name: [own] for name, own in found.items() if recorded is None or own in recorded[name]}

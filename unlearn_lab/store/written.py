"""Writes files into a folder that may hold a user's own too, such as a report's, and keeps a record of them.

The record has the SHA-256 of each file. A file is replaced or deleted only while it has that hash, so neither a user's
own file nor their edit to one of ours is lost.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from unlearn_lab.errors import UserError
from unlearn_lab.store.files import file_digest, locked, write_bytes, write_json

FORMAT, RECORD = 1, ".unlearn_lab.json"


def publish(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write the files, each under its path within the folder, and delete those of the last call that they lack."""
    hashes = {name: [hashlib.sha256(content).hexdigest()] for name, content in files.items()}
    with locked(folder / ".unlearn_lab.lock", f"another command, which is writing to {folder}"):
        earlier = written_in(folder)
        for name in files.keys() - earlier.keys():
            if (path := folder / name).exists() and not (path.is_file() and file_digest(path) in hashes[name]):
                raise UserError(f"{path} is your own file, or you have edited it. Move it, so that it is not lost.")
        # The old and the new hashes are both recorded first, so that the files are known after a crash too.
        both = {name: earlier.get(name, []) + hashes.get(name, []) for name in earlier | hashes}
        write_json(folder / RECORD, {"format": FORMAT, "files": both})
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            write_bytes(folder / name, content)
        for name in earlier.keys() - files.keys():
            (folder / name).unlink()
        write_json(folder / RECORD, {"format": FORMAT, "files": hashes})


def written_in(folder: Path) -> dict[str, list[str]]:
    """Map the path of each file in the folder that is still as `publish` wrote it to its hash."""
    recorded = None
    with suppress(OSError, ValueError, KeyError, TypeError):  # without a record, no file counts as ours
        recorded = dict(json.loads((folder / RECORD).read_bytes())["files"])
    names = _of_earlier_releases(folder) if recorded is None else recorded
    inside = (name for name in names if not (Path(name).is_absolute() or ".." in Path(name).parts))
    found = {name: file_digest(folder / name) for name in inside if (folder / name).is_file()}
    return {name: [own] for name, own in found.items() if recorded is None or own in recorded[name]}


def _of_earlier_releases(folder: Path) -> list[str]:
    """List what a release that kept no record wrote: a report's page links to its files, and trials have a header."""
    page, trials = (
        path.read_bytes() if path.is_file() else b"" for path in (folder / "index.html", folder / "trials.csv")
    )
    if b'<meta name="generator" content="unlearn_lab">' in page[:1000]:
        return ["index.html", *(link.decode() for link in re.findall(rb'href="((?:figures|tables)/[^"]+)"', page))]
    return ["trials.csv", "trials.png"] * trials.startswith(b"search,trial,overrides,score,gap,fall,best")

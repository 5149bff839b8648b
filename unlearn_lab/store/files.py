"""Hashing, writing and locking files so that several jobs can share a folder."""

import errno
import hashlib
import json
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from unlearn_lab.errors import notify

LEASE_SECONDS = 120
DRAFT = ".unlearn_lab-draft"  # the ending of a file or folder while it is being written
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # from Lustre without `flock`, or NFS without locking


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1))


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_bytes(path: Path, content: bytes) -> None:
    """Replace the file in one step, so that a reader sees the old content or the new, and never a part."""
    draft = path.with_name(path.name + DRAFT)
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def follow_umask(folder: Path) -> None:
    """Give the weight files in a new folder the permissions that its other files get. safetensors writes 0600."""
    for path in folder.glob("*.safetensors"):
        with suppress(PermissionError):  # the file is a colleague's, or the file system has no modes
            path.chmod(folder.stat().st_mode & 0o666)


@contextmanager
def locked(path: Path, holder: str | None = None) -> Iterator[None]:
    """Hold the system's lock on `path`, which ends with the process, and delete the file afterwards.

    If another process has the lock, wait for it and name it as `holder`; with no `holder`, raise filelock's `Timeout`.
    On a file system with no locks, the holder keeps renewing a lease instead, which runs out if the holder is killed.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        try:
            _acquire(lock := FileLock(path, fallback_to_soft=False), holder)
            held.callback(lock.release)
            held.callback(_remove, path)  # filelock sees when the file that it has locked is gone, and makes a new one
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            _remove(path)
            _acquire(lease := SoftFileLease(_lease_of(path), lease_duration=LEASE_SECONDS), holder)
            held.callback(lease.release)
        yield


def _acquire(lock: BaseFileLock, holder: str | None) -> None:
    try:
        lock.acquire(timeout=5 if holder else 0)
    except Timeout:
        if not holder:
            raise
        notify(f"Waiting for {holder}.")
        lock.acquire()


def _remove(path: Path) -> None:
    with suppress(OSError):  # Windows cannot delete an open file
        path.unlink()


def _lease_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.lease")


def is_locked(path: Path) -> bool:
    """Tell whether a living process holds the lock. This leaves no new file, and deletes an unheld lock file."""
    try:
        if path.exists() or _lease_of(path).exists():
            with locked(path):
                pass
    except Timeout:
        return True
    return False


def read_json(path: Path) -> dict[str, Any]:
    """Read a record, or return {} if it is missing or damaged. A damaged one is named where it is really needed."""
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    return {}


def write_shared(path: Path, value: Any) -> None:
    """Write a JSON file that several jobs may be writing at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    write_json(own := path.with_suffix(f".{uuid.uuid4().hex}"), value)
    own.replace(path)


def arrays_in(path: Path) -> list[np.ndarray]:
    with np.load(path, allow_pickle=False) as arrays:
        return list(arrays.values())

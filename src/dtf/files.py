"""Files that appear whole or not at all."""

import hashlib
import os
import socket
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from dtf.errors import DtfError, kind_of_write_error

Result = TypeVar("Result")


def write_whole(path: Path, write: Callable[[Path], Result]) -> Result:
    """Let `write` fill a temporary file, make it durable, and rename it to `path`. Returns what `write` does."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        result = write(temporary)
        _sync(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    sync_directory(path.parent)
    return result


def cannot_write(path: object, error: OSError) -> DtfError:
    """The error to raise for a failed write to `path`."""
    text = f"Cannot write {path}, on {socket.gethostname()}: {error}. Free some space, or name another file."
    return kind_of_write_error(error)(text)


def why_unwritable(folder: Path) -> str | None:
    """Why no file can be written in `folder`; None if one can. It tries, since free space does not show a quota."""
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(bytes(4096))
    except OSError as error:
        return error.strerror
    return None


def sync_directory(directory: Path) -> None:
    """Make the names in a directory durable."""
    with suppress(OSError):  # Some file systems cannot.
        _sync(directory)


def sha256(path: Path) -> str:
    """A file's SHA-256, in hexadecimal."""
    digest = hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(1 << 22):
            digest.update(chunk)
    return digest.hexdigest()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

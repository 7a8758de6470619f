"""Replaces saved weights only by new ones that are whole and finite."""

import fcntl
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import safetensors

from dtf.checkpoint.format import finite
from dtf.errors import Diverged
from dtf.files import sync_directory

_PREFIX, _LOCK = ".dtf-partial-", ".lock"
#: Not every cluster's file system shares its locks, so another machine's save counts as killed only after this long.
_IDLE_S = 3600


@contextmanager
def staging(parent: Path) -> Iterator[Path]:
    """A hidden temporary folder in `parent`. Those that killed saves have left there are removed first."""
    parent.mkdir(parents=True, exist_ok=True)
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if _is_abandoned(folder):
                shutil.rmtree(folder)
    with tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent) as name, Path(name, _LOCK).open("wb", 0) as lock:
        with suppress(OSError):  # Some cluster file systems have no locks.
            fcntl.flock(lock, fcntl.LOCK_EX)
        lock.write(socket.gethostname().encode())
        yield Path(name)
    sync_directory(parent)


def swap(staged: Path, names: Sequence[str], old: Sequence[Path]) -> None:
    """Move the files of those `names` out of a `staging` folder, in place of the `old` ones beside it."""
    descriptor = os.open(folder := staged.parent, os.O_RDONLY)
    with ExitStack() as lock, ExitStack() as undo:
        lock.callback(os.close, descriptor)
        with suppress(OSError):  # Ranks that are not connected yet each save for themselves.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        # The old files are only renamed here, since to delete a large one takes seconds in which a kill could come.
        for path in {*old, *(folder / name for name in names)}:
            if path.exists() and [path.name] != names:
                undo.callback(path.rename(staged / f"old-{path.name}").replace, path)
        for name in names:
            undo.callback((staged / name).replace(folder / name).unlink)
        undo.pop_all()


def require_finite(found: finite.NonFinite, old: Sequence[Path], target: Path) -> None:
    """Raise if new weights have NaN or an infinity that the `old` files lack. Minus infinity may be a mask's."""
    if not old or not found:
        return
    masks = {name: [finite.MINUS_INFINITY] for name in found}
    expected = finite.union([masks, finite.scan(filter(_is_safetensors, old))])
    if problem := finite.first_new(found, expected):
        raise Diverged(
            f"{problem}, so these weights do not replace those in {target}. "
            "If you want to keep them, save them to another path."
        )


def _is_abandoned(folder: Path) -> bool:
    if time.time() - max(path.stat().st_mtime for path in (folder, *folder.iterdir())) > _IDLE_S:
        return True
    with (folder / _LOCK).open("r+b") as lock:
        if lock.read() != socket.gethostname().encode():
            return False
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True


def _is_safetensors(path: Path) -> bool:
    with suppress(safetensors.SafetensorError), safetensors.safe_open(path, "np"):
        return True
    return False

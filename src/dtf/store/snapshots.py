"""Checkpoints in memory. They are in the ordinary format, in a folder that outlives the ranks but not their launch."""

import errno
import fcntl
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from dtf.cluster.memory import free_memory
from dtf.store.shelf import Shelf

VARIABLE = "DTF_SNAPSHOTS"
_MEMORY = Path("/dev/shm")
_PREFIX = "dtf-snapshots-"


@contextmanager
def reserved() -> Iterator[str | None]:
    """A launch's folder; None where there is no /dev/shm. Those of launches that were killed outright are removed."""
    for old in _MEMORY.glob(f"{_PREFIX}*"):
        with suppress(OSError), _locked(old):
            if time.time() - old.stat().st_mtime > 10:  # A new one is not locked yet.
                shutil.rmtree(old)
    try:
        folder = tempfile.mkdtemp(prefix=_PREFIX, dir=_MEMORY)
    except OSError:
        yield None
        return
    try:
        with _locked(Path(folder)):
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


class MemoryShelf(Shelf):
    """The snapshots of the run in `directory`."""

    def __init__(self, directory: Path, env: Mapping[str, str]) -> None:
        self.exists = VARIABLE in env
        super().__init__(Path(env.get(VARIABLE, os.devnull), hashlib.sha256(bytes(directory)).hexdigest()[:16]), 1)

    def claim(self) -> None:
        """No other launch has this folder."""

    def require_room(self, size: int) -> None:
        """Loader workers need /dev/shm too, and what is in it counts against the job's memory."""
        room = min(shutil.disk_usage(self.directory.parent).free // 2, free_memory() // 4)
        if size > room:
            raise OSError(errno.ENOSPC, f"one takes {size / 1e6:,.1f} MB, and only {room / 1e6:,.1f} can be spared")

    def clear(self) -> None:
        shutil.rmtree(self.directory, ignore_errors=True)

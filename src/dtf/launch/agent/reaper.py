"""What must not outlast a supervisor, even one that was killed: its ranks, and their snapshots in memory."""

import fcntl
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_MEMORY = Path("/dev/shm")
_PREFIX = "dtf-snapshots-"


class Reaper:
    """A tiny process that kills the ranks if the supervisor dies, even by SIGKILL, on any POSIX system.

    It then removes `folder`.
    """

    def __init__(self, folder: str | None) -> None:
        script = 'while read -r line; do groups=$line; done; [ -z "$groups" ] || kill -s KILL -- $groups'
        # Again after a pause, as a rank may have been making a file in it.
        script += '; [ -z "$1" ] || { rm -rf -- "$1"; [ -z "$groups" ] || { sleep 1; rm -rf -- "$1"; }; }'
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", f"trap '' HUP INT TERM USR1; {script}", "sh", folder or ""],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

    def watch(self, groups: list[int]) -> None:
        """Set the process groups to kill."""
        assert self._process.stdin is not None
        with suppress(OSError):
            self._process.stdin.write(" ".join(f"-{pid}" for pid in groups).encode() + b"\n")

    def close(self) -> None:
        """Kill the watched groups, remove the folder, and wait for that."""
        self._process.communicate()


@contextmanager
def snapshot_folder() -> Iterator[str | None]:
    """Make a launch's folder for snapshots, and remove those of killed launches. None where there is no /dev/shm."""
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

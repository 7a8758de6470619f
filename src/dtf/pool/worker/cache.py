"""A worker's disk: downloads and environments that later jobs may want, within the lender's limit."""

import os
import shutil
import subprocess
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dtf.pool import transfer
from dtf.pool.connection import Connection
from dtf.pool.trees import Bundle, Tree

#: The time of change that marks a download as whole. Any write undoes it, and the file is then checked again.
_WHOLE_NS = 946_684_800 * 10**9


class Cache:
    def __init__(self, home: Path, limit_bytes: int | None) -> None:
        self.tasks, self._folder = home / "tasks", home / "cache"
        remove(self.tasks)
        for folder in (self.tasks, self._folder):
            folder.mkdir(exist_ok=True)
        self._sizes = {path.name: size_of(path) for path in self._folder.iterdir()}
        #: By default, half of what the disk would have free without us.
        self.limit_bytes = limit_bytes or (shutil.disk_usage(home).free + sum(self._sizes.values())) // 2
        self._users: Counter[str] = Counter()
        self._locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        self._lock = threading.Lock()

    @contextmanager
    def keeping(self, names: Collection[str]) -> Iterator[None]:
        with self._lock:
            self._users.update(names)
        try:
            yield
        finally:
            with self._lock:
                self._users -= Counter(names)

    @contextmanager
    def filling(self, name: str, check: Callable[[], None]) -> Iterator[Path]:
        """An entry that is being kept, for one task at a time. `check` may raise to end the wait."""
        with self._lock:
            lock = self._locks[name]
        while not lock.acquire(timeout=0.2):
            check()
        try:
            yield self._folder / name
        finally:
            self._sizes[name] = size_of(self._folder / name)
            lock.release()

    def fetch(self, connection: Connection, trees: Collection[Tree], progress: transfer.Progress) -> None:
        bundles = {bundle.key: bundle for tree in trees for bundle in tree.bundles}
        missing = [bundle for key, bundle in bundles.items() if not _is_whole(self._folder / key)]
        done, total = 0, sum(bundle.size for bundle in missing)
        self.make_room(total - sum(self._sizes.get(bundle.key, 0) for bundle in missing))

        def advance(size: int) -> None:
            nonlocal done
            progress(done := done + size, total)

        def get(bundle: Bundle) -> int:
            with self.filling(bundle.key, lambda: advance(0)) as path:
                if not _is_whole(path):
                    transfer.download(connection, bundle, path, advance)
                    os.utime(path, ns=(time.time_ns(), _WHOLE_NS))
            return 0

        sum(transfer.in_parallel(get, missing))

    def place(self, tree: Tree, folder: Path, *, link: bool = False, skip: Collection[str] = ()) -> None:
        for bundle in tree.bundles:
            os.utime(source := self._folder / bundle.key, ns=(time.time_ns(), _WHOLE_NS))
            transfer.unpack(bundle, source, lambda path: None if path in skip else folder / path, link=link)

    def make_room(self, more_bytes: int) -> bool:
        """Drop the entries that were used longest ago, until `more_bytes` fit. Returns whether they do."""
        with self._lock:
            excess = sum(self._sizes.values()) + more_bytes - self.limit_bytes
            if excess > 0:
                for name in sorted(self._sizes.keys() - self._users.keys(), key=self._used_at):
                    if excess > 0:
                        excess -= self._sizes.pop(name)
                        self._locks.pop(name, None)
                        remove(self._folder / name)
            return excess <= 0

    def _used_at(self, name: str) -> float:
        with suppress(OSError):
            return (self._folder / name).stat().st_atime
        return 0.0


def _is_whole(path: Path) -> bool:
    with suppress(FileNotFoundError):
        return path.stat().st_mtime_ns == _WHOLE_NS
    return False


def size_of(*paths: Path) -> int:
    """On the disk, with a file that has several names counted once."""
    if len(paths) == 1 and paths[0].is_file():
        return paths[0].stat().st_size
    counted = subprocess.run(["du", "-sckP", "--", *paths], capture_output=True).stdout
    return int(counted.splitlines()[-1].split()[0]) * 1024 if counted else 0


def remove(path: Path) -> None:
    """Whatever a job has made of it: rmtree fails on folders that are locked, or very deep."""
    if not path.is_dir():
        path.unlink(missing_ok=True)
    elif subprocess.run(["rm", "-rf", "--", path], capture_output=True).returncode:
        subprocess.run(["chmod", "-R", "u+rwX", "--", path], capture_output=True)
        subprocess.run(["rm", "-rf", "--", path], capture_output=True)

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
#: A disk with less than this free counts as full.
_FULL_BYTES = 1 << 20


class Cache:
    """A least-recently-used cache of downloaded bundles and virtual environments, on the worker's disk."""

    def __init__(self, data_dir: Path, limit_bytes: int | None) -> None:
        self.tasks, self._folder = data_dir / "tasks", data_dir / "cache"
        remove(self.tasks)
        for folder in (self.tasks, self._folder):
            folder.mkdir(exist_ok=True)
        self._sizes = {path.name: size_of(path) for path in self._folder.iterdir()}
        #: By default, half of what the disk would have free without us.
        self.limit_bytes = limit_bytes or (shutil.disk_usage(data_dir).free + sum(self._sizes.values())) // 2
        self._users: Counter[str] = Counter()
        self._locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        self._lock = threading.Lock()

    @contextmanager
    def pinning(self, names: Collection[str]) -> Iterator[None]:
        """Keep those entries from being evicted until the block ends."""
        with self._lock:
            self._users.update(names)
        try:
            yield
        finally:
            with self._lock:
                self._users -= Counter(names)

    @contextmanager
    def filling(self, name: str, check: Callable[[], None]) -> Iterator[Path]:
        """Lock a pinned entry for writing, and yield its path. `check` may raise to end the wait for the lock."""
        with self._lock:
            lock = self._locks[name]
        while not lock.acquire(timeout=0.2):
            check()
        try:
            yield self._folder / name
        finally:
            with suppress(OSError):  # The lock must be released all the same.
                self._sizes[name] = size_of(self._folder / name)
            lock.release()

    def fetch(self, connection: Connection, trees: Collection[Tree], progress: transfer.Progress) -> None:
        """Download the bundles of `trees` that are not in the cache yet."""
        bundles = {bundle.key: bundle for tree in trees for bundle in tree.bundles}
        missing = [bundle for key, bundle in bundles.items() if not _is_whole(self._folder / key)]
        total = sum(bundle.size for bundle in missing)
        coming = total - sum(self._sizes.get(bundle.key, 0) for bundle in missing)
        self.make_room(coming, free_bytes=coming)
        advance = transfer.accumulating(progress, total)

        def get(bundle: Bundle) -> None:
            with self.filling(bundle.key, lambda: advance(0)) as path:
                if not _is_whole(path):
                    transfer.download(connection, bundle, path, advance)
                    os.utime(path, ns=(time.time_ns(), _WHOLE_NS))

        list(transfer.in_parallel(get, missing))

    def place(self, tree: Tree, folder: Path, *, link: bool = False, skip: Collection[str] = ()) -> None:
        """Write a fetched tree's files into `folder`, except those in `skip`. With `link`, hard-link the large ones."""
        for bundle in tree.bundles:
            os.utime(source := self._folder / bundle.key, ns=(time.time_ns(), _WHOLE_NS))
            transfer.unpack(bundle, source, lambda path: None if path in skip else folder / path, link=link)

    @property
    def is_disk_full(self) -> bool:
        """Whether the disk itself is full, whatever the lender's limit."""
        return shutil.disk_usage(self._folder).free < _FULL_BYTES

    def make_room(self, more_bytes: int, *, free_bytes: int = 0) -> bool:
        """Drop the entries that were used longest ago, until `more_bytes` fit the limit. Returns whether they do.

        Entries also give way until the disk itself has `free_bytes` free.
        """
        with self._lock:
            excess = sum(self._sizes.values()) + more_bytes - self.limit_bytes
            wanted, dropped = max(excess, free_bytes + _FULL_BYTES - shutil.disk_usage(self._folder).free), 0
            for name in sorted(self._sizes.keys() - self._users.keys(), key=self._used_at) if wanted > 0 else ():
                if dropped < wanted:
                    dropped += self._sizes.pop(name)
                    self._locks.pop(name, None)
                    remove(self._folder / name)
            return dropped >= excess

    def _used_at(self, name: str) -> float:
        with suppress(OSError):
            return (self._folder / name).stat().st_atime
        return 0.0


def _is_whole(path: Path) -> bool:
    with suppress(FileNotFoundError):
        return path.stat().st_mtime_ns == _WHOLE_NS
    return False


def size_of(*paths: Path) -> int:
    """The bytes that `paths` take on the disk, with a file that has several names counted once."""
    if len(paths) == 1 and paths[0].is_file():
        return paths[0].stat().st_size
    counted = subprocess.run(["du", "-sckP", "--", *paths], capture_output=True).stdout
    return int(counted.splitlines()[-1].split()[0]) * 1024 if counted else 0


def unlock(folder: Path) -> None:
    """Give the worker back its access to all in a folder that no job is using. No link is followed."""
    subprocess.run(["chmod", "-R", "u+rwX", "--", folder], capture_output=True)


def remove(path: Path) -> None:
    """Delete a file or folder, whatever a job has made of it. `shutil.rmtree` fails on locked or very deep folders."""
    if not path.is_dir():
        path.unlink(missing_ok=True)
    elif subprocess.run(["rm", "-rf", "--", path], capture_output=True).returncode:
        unlock(path)
        subprocess.run(["rm", "-rf", "--", path], capture_output=True)

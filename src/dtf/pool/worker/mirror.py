"""A still copy of the files that a job has written, from which they are uploaded.

Only this module reads a job's directory once the job has run. The job may have made links to the lender's files, and
may be making one right now, so no name in there is ever followed.
"""

import os
import re
import stat
import time
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from posixpath import basename, dirname

from dtf.pool.trees import BLOB_BYTES, MOST_FILES, check_path, hash_of
from dtf.store.manifest import NAME as MANIFEST

#: A file that was changed this lately may be half written.
_SETTLE_S = 2.0
_CHECKPOINT = re.compile(r"((?:.*/)?checkpoints)/step-(\d{8,})/[^/]+")
#: These only grow, so any beginning of one is of use.
_LOG = re.compile(r".*(\.(log|jsonl|csv|tsv)|\.tfevents\.[^/]*)")
_SCRATCH = re.compile(r"\.lock|\.writer|\..*\.partial|__pycache__")

#: A size, a time of change and an inode.
Look = tuple[int, int, int]


class Mirror:
    def __init__(self, job: Path, folder: Path, *, data: Collection[str], restored: Collection[str]) -> None:
        """Made before the job runs. What is in `job` is then not its own work, unless it was `restored`."""
        self._job, self._folder, self._data = job, folder, data
        folder.mkdir()
        self._given: dict[str, Look] = {}
        found = self._scan()
        self._given = {path: look for path, look in found.items() if path not in restored}
        self._copied: dict[str, Look] = {}
        for path in found.keys() - self._given.keys():
            self._take(path, found[path], is_still=bool(_CHECKPOINT.fullmatch(path)))
        self._on_server = dict(self._copied)
        #: The files that the last refresh could not take.
        self.left_out: list[str] = []

    @property
    def files(self) -> dict[str, Path]:
        return {path: self._copy_of(path) for path in self._copied}

    def note_upload(self) -> None:
        self._on_server = dict(self._copied)

    def refresh(self, *, is_over: bool, every_checkpoint: bool = False) -> bool:
        """Returns whether the copy is sound, and holds more than logs that the server has not."""
        found = self._scan()
        wanted = self._fit(found if every_checkpoint else _with_last_checkpoints(found))
        unsettled = set() if is_over else {path for path, look in wanted.items() if _is_unsettled(path, look)}
        # A new folder goes whole or not at all, as it may be another tool's checkpoint.
        half = {dirname(path) for path in unsettled} - {"", *map(dirname, self._copied)}
        unsettled |= {path for path in wanted if dirname(path) in half and not _LOG.fullmatch(path)}
        settled = {path: look for path, look in wanted.items() if path not in unsettled}
        is_news = any(look != self._on_server.get(path) for path, look in settled.items() if not _LOG.fullmatch(path))
        if not is_news and not is_over:
            return False
        for path in self._copied.keys() - wanted.keys():  # What is half written may be meant to take its place.
            if not unsettled or _CHECKPOINT.fullmatch(path):
                self._drop(path)
        # A checkpoint is deleted manifest first, so it is whole if that could be taken last. Logs come after that, so
        # that the metrics reach at least as far.
        for path in sorted(settled, key=lambda it: (bool(_LOG.fullmatch(it)), basename(it) == MANIFEST)):
            try:
                if settled[path] != self._copied.get(path):
                    self._take(path, settled[path], is_still=is_over or bool(_CHECKPOINT.fullmatch(path)))
            except (FileNotFoundError, NotADirectoryError, PermissionError, _Changed):
                if not is_over:
                    return False
                self.left_out.append(path)
        return is_news and (is_over or self._has_checkpoints())

    def _has_checkpoints(self) -> bool:
        """A scan that crosses the change from one checkpoint to the next can miss both."""
        before, now = (
            {it[1] for it in map(_CHECKPOINT.fullmatch, paths) if it} for paths in (self._on_server, self._copied)
        )
        return before <= now

    def _scan(self) -> dict[str, Look]:
        found, self.left_out, folders = {}, [], [""]
        while folders:
            prefix = folders.pop()
            for name, about in self._list(prefix):
                if (path := prefix + name) in self._data or _SCRATCH.fullmatch(name):
                    continue
                try:
                    if stat.S_ISDIR(about.st_mode):
                        folders.append(f"{check_path(path)}/")
                    elif not stat.S_ISREG(about.st_mode):
                        self.left_out.append(path)
                    elif _look(about) != self._given.get(path):
                        found[check_path(path)] = _look(about)
                except ValueError:
                    self.left_out.append(path)
        return found

    def _list(self, prefix: str) -> list[tuple[str, os.stat_result]]:
        entries = []
        try:
            with self._parent(prefix) as descriptor:
                for name in os.listdir(descriptor):  # noqa: PTH208
                    with suppress(FileNotFoundError):
                        entries.append((name, os.stat(name, dir_fd=descriptor, follow_symlinks=False)))
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            self.left_out.append(prefix)
        return entries

    def _fit(self, found: dict[str, Look]) -> dict[str, Look]:
        """Where there are too many for a tree, those in the fullest folders are left out."""
        siblings, kept, room = Counter(map(dirname, found)), dict[str, Look](), BLOB_BYTES * 0.7
        for path in sorted(found, key=lambda it: (siblings[dirname(it)], it)):
            if len(kept) < MOST_FILES and (room := room - len(path.encode()) - 24) > 0:
                kept[path] = found[path]
            else:
                self.left_out.append(path)
        return kept

    def _take(self, path: str, look: Look, *, is_still: bool) -> None:
        (new := self._folder / "new").unlink(missing_ok=True)
        with self._parent(path) as parent:
            with suppress(OSError):  # Some file systems have no hard links.
                if is_still:
                    os.link(basename(path), new, src_dir_fd=parent, follow_symlinks=False)
            if not os.path.lexists(new):
                _copy(basename(path), parent, new, None if _LOG.fullmatch(path) else look)
        if not stat.S_ISREG(new.lstat().st_mode) or not os.access(new, os.R_OK):
            raise _Changed
        new.replace(self._copy_of(path))
        self._copied[path] = look

    def _drop(self, path: str) -> None:
        self._copy_of(path).unlink()
        del self._copied[path]

    def _copy_of(self, path: str) -> Path:
        return self._folder / hash_of(path.encode())

    @contextmanager
    def _parent(self, path: str) -> Iterator[int]:
        descriptor = os.open(self._job, os.O_RDONLY | os.O_DIRECTORY)
        try:
            for part in path.split("/")[:-1]:
                descriptor, outer = (
                    os.open(part, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=descriptor),
                    descriptor,
                )
                os.close(outer)
            yield descriptor
        finally:
            os.close(descriptor)


class _Changed(Exception):
    """A file is no longer what the scan found."""


def _copy(name: str, parent: int, target: Path, expected: Look | None) -> None:
    try:
        descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
    except OSError:
        raise _Changed from None
    try:
        if not stat.S_ISREG((about := os.fstat(descriptor)).st_mode):
            raise _Changed
        with target.open("xb") as copy:
            at = 0
            while at < about.st_size and (sent := os.sendfile(copy.fileno(), descriptor, at, about.st_size - at)):
                at += sent
        if expected not in (None, _look(os.fstat(descriptor))):
            raise _Changed
    finally:
        os.close(descriptor)


def _look(about: os.stat_result) -> Look:
    return about.st_size, about.st_mtime_ns, about.st_ino


def _is_unsettled(path: str, look: Look) -> bool:
    return abs(time.time() - look[1] / 1e9) < _SETTLE_S and not _LOG.fullmatch(path) and not _CHECKPOINT.fullmatch(path)


def _with_last_checkpoints(found: dict[str, Look]) -> dict[str, Look]:
    """Of each run's checkpoints, only the newest whole one."""
    places = {path: (match[1], int(match[2])) for path in found if (match := _CHECKPOINT.fullmatch(path))}
    last = dict(sorted(place for path, place in places.items() if basename(path) == MANIFEST)).items()
    return {path: look for path, look in found.items() if path not in places or places[path] in last}

"""Reading a job's directory once the job has run, which only this module does.

The job may have made links to the lender's files, and may be making one right now, so no name is ever followed.
"""

import json
import os
import re
import stat
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from posixpath import basename
from typing import NamedTuple

from dtf.pool.trees import check_path

_SCRATCH = re.compile(r"\.lock|\.writer|\..*\.partial|__pycache__")
_LONGEST_HEADER = 16 << 20


class Look(NamedTuple):
    size: int
    changed_ns: int
    inode: int


class Changed(Exception):
    """A file is no longer what the scan found."""


@dataclass
class Scan:
    files: dict[str, Look] = field(default_factory=dict)
    folders: set[str] = field(default_factory=set)
    #: Links, special files, and names that a tree cannot hold.
    others: list[str] = field(default_factory=list)


class JobDirectory:
    def __init__(self, root: Path, skipped: Collection[str]) -> None:
        self._root, self._skipped = root, skipped

    def scan(self) -> Scan:
        found, prefixes = Scan(), [""]
        while prefixes:
            prefix = prefixes.pop()
            try:
                entries = self._list(prefix)
            except Changed:
                found.others.append(prefix)
                continue
            for name, about in entries:
                if (path := prefix + name) in self._skipped or _SCRATCH.fullmatch(name):
                    continue
                try:
                    if stat.S_ISDIR(about.st_mode):
                        found.folders.add(check_path(path))
                        prefixes.append(f"{path}/")
                    elif stat.S_ISREG(about.st_mode):
                        found.files[check_path(path)] = _look(about)
                    else:
                        found.others.append(path)
                except ValueError:
                    found.others.append(path)
        return found

    def link(self, path: str, target: Path) -> bool:
        """False where the file system has no hard links."""
        with self._parent(path) as parent:
            try:
                os.link(basename(path), target, src_dir_fd=parent, follow_symlinks=False)
            except OSError:
                return False
        if not stat.S_ISREG(target.lstat().st_mode) or not os.access(target, os.R_OK):
            raise Changed
        return True

    def copy(self, path: str, target: Path, expected: Look | None) -> None:
        with self._open(path) as source, target.open("xb") as copy:
            at, size = 0, os.fstat(source).st_size
            while at < size and (sent := os.sendfile(copy.fileno(), source, at, size - at)):
                at += sent
            if expected not in (None, _look(os.fstat(source))):
                raise Changed

    def is_whole(self, path: str) -> bool | None:
        """Where its format can tell: zip files, which torch.save and NumPy's savez write, and safetensors."""
        with suppress(Changed), self._open(path) as file:
            size, start = os.fstat(file).st_size, os.pread(file, 8, 0)
            if start.startswith(b"PK\x03\x04") or (size < 4 and path.endswith((".pt", ".pth", ".ckpt", ".npz"))):
                return size > 22 and os.pread(file, 4, size - 22) == b"PK\x05\x06"
            if not path.endswith(".safetensors") or (length := int.from_bytes(start, "little")) > _LONGEST_HEADER:
                return None
            with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
                header = json.loads(os.pread(file, length, 8))
                ends = [it["data_offsets"][1] for key, it in header.items() if key != "__metadata__"]
                return bool(size == 8 + length + max(ends, default=0))
        return False

    def _list(self, prefix: str) -> list[tuple[str, os.stat_result]]:
        entries = []
        with self._parent(prefix) as folder:
            for name in os.listdir(folder):  # noqa: PTH208
                with suppress(FileNotFoundError, PermissionError):
                    entries.append((name, os.stat(name, dir_fd=folder, follow_symlinks=False)))
        return entries

    @contextmanager
    def _open(self, path: str) -> Iterator[int]:
        with self._parent(path) as parent:
            file = _open_in(parent, basename(path), os.O_NONBLOCK)
        try:
            if not stat.S_ISREG(os.fstat(file).st_mode):
                raise Changed
            yield file
        finally:
            os.close(file)

    @contextmanager
    def _parent(self, path: str) -> Iterator[int]:
        folder = os.open(self._root, os.O_RDONLY | os.O_DIRECTORY)
        try:
            for part in path.split("/")[:-1]:
                outer, folder = folder, _open_in(folder, part, os.O_DIRECTORY)
                os.close(outer)
            yield folder
        finally:
            os.close(folder)


def _open_in(folder: int, name: str, flags: int) -> int:
    try:
        return os.open(name, os.O_RDONLY | os.O_NOFOLLOW | flags, dir_fd=folder)
    except OSError:
        raise Changed from None


def _look(about: os.stat_result) -> Look:
    return Look(about.st_size, about.st_mtime_ns, about.st_ino)

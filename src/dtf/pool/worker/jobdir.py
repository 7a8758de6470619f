"""Reading a job's directory once the job has run, which only this module does.

The job may have made links to the lender's files, and may be making one right now, so no name is ever followed.
"""

import errno
import json
import os
import posixpath
import re
import stat
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from posixpath import basename
from typing import NamedTuple
from urllib.parse import quote

from dtf.pool.protocol.base import JOB_DIRECTORY
from dtf.pool.trees import check_path, hash_of

_SCRATCH = re.compile(r"\.lock|\.writer|\..*\.partial|\.dtf-partial-.*|\.dtf-shares|__pycache__")
_LONGEST_HEADER = 16 << 20
#: Linux's own limits: the bytes of a path, and the links that are followed in one.
_LONGEST_PATH, _MOST_LINKS = 4096, 40
#: Holds the files whose own paths a tree cannot.
RENAMED = "dtf-renamed"


class FileStamp(NamedTuple):
    """What tells one version of a file from another."""

    size: int
    changed_ns: int
    inode: int


class Changed(Exception):
    """A file is no longer what the scan found."""


@dataclass
class Scan:
    """What a walk of the job's directory found."""

    #: By their paths in a tree.
    files: dict[str, FileStamp] = field(default_factory=dict)
    folders: set[str] = field(default_factory=set)
    #: Special files, folders that cannot be read, and links that lead to no file of the job's.
    others: list[str] = field(default_factory=list)


class JobDirectory:
    """Lists, links and copies a job's files without following any symbolic link."""

    def __init__(self, root: Path, skipped: Collection[str]) -> None:
        self._root, self._skipped = root, skipped
        #: Where the last scan's files really are, by their paths in a tree.
        self._real: dict[str, str] = {}

    def scan(self, *, copies_links: bool = False) -> Scan:
        """Walk the directory. With `copies_links`, a link to one of the job's files counts as a copy of that file."""
        found, prefixes, files, links = Scan(), [""], dict[str, FileStamp](), dict[str, str]()
        while prefixes:
            prefix = prefixes.pop()
            try:
                entries = self._list(prefix)
            except Changed:
                found.others.append(prefix)
                continue
            for name, status, target in entries:
                if (path := prefix + name) in self._skipped or _SCRATCH.fullmatch(name):
                    continue
                if stat.S_ISDIR(status.st_mode) and len(path) < _LONGEST_PATH:
                    found.folders.add(path)
                    prefixes.append(f"{path}/")
                elif stat.S_ISREG(status.st_mode):
                    files[path] = _stamp(status)
                elif target is not None:
                    links[path] = target
                else:
                    found.others.append(path)
        self._real = {}
        # A file that is renamed now replaces the one that an earlier attempt left under that name.
        for path in sorted([*files, *links], key=lambda path: not path.startswith(f"{RENAMED}/")):
            if (real := self._resolve(path, links) if copies_links and path in links else path) in files:
                found.files[name := _storable(path)] = files[real]
                self._real[name] = real
            else:
                found.others.append(f"{path} -> {links[path]}")
        return found

    def _resolve(self, path: str, links: dict[str, str]) -> str:
        """Where a link leads, by the text of the scan's links alone."""
        for _ in range(_MOST_LINKS):
            link = next((start for start in accumulate(path.split("/"), posixpath.join) if start in links), None)
            if link is None:
                break
            path = posixpath.normpath(posixpath.join(posixpath.dirname(link), links[link]) + path.removeprefix(link))
            path = path.removeprefix(f"{JOB_DIRECTORY}/").removeprefix(f"{self._root}/")[:_LONGEST_PATH]
        return path

    def link(self, path: str, target: Path) -> bool:
        """Hard-link a scanned file to `target`. Returns False if the file system has no hard links."""
        with self._parent(path := self._real[path]) as parent:
            try:
                os.link(basename(path), target, src_dir_fd=parent, follow_symlinks=False)
            except OSError:
                return False
        if not stat.S_ISREG(target.lstat().st_mode) or not os.access(target, os.R_OK):
            raise Changed
        return True

    def copy(self, path: str, target: Path, expected: FileStamp | None) -> None:
        """Copy a scanned file to `target`. Raises `Changed` if its stamp is then not the `expected` one."""
        with self._open(path) as source, target.open("xb") as copy:
            at, size = 0, os.fstat(source).st_size
            while at < size and (sent := os.sendfile(copy.fileno(), source, at, size - at)):
                at += sent
            if expected not in (None, _stamp(os.fstat(source))):
                raise Changed

    def is_whole(self, path: str) -> bool | None:
        """Whether a file is completely written, or None if its format cannot tell.

        The formats that can are safetensors, and zip, which `torch.save` and NumPy's `savez` write.
        """
        with suppress(Changed), self._open(path) as file:
            size, start = os.fstat(file).st_size, os.pread(file, 8, 0)
            if start.startswith(b"PK\x03\x04") or (size < 4 and path.endswith((".pt", ".pth", ".ckpt", ".npz"))):
                return size > 22 and os.pread(file, 4, size - 22) == b"PK\x05\x06"
            if not path.endswith(".safetensors") or (length := int.from_bytes(start, "little")) > _LONGEST_HEADER:
                return None
            with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
                header = json.loads(os.pread(file, length, 8))
                ends = [tensor["data_offsets"][1] for key, tensor in header.items() if key != "__metadata__"]
                return bool(size == 8 + length + max(ends, default=0))
        return False

    def _list(self, prefix: str) -> list[tuple[str, os.stat_result, str | None]]:
        """Each entry's name, its status, and its target if it is a link."""
        entries = []
        with self._parent(prefix) as folder:
            for name in os.listdir(folder):  # noqa: PTH208
                with suppress(FileNotFoundError, PermissionError):
                    status = os.stat(name, dir_fd=folder, follow_symlinks=False)
                    entries.append((name, status, _target(folder, name) if stat.S_ISLNK(status.st_mode) else None))
        return entries

    @contextmanager
    def _open(self, path: str) -> Iterator[int]:
        with self._parent(path := self._real[path]) as parent:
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


def _storable(path: str) -> str:
    """The path itself if a tree can hold it, or else in percent-encoding, or else its hash and its end."""
    with suppress(ValueError):
        return check_path(path)
    quoted = re.sub(r"(?i)(?<![^/])\.(?=git(/|\Z))", "%2E", quote(os.fsencode(path)))
    with suppress(ValueError):
        return check_path(f"{RENAMED}/{quoted}")
    return f"{RENAMED}/{hash_of(quoted.encode())[:16]}-{basename(quoted)[-200:]}"


def _target(folder: int, name: str) -> str | None:
    with suppress(OSError):  # It may have stopped being a link.
        return os.readlink(name, dir_fd=folder)
    return None


def _open_in(folder: int, name: str, flags: int) -> int:
    try:
        return os.open(name, os.O_RDONLY | os.O_NOFOLLOW | flags, dir_fd=folder)
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EIO):  # The file is there all the same.
            raise
        raise Changed from None


def _stamp(status: os.stat_result) -> FileStamp:
    return FileStamp(status.st_size, status.st_mtime_ns, status.st_ino)

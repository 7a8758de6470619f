"""Checkpoints in a folder of a file system: a local one, a shared one, or one in memory."""

import errno
import hashlib
import os
import shutil
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from dtf import renames
from dtf.checkpoint.format.manifest import NAME, Manifest
from dtf.checkpoint.storage import fence
from dtf.checkpoint.storage.base import ROLLBACK, UNFINISHED, CheckpointStorage, steps_among
from dtf.cluster.memory import free_memory
from dtf.files import sync_directory, write_whole
from dtf.rpc.channel import SNAPSHOTS


class LocalStorage(CheckpointStorage):
    """Writes each checkpoint in place, in a folder `step-N` of `directory`."""

    @property
    def label(self) -> str:
        return str(self.directory)

    def prepare(self) -> None:
        if renames.is_gone(self._directory.parent):  # The script may have put another in its place.
            renames.follow(self._directory.parent)
        self.directory.mkdir(exist_ok=True)
        self._list_steps()

    def folders(self) -> list[int]:
        return steps_among(path.name for path in renames.pinned(self._directory).glob("step-*"))

    def steps(self) -> list[int]:
        return [step for step in self.folders() if (self._folder(step) / NAME).exists()]

    @contextmanager
    def _filling(self, step: int, files: Iterable[str]) -> Iterator[Path]:
        try:
            self._begin(step, files)
        except OSError:
            self._remove_if_empty(step)
            raise
        try:
            yield self._folder(step)
        except BaseException:
            self.guard()
            with suppress(OSError):
                self._discard(step, self._files_in(step))
            raise
        self._finish(step)
        sync_directory(renames.pinned(self._directory))

    def _is_outdated(self, steps: deque[int]) -> bool:
        """The script may have emptied the directory."""
        return not steps or not (self._folder(steps[-1]) / NAME).exists()

    def _open(self, step: int) -> Manifest:
        return Manifest.read(self.path(step))

    def _files_in(self, step: int) -> list[str]:
        """A link or a file with the folder's name is the user's, and is not looked into."""
        if (folder := self._folder(step)).is_symlink() or folder.is_file():
            return [os.curdir]
        return [path.name for path in folder.iterdir()] if folder.exists() else []

    def _read(self, step: int, file: str) -> bytes:
        with suppress(OSError):
            return (self._folder(step) / file).read_bytes()
        return b""

    def _create_folder(self, step: int, marker: bytes) -> None:
        self._folder(step).mkdir(parents=True)
        (self._folder(step) / UNFINISHED).write_bytes(marker)

    def _delete(self, step: int, file: str) -> None:
        (self._folder(step) / file).unlink(missing_ok=True)

    def _mark_unfinished(self, step: int) -> None:
        (self._folder(step) / NAME).replace(self._folder(step) / UNFINISHED)

    def _remove_if_empty(self, step: int) -> None:
        with suppress(OSError):
            self._folder(step).rmdir()

    def _rename(self, step: int, name: str) -> None:
        self._folder(step).rename(self._folder(step).with_name(name))

    def _read_rollback(self) -> bytes:
        with suppress(FileNotFoundError):
            return renames.pinned(self._directory / ROLLBACK).read_bytes()
        return b""

    def _write_rollback(self, text: bytes) -> None:
        write_whole(renames.pinned(self._directory / ROLLBACK), lambda path: path.write_bytes(text))

    def _read_rival_lease(self) -> bytes:
        with suppress(OSError):
            return renames.pinned(self._directory.with_name(fence.NAME)).read_bytes()
        return b""

    def _write_lease(self) -> None:
        lease = fence.new_lease(self._read_rival_lease(), self.label)
        write_whole(renames.pinned(self._directory.with_name(fence.NAME)), lambda path: path.write_bytes(lease))


class MemoryStorage(LocalStorage):
    """The newest snapshot of the run in `directory`, in /dev/shm or the like. It lasts until the launch ends."""

    is_durable = False

    def __init__(self, directory: Path, env: Mapping[str, str]) -> None:
        self.exists = SNAPSHOTS in env
        super().__init__(Path(env.get(SNAPSHOTS, os.devnull), hashlib.sha256(bytes(directory)).hexdigest()[:16]), 1)

    def claim(self) -> None:
        """No other launch has this folder."""

    def require_room(self, size: int) -> None:
        """Loader workers need /dev/shm too, and what is in it counts against the job's memory."""
        room = min(shutil.disk_usage(self.directory.parent).free // 2, free_memory() // 4)
        if size > room:
            raise OSError(errno.ENOSPC, f"one takes {size / 1e6:,.1f} MB, and only {room / 1e6:,.1f} can be spared")

    def _keep_aside(self, step: int, prefix: str, reason: str) -> None:
        """Only this launch writes here, and what is set aside would take up memory until its end."""
        shutil.rmtree(self.path(step), ignore_errors=True)

    def clear(self) -> None:
        """Delete the snapshot, to free its memory."""
        shutil.rmtree(self.directory, ignore_errors=True)

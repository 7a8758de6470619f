"""Checkpoints in a folder of a file system: a local one, a shared one, or one in memory."""

import errno
import hashlib
import os
import shutil
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from dtf import renames
from dtf.checkpoint.format.manifest import NAME
from dtf.checkpoint.storage import fence
from dtf.checkpoint.storage.base import ROLLBACK, UNFINISHED, CheckpointStorage, is_manifest_of, steps_among
from dtf.cluster.memory import free_memory
from dtf.files import sync_directory, write_whole
from dtf.rpc.channel import SNAPSHOTS


class LocalStorage(CheckpointStorage):
    """Writes each checkpoint in place, in a folder `step-N` of `directory`."""

    @property
    def label(self) -> str:
        return str(self.directory)

    def prepare(self) -> None:
        if renames.is_gone(run := self._directory.parent):  # The script may have put another in its place.
            renames.follow(run)
        self.directory.mkdir(parents=True, exist_ok=True)
        self._list_steps()

    def folders(self) -> list[int]:
        return steps_among(path.name for path in renames.pinned(self._directory).glob("step-*"))

    def steps(self) -> list[int]:
        return [step for step in self.folders() if (self.folder(step) / NAME).exists()]

    def begin(self, step: int, files: Iterable[str]) -> None:
        if renames.is_gone(self._directory.parent):  # On another host than rank 0's, whose disk has been wiped.
            self._directory.parent.mkdir(parents=True, exist_ok=True)
            self.prepare()
        try:
            super().begin(step, files)
        except OSError:
            self._remove_if_empty(step)
            raise

    def adopt(self, step: int, manifest: bytes) -> None:
        """Take on a checkpoint that other hosts have finished. Another one of that step is set aside."""
        if (present := self.read_manifest(step)) != manifest:
            if is_manifest_of(step, present):
                self._keep_aside(step, "extra", "is not the checkpoint that the other hosts have")
            self.folder(step).mkdir(parents=True, exist_ok=True)
            self._write_manifest(step, manifest)
            self._list_steps()
        self._delete(step, UNFINISHED)

    def _write_manifest(self, step: int, text: bytes) -> None:
        write_whole(self.folder(step) / NAME, lambda path: path.write_bytes(text))
        sync_directory(renames.pinned(self._directory))

    def _is_outdated(self, steps: deque[int]) -> bool:
        """The script may have emptied the directory."""
        return not steps or not (self.folder(steps[-1]) / NAME).exists()

    def _files_in(self, step: int) -> list[str]:
        """A link or a file with the folder's name is the user's, and is not looked into."""
        if (folder := self.folder(step)).is_symlink() or folder.is_file():
            return [os.curdir]
        return [path.name for path in folder.iterdir()] if folder.exists() else []

    def _read(self, step: int, file: str) -> bytes:
        with suppress(FileNotFoundError, NotADirectoryError):
            return (self.folder(step) / file).read_bytes()
        return b""

    def _create_folder(self, step: int, marker: bytes) -> None:
        self.folder(step).mkdir(parents=True)
        (self.folder(step) / UNFINISHED).write_bytes(marker)

    def _delete(self, step: int, file: str) -> None:
        (self.folder(step) / file).unlink(missing_ok=True)

    def _mark_unfinished(self, step: int) -> None:
        (self.folder(step) / NAME).replace(self.folder(step) / UNFINISHED)

    def _remove_if_empty(self, step: int) -> None:
        with suppress(OSError):
            self.folder(step).rmdir()

    def _rename(self, step: int, name: str) -> None:
        self.folder(step).rename(self.folder(step).with_name(name))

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


class ScratchStorage(LocalStorage):
    """Keeps only the last checkpoint that was written, in a folder in which nothing but this launch writes."""

    def __init__(self, directory: Path) -> None:
        super().__init__(directory, 1)
        self._last: int | None = None

    def claim(self) -> None:
        """No other launch has this folder."""

    def commit(self, step: int, manifest: bytes) -> None:
        super().commit(step, manifest)
        self._last = step

    def retire_old(self) -> None:
        self.clear(but=self._last)

    def clear(self, but: int | None = None) -> None:
        """Delete the checkpoints."""
        for step in set(self.folders()) - {but}:
            shutil.rmtree(self.folder(step), ignore_errors=True)
        self._list_steps()

    def _keep_aside(self, step: int, prefix: str, reason: str) -> None:
        shutil.rmtree(self.folder(step), ignore_errors=True)


class MemoryStorage(ScratchStorage):
    """The newest snapshot of the run in `directory`, in /dev/shm or the like. It lasts until the launch ends."""

    is_durable = False

    def __init__(self, directory: Path, env: Mapping[str, str]) -> None:
        #: The launch's folder in this host's memory, if it has one.
        self.root = Path(env[SNAPSHOTS]) if SNAPSHOTS in env else None
        super().__init__(Path(self.root or os.devnull, hashlib.sha256(bytes(directory)).hexdigest()[:16]))

    def require_room(self, size: int) -> None:
        """Loader workers need /dev/shm too, and what is in it counts against the job's memory."""
        room = min(shutil.disk_usage(self.directory.parent).free // 2, free_memory() // 4)
        if size > room:
            raise OSError(errno.ENOSPC, f"one takes {size / 1e6:,.1f} MB, and only {room / 1e6:,.1f} can be spared")

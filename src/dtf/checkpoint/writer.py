"""Writes snapshots of a run's state to storage, in a background thread."""

import os
import shutil
import socket
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

from dtf.checkpoint.format import tensors
from dtf.checkpoint.format.manifest import FileChecksum, Manifest
from dtf.checkpoint.format.tensors import TensorHeader
from dtf.checkpoint.origin import Origin
from dtf.checkpoint.storage.base import CheckpointStorage
from dtf.checkpoint.storage.fence import Superseded
from dtf.errors import DtfError, kind_of_write_error
from dtf.files import write_whole
from dtf.log import get_logger
from dtf.rpc import control
from dtf.rpc.channel import send_to_supervisor_and_wait

FROZEN = "frozen.safetensors"
_PATIENCE_S = 30

log = get_logger()


class LostRank(DtfError):
    """A rank has ended while its tensors were being gathered."""


class Snapshot(Protocol):
    """State that training can no longer change. If all ranks hold parts of it, all call its methods alike."""

    #: All that is not an array, as JSON.
    outline: Any
    #: Arrays that are the same object as another, such as tied weights: each name with that other's.
    aliases: dict[str, str]
    #: Whether this rank receives the arrays and writes the files.
    arrives_here: bool

    def files(self) -> dict[str, dict[str, TensorHeader]]:
        """By each file's name, the arrays that go into it, in order."""

    def frozen_digest(self) -> str | None:
        """A hash of what the file FROZEN would hold; None if there are no frozen parameters."""

    def from_rank_0(self, value: bool) -> bool:
        """Rank 0's `value`, on every rank that has a part of this snapshot."""

    def data(self, names: Iterable[str]) -> Iterator[Any]:
        """Yield each array's bytes where `arrives_here`. On other ranks, iterating only sends their parts."""


class AsyncWriter:
    """Writes one snapshot at a time, in the background."""

    def __init__(self, storage: CheckpointStorage, run: str) -> None:
        self.storage, self._run = storage, run
        #: From the beginning of the last snapshot to the end of its writing.
        self.cost_s = 0.0
        self._thread: threading.Thread | None = None
        self._frozen: tuple[str | None, Path, FileChecksum] | None = None
        #: Why the last write failed, if it did.
        self.error: DtfError | None = None
        self.superseded: Superseded | None = None
        self._logged_error = ""
        #: The chosen checkpoints that the run has gone on from, which each manifest lists.
        self.origins: list[Origin] = []

    def start(self, step: int, snapshot: Snapshot, taken_at: float) -> None:
        """Begin to write a snapshot. The previous write must have been joined."""
        self.error = DtfError(f"The checkpoint of step {step} was not finished, as a rank was lost.")
        if control.current().rank == 0 and self.storage.is_durable:
            send_to_supervisor_and_wait({"kind": "saving"})
        # Not a daemon: a script that ends, even with an exception, finishes its checkpoint first.
        self._thread = threading.Thread(
            target=self._try_writing, args=(step, snapshot, taken_at), name="dtf-checkpoint"
        )
        self._thread.start()

    @property
    def is_busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def join(self) -> None:
        """Wait for the write in progress, if there is one."""
        if self._thread is not None:
            self._thread.join(_PATIENCE_S)
            if self._thread.is_alive():
                log.warning("Still waiting for a checkpoint to be written to %s.", self.storage.label)
            self._thread.join()

    def open_newest(self) -> Manifest | None:
        """The storage's newest whole checkpoint, whose frozen weights later writes can link to."""
        if (manifest := self.storage.newest()) is None:
            return None
        folder = self.storage.path(manifest.step)
        if FROZEN in manifest.shards:
            self._frozen = manifest.state["frozen"], folder / FROZEN, manifest.shards[FROZEN]
        return manifest

    def forget_frozen(self) -> None:
        """Write the frozen weights again, as the checkpoint that has them is about to be set aside."""
        self._frozen = None

    def _try_writing(self, step: int, snapshot: Snapshot, taken_at: float) -> None:
        with suppress(LostRank):  # The next step will say so.
            self._write(step, snapshot, taken_at)

    def _write(self, step: int, snapshot: Snapshot, taken_at: float) -> None:
        files = snapshot.files()
        # Compared by content, as a frozen parameter can still change: an EMA teacher does.
        frozen = snapshot.frozen_digest()
        is_known = self._frozen is not None and self._frozen[0] == frozen and self._frozen[1].exists()
        if snapshot.from_rank_0(is_known):
            del files[FROZEN]
        data = snapshot.data(name for entries in files.values() for name in entries)
        try:
            if snapshot.arrives_here:
                self.storage.require_room(sum(header.bytes for group in files.values() for header in group.values()))
                with self.storage.adding(step, [*files, FROZEN]) as folder:
                    shards = {
                        file: tensors.write(folder / file, headers, islice(data, len(headers)))
                        for file, headers in files.items()
                    }
                    if is_known:
                        shards[FROZEN] = self._link_frozen(folder / FROZEN)
                    state = {"values": snapshot.outline, "aliases": snapshot.aliases, "frozen": frozen}
                    state |= {"origins": self.origins} if self.origins else {}
                    self.storage.guard()
                    Manifest(step, shards, state).write(folder)
                self._frozen = (frozen, folder / FROZEN, shards[FROZEN]) if frozen else None
                self.error, self.cost_s = None, time.monotonic() - taken_at
            if control.current().rank == 0:
                send_to_supervisor_and_wait(
                    {
                        "kind": "saved",
                        "run": self._run,
                        "step": step,
                        "age_s": self.cost_s,
                        "is_durable": self.storage.is_durable,
                    }
                )
        except LostRank:
            raise
        except Superseded as error:
            self.superseded = error
        except Exception as error:
            fix = "" if isinstance(error, DtfError) else " If the disk is full, free some space or lower keep=."
            self.error = kind_of_write_error(error)(
                f"The checkpoint of step {step} could not be written to {self.storage.label}, on "
                f"{socket.gethostname()}: {str(error).rstrip('.')}. Earlier ones are kept.{fix}"
            )
            if not self.storage.is_durable:
                log.info("No more snapshots go to memory (%s), so a restart goes back to the last checkpoint.", error)
            elif self._logged_error != str(self.error):  # The last one is tried again and again.
                self._logged_error = str(self.error)
                log.error("%s", self.error)
        deque(data, 0)  # The other ranks send their pieces whether or not they can be written.

    def _link_frozen(self, path: Path) -> FileChecksum:
        assert self._frozen is not None
        _, earlier, shard = self._frozen
        try:
            os.link(earlier, path)
        except OSError:  # Some file systems have no hard links.
            write_whole(path, lambda file: shutil.copyfile(earlier, file))
        return shard

    def raise_error(self) -> None:
        """Raise if the last write failed, or the run's directory has been deleted."""
        if self.error is not None:
            raise self.superseded or self.error
        self.storage.require_directory()

"""Snapshots on their way to the shelf."""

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

from dtf.errors import DtfError, kind_of_write_error
from dtf.link import control
from dtf.link.channel import make_known
from dtf.log import get_logger
from dtf.store import tensors
from dtf.store.fence import Superseded
from dtf.store.files import write_whole
from dtf.store.manifest import Manifest, Shard
from dtf.store.shelf import Shelf
from dtf.store.snapshots import MemoryShelf
from dtf.store.tensors import Description

FROZEN = "frozen.safetensors"
_PATIENCE_S = 30

log = get_logger()


class LostRank(DtfError):
    """A rank has ended in the middle of a gathering."""


class Snapshot(Protocol):
    """State that training can no longer change. If all ranks hold parts of it, all call its methods alike."""

    @property
    def outline(self) -> Any:
        """All that is not an array, as JSON."""

    @property
    def aliases(self) -> dict[str, str]:
        """Arrays that are the same object as another, such as tied weights: each name with that other's."""

    def files(self) -> dict[str, dict[str, Description]]: ...

    def frozen_digest(self) -> str | None:
        """Of what the file FROZEN would hold."""

    def first_ranks(self, value: bool) -> bool: ...

    def data(self, names: Iterable[str]) -> Iterator[Any]:
        """Each array's bytes where it `arrives_here`. Elsewhere nothing, but running through it sends this rank's."""

    @property
    def arrives_here(self) -> bool: ...


class Writer:
    """Writes one snapshot at a time, in the background."""

    def __init__(self, shelf: Shelf, run: str) -> None:
        self._run = run
        self.shelf, self._is_durable = shelf, not isinstance(shelf, MemoryShelf)
        #: From the beginning of the last snapshot to the end of its writing.
        self.cost_s = 0.0
        self._thread: threading.Thread | None = None
        self._frozen: tuple[str | None, Path, Shard] | None = None
        #: Why the last write failed, if it did.
        self.error: DtfError | None = None
        self.superseded: Superseded | None = None
        self._said = ""

    def start(self, step: int, snapshot: Snapshot, taken_at: float) -> None:
        self.error = DtfError(f"The checkpoint of step {step} was not finished, as a rank was lost.")
        if control.current().rank == 0 and self._is_durable:
            make_known("saving")
        # Not a daemon: a script that ends, even with an exception, finishes its checkpoint first.
        self._thread = threading.Thread(
            target=self._try_writing, args=(step, snapshot, taken_at), name="dtf-checkpoint"
        )
        self._thread.start()

    @property
    def is_busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def join(self) -> None:
        if self._thread is not None:
            self._thread.join(_PATIENCE_S)
            if self._thread.is_alive():
                log.warning("Still waiting for a checkpoint to be written to %s.", self.shelf.label)
            self._thread.join()

    def open_newest(self) -> Manifest | None:
        if (manifest := self.shelf.newest()) is None:
            return None
        folder = self.shelf.path(manifest.step)
        if FROZEN in manifest.shards:
            self._frozen = manifest.state["frozen"], folder / FROZEN, manifest.shards[FROZEN]
        return manifest

    def _try_writing(self, step: int, snapshot: Snapshot, taken_at: float) -> None:
        with suppress(LostRank):  # The next step will say so.
            self._write(step, snapshot, taken_at)

    def _write(self, step: int, snapshot: Snapshot, taken_at: float) -> None:
        files = snapshot.files()
        # Compared by content, as a frozen parameter can still change: an EMA teacher does.
        frozen = snapshot.frozen_digest()
        is_known = self._frozen is not None and self._frozen[0] == frozen and self._frozen[1].exists()
        if snapshot.first_ranks(is_known):
            del files[FROZEN]
        data = snapshot.data(name for entries in files.values() for name in entries)
        try:
            if snapshot.arrives_here:
                if isinstance(self.shelf, MemoryShelf):
                    self.shelf.require_room(sum(it.bytes for entries in files.values() for it in entries.values()))
                with self.shelf.adding(step) as folder:
                    shards = {
                        file: tensors.write(folder / file, it, islice(data, len(it))) for file, it in files.items()
                    }
                    if is_known:
                        shards[FROZEN] = self._link_frozen(folder / FROZEN)
                    state = {"values": snapshot.outline, "aliases": snapshot.aliases, "frozen": frozen}
                    self.shelf.guard()
                    Manifest(step, shards, state).write(folder)
                self._frozen = (frozen, folder / FROZEN, shards[FROZEN]) if frozen else None
                self.error, self.cost_s = None, time.monotonic() - taken_at
            if control.current().rank == 0:
                make_known("saved", run=self._run, step=step, age_s=self.cost_s, is_durable=self._is_durable)
        except LostRank:
            raise
        except Superseded as error:
            self.superseded = error
        except Exception as error:
            fix = "" if isinstance(error, DtfError) else " If the disk is full, free some space or lower keep=."
            self.error = kind_of_write_error(error)(
                f"The checkpoint of step {step} could not be written to {self.shelf.label}, on {socket.gethostname()}: "
                f"{str(error).rstrip('.')}. Earlier ones are kept.{fix}"
            )
            if not self._is_durable:
                log.info("No more snapshots go to memory (%s), so a restart goes back to the last checkpoint.", error)
            elif self._said != str(self.error):  # The last one is tried again and again.
                self._said = str(self.error)
                log.error("%s", self.error)
        deque(data, 0)  # The other ranks send their pieces whether or not they can be written.

    def _link_frozen(self, path: Path) -> Shard:
        assert self._frozen is not None
        _, earlier, shard = self._frozen
        try:
            os.link(earlier, path)
        except OSError:  # Some file systems have no hard links.
            write_whole(path, lambda file: shutil.copyfile(earlier, file))
        return shard

    def raise_error(self) -> None:
        if self.error is not None:
            raise self.superseded or self.error

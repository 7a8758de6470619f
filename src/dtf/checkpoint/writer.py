"""Snapshots of state, and their way to and from the shelf."""

import hashlib
import json
import os
import shutil
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dtf.checkpoint import tensor_file
from dtf.checkpoint.transfer import Gathering, LostRank, merge
from dtf.comm.batches import raw_bytes
from dtf.errors import DtfError
from dtf.link import control
from dtf.link.channel import make_known
from dtf.log import get_logger
from dtf.store import tree
from dtf.store.fence import Superseded
from dtf.store.files import write_whole
from dtf.store.manifest import Manifest, Shard
from dtf.store.shelf import Shelf
from dtf.store.snapshots import MemoryShelf

_FROZEN = "frozen.safetensors"
_PATIENCE_S = 30

log = get_logger()


def digest(value: Any, path: str) -> str:
    arrays: dict[str, Any] = {}
    total = hashlib.sha256(json.dumps(tree.flatten(value, path, arrays)).encode())
    for name, array in arrays.items():
        total.update(f"{name} {array.dtype} {list(array.shape)}".encode())
        total.update(array.tobytes() if isinstance(array, np.ndarray) else raw_bytes(array).data)
    return total.hexdigest()


@dataclass(frozen=True)
class Snapshot:
    """With `copy`, state on the host, which training can go on without changing. With `split`, all ranks take one."""

    #: These two are whole on rank 0.
    outline: Any
    #: Arrays that are the same object as another, such as tied weights: each name with that other's.
    aliases: dict[str, str]
    arrays: Gathering

    @staticmethod
    def take(state: dict[str, Any], lane: str, *, split: bool, copy: bool) -> "Snapshot":
        arrays: dict[str, Any] = {}
        outline = {section: tree.flatten(value, section, arrays) for section, value in state.items()}
        aliases = aliases_in(arrays)
        whole = [[outline, aliases]]
        if split:
            control.current().meet("a checkpoint", whole[0], lambda sent: whole.append(merge(sent)))
        distinct = {name: array for name, array in arrays.items() if name not in aliases}
        return Snapshot(whole[-1][0], whole[-1][1], Gathering(distinct, split=split, copy=copy, lane=lane))

    def files(self) -> dict[str, dict[str, tensor_file.Entry]]:
        files: dict[str, list[str]] = {}
        for name in self.arrays.entries:
            file = _FROZEN if name in self.arrays.frozen else f"{name.partition('/')[0]}.safetensors"
            files.setdefault(file, []).append(name)
        return {file: tensor_file.in_file_order(self.arrays.entries, names) for file, names in files.items()}


def aliases_in(arrays: dict[str, Any]) -> dict[str, str]:
    first: dict[int, str] = {}
    parameters = {name: array for name, array in arrays.items() if isinstance(array, torch.nn.Parameter)}
    return {name: first[id(it)] for name, it in parameters.items() if first.setdefault(id(it), name) != name}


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
        self.error: str | None = None
        self.superseded: Superseded | None = None

    def start(self, step: int, snapshot: Snapshot, taken_at: float) -> None:
        self.error = f"The checkpoint of step {step} was not finished, as a rank was lost."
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

    def open_newest(self, reader: tensor_file.Reader) -> Manifest | None:
        if (manifest := self.shelf.newest()) is None:
            return None
        folder = self.shelf.path(manifest.step)
        for file in manifest.shards:
            reader.add(folder / file)
        if _FROZEN in manifest.shards:
            self._frozen = manifest.state["frozen"], folder / _FROZEN, manifest.shards[_FROZEN]
        return manifest

    def _try_writing(self, step: int, snapshot: Snapshot, taken_at: float) -> None:
        with suppress(LostRank):  # The next step will say so.
            self._write(step, snapshot, taken_at)

    def _write(self, step: int, snapshot: Snapshot, taken_at: float) -> None:
        files, arrays = snapshot.files(), snapshot.arrays
        # Compared by content, as a frozen parameter can still change: an EMA teacher does.
        frozen = arrays.digest(files[_FROZEN]) if _FROZEN in files else None
        is_known = self._frozen is not None and self._frozen[0] == frozen and self._frozen[1].exists()
        if arrays.from_all(is_known)[0]:
            del files[_FROZEN]
        tensors = arrays.tensors(name for entries in files.values() for name in entries)
        try:
            if arrays.arrives_here:
                if isinstance(self.shelf, MemoryShelf):
                    self.shelf.require_room(sum(it.bytes for entries in files.values() for it in entries.values()))
                with self.shelf.adding(step) as folder:
                    shards = {file: tensor_file.write_file(folder / file, it, tensors) for file, it in files.items()}
                    if is_known:
                        shards[_FROZEN] = self._link_frozen(folder / _FROZEN)
                    state = {"values": snapshot.outline, "aliases": snapshot.aliases, "frozen": frozen}
                    self.shelf.guard()
                    Manifest(step, shards, state).write(folder)
                self._frozen = (frozen, folder / _FROZEN, shards[_FROZEN]) if frozen else None
                self.error, self.cost_s = None, time.monotonic() - taken_at
            if control.current().rank == 0:
                make_known("saved", run=self._run, step=step, age_s=self.cost_s, is_durable=self._is_durable)
        except LostRank:
            raise
        except Superseded as error:
            self.superseded = error
        except Exception as error:
            fix = "" if isinstance(error, DtfError) else " If the disk is full, free some space or lower keep=."
            self.error = (
                f"The checkpoint of step {step} could not be written to {self.shelf.label}: "
                f"{str(error).rstrip('.')}. Earlier ones are kept.{fix}"
            )
            if self._is_durable:
                log.error("%s", self.error)
            else:
                log.info("No more snapshots go to memory (%s), so a restart goes back to the last checkpoint.", error)
        deque(tensors, 0)  # The other ranks send their pieces whether or not they can be written.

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
            raise self.superseded or DtfError(self.error)

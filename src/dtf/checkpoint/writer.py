"""Snapshots of state, and their way to and from the shelf."""

import hashlib
import json
import os
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from dtf.comm.batches import raw_bytes
from dtf.errors import DtfError
from dtf.log import get_logger
from dtf.store import tree
from dtf.store.files import write_whole
from dtf.store.manifest import Manifest, Shard
from dtf.store.shelf import Shelf

_FROZEN = "frozen.safetensors"

log = get_logger()


def on_host(arrays: dict[str, Any], *, copy: bool) -> dict[str, torch.Tensor]:
    """As safetensors wants them: on the CPU, contiguous, and sharing no memory with each other."""
    tensors, seen = {}, set()
    for name, array in arrays.items():
        tensor = torch.from_numpy(array.copy()) if isinstance(array, np.ndarray) else array.detach()
        memory = tensor.untyped_storage().data_ptr()
        tensors[name] = tensor.to("cpu", copy=copy or memory in seen).contiguous()
        seen.add(memory)
    return tensors


def digest(value: Any, path: str) -> str:
    arrays: dict[str, Any] = {}
    total = hashlib.sha256(json.dumps(tree.flatten(value, path, arrays)).encode())
    for name, array in arrays.items():
        total.update(f"{name} {array.dtype} {list(array.shape)}".encode())
        total.update(array.tobytes() if isinstance(array, np.ndarray) else raw_bytes(array).data)
    return total.hexdigest()


@dataclass(frozen=True)
class Snapshot:
    """State on the host. With `copy`, training can go on without changing it."""

    outline: Any
    files: dict[str, dict[str, torch.Tensor]]
    #: Arrays that are the same object as another, such as tied weights: each name with that other's.
    aliases: dict[str, str]

    @staticmethod
    def take(state: dict[str, Any], *, copy: bool) -> "Snapshot":
        files: dict[str, dict[str, torch.Tensor]] = {}
        first_names: dict[int, str] = {}
        aliases = {}
        arrays: dict[str, Any] = {}
        outline = {section: tree.flatten(value, section, arrays) for section, value in state.items()}
        for name, array in arrays.items():
            if isinstance(array, torch.nn.Parameter) and first_names.setdefault(id(array), name) != name:
                aliases[name] = first_names[id(array)]
                continue
            frozen = isinstance(array, torch.nn.Parameter) and not array.requires_grad
            file = _FROZEN if frozen else f"{name.partition('/')[0]}.safetensors"
            files.setdefault(file, {})[name] = array
        return Snapshot(outline, {file: on_host(arrays, copy=copy) for file, arrays in files.items()}, aliases)


class Writer:
    """Writes one snapshot at a time, in the background."""

    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf
        self._thread: threading.Thread | None = None
        self._frozen: tuple[str | None, Path, Shard] | None = None
        #: Why the last write failed, if it did.
        self.error: str | None = None

    def start(self, step: int, snapshot: Snapshot) -> None:
        # Not a daemon: a script that ends, even with an exception, finishes its checkpoint first.
        self._thread = threading.Thread(target=self._write, args=(step, snapshot), name="dtf-checkpoint")
        self._thread.start()

    def join(self) -> None:
        if self._thread is not None:
            self._thread.join()

    def read_newest(self) -> tuple[int, dict[str, Any]] | None:
        manifest = self._shelf.newest()
        if manifest is None:
            return None
        folder = self._shelf.path(manifest.step)
        arrays: dict[str, Any] = {}
        for file in manifest.shards:
            # Copied, since an optimizer would else keep its state in a mapping of a file that is deleted.
            arrays |= {name: tensor.clone() for name, tensor in safetensors.torch.load_file(folder / file).items()}
        arrays |= {name: arrays[first] for name, first in manifest.state["aliases"].items()}
        if _FROZEN in manifest.shards:
            self._frozen = manifest.state["frozen"], folder / _FROZEN, manifest.shards[_FROZEN]
        return manifest.step, tree.restore(manifest.state["values"], arrays)

    def _write(self, step: int, snapshot: Snapshot) -> None:
        try:
            frozen = digest(snapshot.files[_FROZEN], "frozen") if _FROZEN in snapshot.files else None
            with self._shelf.adding(step) as folder:
                shards = {
                    file: (file == _FROZEN and self._link_frozen(frozen, folder / file))
                    or _save(tensors, folder / file)
                    for file, tensors in snapshot.files.items()
                }
                state = {"values": snapshot.outline, "aliases": snapshot.aliases, "frozen": frozen}
                Manifest(step, shards, state).write(folder)
            self._frozen = (frozen, folder / _FROZEN, shards[_FROZEN]) if frozen else None
            self.error = None
        except Exception as error:
            self.error = (
                f"The checkpoint of step {step} could not be written to {self._shelf.directory}: {error}. "
                "Earlier ones are kept. If the disk is full, free some space or lower keep="
            )
            log.error("%s.", self.error)

    def _link_frozen(self, contents: str | None, path: Path) -> Shard | None:
        # Compared by content, as a frozen parameter can still change: an EMA teacher does.
        if self._frozen is not None and self._frozen[0] == contents:
            with suppress(OSError):  # Some file systems have no hard links.
                os.link(self._frozen[1], path)
                return self._frozen[2]
        return None

    def raise_error(self) -> None:
        if self.error is not None:
            raise DtfError(f"{self.error}.")


def _save(tensors: dict[str, torch.Tensor], path: Path) -> Shard:
    write_whole(path, lambda file: safetensors.torch.save_file(tensors, file))
    return Shard.of(path)

"""Torch's state as a writer takes it."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dtf.checkpoint import tensor_file
from dtf.checkpoint.staging import Staging
from dtf.checkpoint.transfer import Gathering, merge
from dtf.comm.batches import raw_bytes
from dtf.keeping.writer import FROZEN
from dtf.link import control
from dtf.store import tree
from dtf.store.tensors import Description


def digest(value: Any, path: str) -> str:
    arrays: dict[str, Any] = {}
    total = hashlib.sha256(json.dumps(tree.flatten(value, path, arrays)).encode())
    for name, array in arrays.items():
        total.update(f"{name} {array.dtype} {list(array.shape)}".encode())
        total.update(array.tobytes() if isinstance(array, np.ndarray) else raw_bytes(array).data)
    return total.hexdigest()


@dataclass(frozen=True)
class Snapshot:
    """With `staging`, a copy on the host, which training does not change. With `split`, all ranks take one."""

    #: These two are whole on rank 0.
    outline: Any
    aliases: dict[str, str]
    arrays: Gathering

    @staticmethod
    def take(state: dict[str, Any], lane: str, *, split: bool, staging: Staging | None) -> "Snapshot":
        arrays: dict[str, Any] = {}
        outline = {section: tree.flatten(value, section, arrays) for section, value in state.items()}
        aliases = aliases_in(arrays)
        whole = [[outline, aliases]]
        if split:
            control.current().meet("a checkpoint", whole[0], lambda sent: whole.append(merge(sent)))
        distinct = {name: array for name, array in arrays.items() if name not in aliases}
        return Snapshot(whole[-1][0], whole[-1][1], Gathering(distinct, split=split, staging=staging, lane=lane))

    def files(self) -> dict[str, dict[str, Description]]:
        files: dict[str, dict[str, tensor_file.Entry]] = {}
        for name, entry in self.arrays.entries.items():
            file = FROZEN if name in self.arrays.frozen else f"{name.partition('/')[0]}.safetensors"
            files.setdefault(file, {})[name] = entry
        return {file: tensor_file.describe(entries) for file, entries in files.items()}

    def frozen_digest(self) -> str | None:
        return self.arrays.digest(names) if (names := self.files().get(FROZEN)) else None

    def first_ranks(self, value: bool) -> bool:
        return bool(self.arrays.from_all(value)[0])

    def data(self, names: Iterable[str]) -> Iterator[Any]:
        return (raw_bytes(tensor).data for tensor in self.arrays.tensors(names))

    @property
    def arrives_here(self) -> bool:
        return self.arrays.arrives_here


def aliases_in(arrays: dict[str, Any]) -> dict[str, str]:
    first: dict[int, str] = {}
    parameters = {name: array for name, array in arrays.items() if isinstance(array, torch.nn.Parameter)}
    return {name: first[id(it)] for name, it in parameters.items() if first.setdefault(id(it), name) != name}

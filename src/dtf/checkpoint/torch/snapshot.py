"""A snapshot of torch's state, in the form that the checkpoint writer takes."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from dtf.checkpoint.format.tensors import TensorHeader, in_file_order
from dtf.checkpoint.torch.staging import StagingBuffers
from dtf.checkpoint.torch.transfer import TensorGather
from dtf.checkpoint.writer import FROZEN
from dtf.comm.batches import raw_bytes
from dtf.errors import DtfError
from dtf.rpc import control, serialization


class Snapshot(TensorGather):
    """Torch's implementation of `writer.Snapshot`. `split`, `staging` and `lane` are as for `TensorGather`."""

    def __init__(self, state: dict[str, Any], lane: str, *, split: bool, staging: StagingBuffers | None) -> None:
        arrays: dict[str, Any] = {}
        #: Only on rank 0 do the outline and the aliases cover all pipeline stages.
        self.outline = {section: serialization.flatten(value, section, arrays) for section, value in state.items()}
        self.aliases = aliases_in(arrays)
        distinct = {name: array for name, array in arrays.items() if name not in self.aliases}
        if split:
            control.current().gather_and_broadcast("a checkpoint", [self.outline, self.aliases], self._merge_stages)
        super().__init__(distinct, split=split, staging=staging, lane=lane)

    def _merge_stages(self, sent: list[Any]) -> None:
        self.outline, self.aliases = _merge(sent)

    def files(self) -> dict[str, dict[str, TensorHeader]]:
        files: dict[str, dict[str, TensorHeader]] = {}
        for name, header in self.headers.items():
            file = FROZEN if name in self.frozen else f"{name.partition('/')[0]}.safetensors"
            files.setdefault(file, {})[name] = header
        return {file: in_file_order(headers) for file, headers in files.items()}

    def frozen_digest(self) -> str | None:
        return self.digest(names) if (names := self.files().get(FROZEN)) else None

    def from_rank_0(self, value: bool) -> bool:
        return bool(self.from_all(value)[0])

    def data(self, names: Iterable[str]) -> Iterator[Any]:
        return (raw_bytes(tensor).data for tensor in self.tensors(names))


def aliases_in(arrays: dict[str, Any]) -> dict[str, str]:
    """For each further name of a tied parameter, its first name."""
    first: dict[int, str] = {}
    parameters = {name: array for name, array in arrays.items() if isinstance(array, torch.nn.Parameter)}
    return {
        name: first[id(parameter)]
        for name, parameter in parameters.items()
        if first.setdefault(id(parameter), name) != name
    }


def _merge(outlines: list[Any]) -> Any:
    """Several ranks' JSON as one, where pipeline stages have different keys and parameters. The first wins."""
    first = outlines[0]
    if isinstance(first, dict):
        merged = {}
        for key in dict.fromkeys(key for outline in outlines for key in outline):
            values = [outline[key] for outline in outlines if key in outline]
            if key in ("params", "param_names") and isinstance(values[0], list):
                merged[key] = list(dict.fromkeys(name for names in values for name in names))
            else:
                merged[key] = _merge(values)
        return merged
    if isinstance(first, list):
        if any(len(outline) != len(first) for outline in outlines):
            raise DtfError("The pipeline's stages have different numbers of parameter groups. Keep the empty ones too.")
        return [_merge(list(items)) for items in zip(*outlines, strict=True)]
    return first

"""Torch's tensors into and out of safetensors files, one at a time."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import torch

from dtf.comm.batches import raw_bytes
from dtf.errors import DtfError, UsageError
from dtf.store.manifest import Shard
from dtf.store.tensors import Description, complex_names, in_file_order, write

_DTYPES = {
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    "BF16": torch.bfloat16,
    "BOOL": torch.bool,
    "C64": torch.complex64,
    "C128": torch.complex128,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


@dataclass(frozen=True)
class Entry:
    """A tensor's dtype, by its name in safetensors, and its shape."""

    dtype: str
    shape: tuple[int, ...]

    @staticmethod
    def of(dtype: torch.dtype, shape: Sequence[int]) -> "Entry":
        if dtype not in _NAMES:
            raise UsageError(f"safetensors cannot hold a tensor of {dtype}. Convert it, or leave it out of the state.")
        return Entry(_NAMES[dtype], tuple(shape))

    @property
    def torch_dtype(self) -> torch.dtype:
        return _DTYPES[self.dtype]  # type: ignore[no-any-return]

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.torch_dtype.itemsize

    def empty(self, device: str = "meta") -> torch.Tensor:
        """A tensor of this dtype and shape, with no values."""
        return torch.empty(self.shape, dtype=self.torch_dtype, device=device)


def describe(entries: Mapping[str, Entry]) -> dict[str, Description]:
    """In the order in which they are to be written."""
    return in_file_order({name: Description(entry.dtype, entry.shape, entry.bytes) for name, entry in entries.items()})


def write_file(
    path: Path, entries: Mapping[str, Entry], tensors: Iterator[torch.Tensor], metadata: Mapping[str, str] | None = None
) -> Shard:
    """Takes one of `tensors` for each entry. Those are in the order that `describe` gives."""
    return write(path, describe(entries), (raw_bytes(next(tensors)).data for _ in entries), metadata)


class Reader:
    """The tensors of some files, by name."""

    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        self.metadata: dict[str, str] = {}
        self._paths: dict[str, Path] = {}

    def add(self, path: Path) -> None:
        with safetensors.safe_open(path, "pt") as file:
            self.metadata |= file.metadata() or {}
            for name in file.keys():  # noqa: SIM118
                part = file.get_slice(name)
                self.entries[name], self._paths[name] = Entry(part.get_dtype(), tuple(part.get_shape())), path
            for name in complex_names(file.metadata()):
                self.entries[name] = Entry("C128", self.entries[name].shape[:-1])

    def read(self, name: str) -> torch.Tensor:
        # Opened anew and copied: a mapping would keep all that was read resident, and outlive a deleted file.
        with safetensors.safe_open(self._paths[name], "pt") as file:
            tensor: torch.Tensor = file.get_tensor(name).clone()
        return torch.view_as_complex(tensor) if self.entries[name].dtype == "C128" else tensor

    def listing(self) -> list[Any]:
        return listing_of(self.entries)


@contextmanager
def reading(source: Path) -> Iterator[None]:
    """Around the opening of a user's file or folder, so that its faults are reported by its name."""
    try:
        yield
    except (OSError, ValueError, KeyError, safetensors.SafetensorError) as error:
        raise DtfError(
            f"Cannot read {source}: {error}. It must be a whole safetensors file, or a folder with model.safetensors "
            "or adapter_model.safetensors."
        ) from None


def listing_of(entries: Mapping[str, Entry]) -> list[Any]:
    """The entries as JSON, which `entries_in` reads."""
    return [[name, entry.dtype, entry.shape] for name, entry in entries.items()]


def entries_in(listing: list[Any]) -> dict[str, Entry]:
    return {name: Entry(dtype, tuple(shape)) for name, dtype, shape in listing}

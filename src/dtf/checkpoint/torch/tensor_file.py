"""Torch's tensors into and out of safetensors files, one at a time."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import safetensors
import torch

from dtf.checkpoint.format.shard_spec import ShardSpec
from dtf.checkpoint.format.slices import Bytes
from dtf.checkpoint.format.tensors import TensorHeader
from dtf.checkpoint.weights.reading import Reader as BytesReader
from dtf.comm.batches import raw_bytes
from dtf.errors import DtfError, UsageError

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


def header_of(dtype: torch.dtype, shape: Sequence[int]) -> TensorHeader:
    """The header of such a tensor; an error if safetensors lacks its dtype."""
    if dtype not in _NAMES:
        raise UsageError(f"safetensors cannot hold a tensor of {dtype}. Convert it, or leave it out of the state.")
    return TensorHeader(_NAMES[dtype], tuple(shape), math.prod(shape) * dtype.itemsize)


def empty(header: TensorHeader, device: torch.device | str = "meta") -> torch.Tensor:
    """A tensor of that dtype and shape, with no values."""
    return torch.empty(header.shape, dtype=_DTYPES[header.dtype], device=device)


def from_bytes(array: Bytes, header: TensorHeader) -> torch.Tensor:
    """A tensor of the header's dtype that shares the array's memory. The array may be a piece."""
    if not array.size:
        return empty(header._replace(shape=array.shape[:-1]), "cpu")
    return torch.from_numpy(array.reshape(-1)).view(_DTYPES[header.dtype]).view(array.shape[:-1])


class Reader(BytesReader):
    """Reads torch's tensors by name from several safetensors files."""

    def read(self, name: str) -> torch.Tensor:
        """One tensor, on the CPU."""
        # Not through safe_open, which reads the whole header each time, and keeps all that it has mapped resident.
        tensor = empty(self.headers[name], "cpu")
        self._stored[name].read_into(raw_bytes(tensor).data)
        return tensor

    def read_piece(self, name: str, spec: ShardSpec) -> torch.Tensor:
        """A piece of one tensor, on the CPU."""
        return from_bytes(self.read_bytes(name, spec), self.headers[name])


@contextmanager
def reading(source: Path) -> Iterator[None]:
    """Report any failure to open a user's file or folder as a DtfError that names it."""
    try:
        yield
    except (OSError, ValueError, KeyError, safetensors.SafetensorError) as error:
        raise DtfError(
            f"Cannot read {source}: {error}. It must be a whole safetensors file, or a folder with model.safetensors "
            "or adapter_model.safetensors."
        ) from None

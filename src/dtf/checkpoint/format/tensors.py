"""safetensors files as plain bytes, a piece at a time. The library's own writer needs all tensors in memory at once."""

import hashlib
import itertools
import json
import math
import os
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import safetensors

from dtf.checkpoint.format.manifest import FileChecksum
from dtf.errors import DtfError
from dtf.files import write_whole

_LENGTH = struct.Struct("<Q")
_PIECE_BYTES = 1 << 24
#: A whole share can fit into the page cache. One sync of it all would show no progress for minutes, and a launcher that
#: is stopping the job would kill the save.
_SYNC_EVERY_BYTES = 1 << 26
#: safetensors has no complex128. Such a tensor is stored as F64 with a last dimension of 2, and this key of the
#: metadata lists its name.
_COMPLEX = "dtf_complex128"


class TensorHeader(NamedTuple):
    """A tensor as a safetensors header describes it: the dtype's name there, the shape, and the size in bytes."""

    dtype: str
    shape: tuple[int, ...]
    bytes: int

    @property
    def item_bytes(self) -> int:
        """The size of one element; 0 if there is none."""
        return self.bytes // max(1, math.prod(self.shape))


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a safetensors file, whose bytes begin at offset `start`."""

    header: TensorHeader
    path: Path
    start: int

    def pieces(self) -> Iterator[bytes]:
        """The tensor's bytes, a few megabytes at a time."""
        with self.path.open("rb") as file:
            file.seek(self.start)
            for done in range(0, self.header.bytes, _PIECE_BYTES):
                yield file.read(min(_PIECE_BYTES, self.header.bytes - done))

    def read_into(self, buffer: memoryview) -> None:
        """Fill `buffer` with the tensor's bytes."""
        with self.path.open("rb") as file:
            file.seek(self.start)
            if file.readinto(buffer) != self.header.bytes:
                raise DtfError(f"{self.path} was cut short while it was being read. Try again.")


class Reader:
    """The tensors of several safetensors files, by name. Each framework's subclass reads them as its own arrays."""

    def __init__(self) -> None:
        self.headers: dict[str, TensorHeader] = {}
        self.metadata: dict[str, str] = {}
        self._stored: dict[str, StoredTensor] = {}

    def add(self, path: Path) -> None:
        """Open one more file."""
        with safetensors.safe_open(path, "np") as file:  # It checks the file's form.
            self.metadata |= file.metadata() or {}
        for name, stored in listing(path).items():
            self._stored[name], self.headers[name] = stored, stored.header

    def clear(self) -> None:
        """Forget the files that were opened so far."""
        self.headers, self.metadata, self._stored = {}, {}, {}


def headers_from(sent: Mapping[str, Any]) -> dict[str, TensorHeader]:
    """Headers that another rank has sent as JSON."""
    return {name: TensorHeader(dtype, tuple(shape), size) for name, (dtype, shape, size) in sent.items()}


def weights_metadata(*, trainable_only: bool = False) -> dict[str, str]:
    """The metadata of a file that `dtf.save` writes."""
    return {"format": "pt", "dtf_version": "1", "dtf_contents": "trainable" if trainable_only else "all"}


def in_file_order(tensors: Mapping[str, TensorHeader]) -> dict[str, TensorHeader]:
    """Sort tensors with the widest types first, which leaves every tensor aligned."""
    return dict(sorted(tensors.items(), key=lambda item: -item[1].item_bytes))


def write(
    path: Path, tensors: Mapping[str, TensorHeader], data: Iterable[Any], metadata: Mapping[str, str] | None = None
) -> FileChecksum:
    """Write a safetensors file atomically. `data` are the tensors' bytes, in order, in pieces of any size."""
    return write_pieces(path, itertools.chain([beginning(tensors, metadata)], data))


def beginning(tensors: Mapping[str, TensorHeader], metadata: Mapping[str, str] | None = None) -> bytes:
    """The bytes of a safetensors file that come before those of its tensors."""
    if paired := [name for name, tensor in tensors.items() if tensor.dtype == "C128"]:
        metadata = {**(metadata or {}), _COMPLEX: json.dumps(paired)}
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name, (dtype, shape, size) in tensors.items():
        if dtype == "C128":
            dtype, shape = "F64", (*shape, 2)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}
        end += size
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return _LENGTH.pack(len(text)) + text


def checksum_of(pieces: Iterable[Any], write: Callable[[Any], object] = len) -> FileChecksum:
    """The size and the hash of these buffers together. Each is also given to `write`."""
    digest, size = hashlib.sha256(), 0
    for piece in pieces:
        digest.update(piece)
        write(piece)
        size += memoryview(piece).nbytes
    return FileChecksum(size, digest.hexdigest())


def write_pieces(path: Path, pieces: Iterable[Any]) -> FileChecksum:
    """Write these buffers as one file, atomically."""

    def fill(temporary: Path) -> FileChecksum:
        with temporary.open("wb") as file:
            synced_bytes = 0

            def write_piece(piece: Any) -> None:
                nonlocal synced_bytes
                file.write(piece)
                if file.tell() - synced_bytes >= _SYNC_EVERY_BYTES:
                    file.flush()
                    os.fsync(file.fileno())
                    synced_bytes = file.tell()

            return checksum_of(pieces, write_piece)

    return write_whole(path, fill)


def listing(path: Path) -> dict[str, StoredTensor]:
    """The tensors of a file, by name. The file must have been checked, against its checksum or by `safe_open`."""
    with path.open("rb") as file:
        header = json.loads(file.read(_LENGTH.unpack(file.read(_LENGTH.size))[0]))
        data = file.tell()
    for name in json.loads((header.pop("__metadata__", None) or {}).get(_COMPLEX, "[]")):
        header[name].update(dtype="C128", shape=header[name]["shape"][:-1])
    stored = {}
    for name, fields in header.items():
        start, stop = fields["data_offsets"]
        described = TensorHeader(fields["dtype"], tuple(fields["shape"]), stop - start)
        stored[name] = StoredTensor(described, path, data + start)
    return stored


def headers_in(path: Path) -> dict[str, TensorHeader]:
    """A checked file's headers, in the order of their bytes."""
    return {name: tensor.header for name, tensor in sorted(listing(path).items(), key=lambda item: item[1].start)}

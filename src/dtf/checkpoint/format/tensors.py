"""safetensors files as plain bytes, a piece at a time. The library's own writer needs all tensors in memory at once."""

import hashlib
import json
import math
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from dtf.store.files import write_whole
from dtf.store.manifest import Shard

_LENGTH = struct.Struct("<Q")
_PIECE_BYTES = 1 << 24
#: safetensors has no complex128. Such a tensor is stored as F64 with a last dimension of 2, and this key of the
#: metadata lists its name.
_COMPLEX = "dtf_complex128"


class Description(NamedTuple):
    dtype: str
    shape: Sequence[int]
    bytes: int


@dataclass(frozen=True)
class Stored:
    description: Description
    path: Path
    start: int

    def pieces(self) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            file.seek(self.start)
            for done in range(0, self.description.bytes, _PIECE_BYTES):
                yield file.read(min(_PIECE_BYTES, self.description.bytes - done))


def weights_metadata(*, trainable_only: bool = False) -> dict[str, str]:
    return {"format": "pt", "dtf_version": "1", "dtf_contents": "trainable" if trainable_only else "all"}


def in_file_order(tensors: Mapping[str, Description]) -> dict[str, Description]:
    """The widest types first, which leaves every tensor aligned."""
    return dict(sorted(tensors.items(), key=lambda it: -it[1].bytes // max(1, math.prod(it[1].shape))))


def write(
    path: Path, tensors: Mapping[str, Description], data: Iterable[Any], metadata: Mapping[str, str] | None = None
) -> Shard:
    """`data` are the tensors' bytes, in order, in pieces of any size."""
    if paired := [name for name, description in tensors.items() if description.dtype == "C128"]:
        metadata = {**(metadata or {}), _COMPLEX: json.dumps(paired)}
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name, (dtype, shape, size) in tensors.items():
        if dtype == "C128":
            dtype, shape = "F64", [*shape, 2]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}
        end += size
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    start = _LENGTH.pack(len(text)) + text
    checksum = hashlib.sha256(start)

    def fill(temporary: Path) -> None:
        with temporary.open("wb") as file:
            file.write(start)
            for piece in data:
                checksum.update(piece)
                file.write(piece)

    write_whole(path, fill)
    return Shard(len(start) + end, checksum.hexdigest())


def complex_names(metadata: Mapping[str, str] | None) -> list[str]:
    """The names of a file's complex128 tensors, which it holds as pairs of float64."""
    return list(json.loads((metadata or {}).get(_COMPLEX, "[]")))


def listing(path: Path) -> dict[str, Stored]:
    """Of a file that has been checked against its checksum."""
    with path.open("rb") as file:
        header = json.loads(file.read(_LENGTH.unpack(file.read(_LENGTH.size))[0]))
        data = file.tell()
    for name in complex_names(header.pop("__metadata__", None)):
        header[name].update(dtype="C128", shape=header[name]["shape"][:-1])
    spans = {name: it["data_offsets"] for name, it in header.items()}
    return {
        name: Stored(Description(header[name]["dtype"], header[name]["shape"], stop - start), path, data + start)
        for name, (start, stop) in spans.items()
    }

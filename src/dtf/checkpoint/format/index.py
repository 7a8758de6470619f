"""A checkpoint's index: which piece of which tensor lies where in its files.

Tensors of one type and shape that are cut alike form a *group*, and a file holds one piece of each tensor of a group.
So the index grows with the tensors plus the ranks, and not with their product.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from dtf.checkpoint.format.manifest import FileChecksum
from dtf.checkpoint.format.shard_spec import Box, ShardSpec
from dtf.checkpoint.format.tensors import TensorHeader


class TensorGroup(NamedTuple):
    """Tensors that share a header, which is that of the whole tensor."""

    header: TensorHeader
    names: list[str]


@dataclass
class FileEntry:
    """What one file holds, and who has written it."""

    #: In the file's order: a group's number, and the spans of the piece that the file has of each of its tensors.
    pieces: list[tuple[int, Any]]
    #: The ranks that have written it from their own tensors.
    ranks: list[int] = field(default_factory=lambda: [0])
    #: Where the hosts share no file system, those that keep it.
    hosts: list[str] = field(default_factory=list)


class Slice(NamedTuple):
    """A block of one stored piece, which begins at `offset` in `file`."""

    file: str
    offset: int
    shape: tuple[int, ...]
    item_bytes: int
    #: For each dimension, the block's start and stop within the piece.
    runs: tuple[tuple[int, int], ...]


class _Stored(NamedTuple):
    """A group's piece in a file. Its first tensor begins `from_end` bytes before the end of that file."""

    file: str
    from_end: int
    spec: ShardSpec


class Index:
    """The tensors of a checkpoint, and the pieces of them that each file holds."""

    def __init__(self, groups: list[TensorGroup], files: dict[str, FileEntry]) -> None:
        self.groups, self.files = groups, files
        self._overlaps: dict[tuple[int, ShardSpec], list[tuple[_Stored, Box, Box]]] = {}

    @staticmethod
    def from_json(stored: Mapping[str, Any]) -> "Index":
        """The inverse of `to_json`."""
        groups = [
            TensorGroup(TensorHeader(group["dtype"], tuple(group["shape"]), group["bytes"]), group["names"])
            for group in stored["groups"]
        ]
        return Index(groups, {file: FileEntry(**entry) for file, entry in stored["files"].items()})

    @staticmethod
    def of_whole_tensors(files: Mapping[str, Mapping[str, TensorHeader]]) -> "Index":
        """The index of files that hold whole tensors, as those of format 1 do. Each lists its own in order."""
        groups: list[TensorGroup] = []
        entries = {file: FileEntry([]) for file in files}
        for file, headers in files.items():
            for name, header in headers.items():
                entries[file].pieces.append((len(groups), ShardSpec.whole(header.shape).spans))
                groups.append(TensorGroup(header, [name]))
        return Index(groups, entries)

    def to_json(self) -> dict[str, Any]:
        """The form in which a manifest holds it."""
        groups = [{**header._asdict(), "names": names} for header, names in self.groups]
        return {"groups": groups, "files": {file: vars(entry) for file, entry in self.files.items()}}

    @cached_property
    def headers(self) -> dict[str, TensorHeader]:
        """Each whole tensor's header."""
        return {name: header for header, names in self.groups for name in names}

    def contents(self, file: str) -> list[tuple[str, ShardSpec]]:
        """The tensors of which a file holds a piece, with that piece, in the file's order."""
        return [(name, spec) for group, spec in self._pieces_in(file) for name in self.groups[group].names]

    def headers_in(self, file: str) -> dict[str, TensorHeader]:
        """A file's own safetensors headers. A second piece of one tensor has "#2" after its name."""
        headers, seen = {}, Counter[str]()
        for name, spec in self.contents(file):
            seen[name] += 1
            whole, key = self.headers[name], name if seen[name] == 1 else f"{name}#{seen[name]}"
            while seen[name] > 1 and key in self.headers:
                key += "'"
            headers[key] = TensorHeader(whole.dtype, spec.local_shape, spec.size * whole.item_bytes)
        return headers

    def tensor_bytes(self, file: str) -> int:
        """The size of a file, less its header."""
        return sum(self._bytes_of(group, spec) for group, spec in self._pieces_in(file))

    def slices(self, name: str, wanted: ShardSpec, sizes: Mapping[str, FileChecksum]) -> Iterator[tuple[Slice, Box]]:
        """The stored blocks that make up a piece of a tensor, each with its place in that piece."""
        group, place = self._places[name]
        if (group, wanted) not in self._overlaps:
            self._overlaps[group, wanted] = [
                (stored, source, target)
                for stored in self._stored[group]
                for source, target in stored.spec.overlap(wanted)
            ]
        item_bytes = self.groups[group].header.item_bytes
        for (file, from_end, spec), source, target in self._overlaps[group, wanted]:
            offset = sizes[file].bytes - from_end + place * spec.size * item_bytes
            runs = tuple((run.start, run.stop) for run in source)
            yield Slice(file, offset, spec.local_shape, item_bytes, runs), target

    @cached_property
    def _places(self) -> dict[str, tuple[int, int]]:
        """Each tensor's group, and its place in that group."""
        return {
            name: (number, place) for number, group in enumerate(self.groups) for place, name in enumerate(group.names)
        }

    @cached_property
    def _stored(self) -> list[list[_Stored]]:
        """By group, all of its pieces."""
        stored: list[list[_Stored]] = [[] for _ in self.groups]
        for file in self.files:
            from_end = 0
            for group, spec in reversed(self._pieces_in(file)):
                from_end += self._bytes_of(group, spec)
                stored[group].append(_Stored(file, from_end, spec))
        return stored

    def _pieces_in(self, file: str) -> list[tuple[int, ShardSpec]]:
        return [
            (group, ShardSpec.from_json(self.groups[group].header.shape, spans))
            for group, spans in self.files[file].pieces
        ]

    def _bytes_of(self, group: int, spec: ShardSpec) -> int:
        header, names = self.groups[group]
        return len(names) * spec.size * header.item_bytes

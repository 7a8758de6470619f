"""A folder as the pool stores it: a list of files, whose bytes are cut into chunks that go by their hashes.

A large file is a bundle of its own. Small ones share one, so that a data set of many takes few requests.
"""

import hashlib
import itertools
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Field, StringConstraints, ValidationError
from pydantic.dataclasses import dataclass

from dtf.errors import DtfError, UsageError

CHUNK_BYTES = 4 << 20
#: Of any blob, which is a chunk or a tree's own JSON.
BLOB_BYTES = 16 << 20
MOST_FILES = 100_000
_SMALL_BYTES = CHUNK_BYTES // 8
_FILES_IN_A_BUNDLE = 256
_NEVER = {".git", "__pycache__", ".ipynb_checkpoints", ".ssh", ".netrc"}


def is_private(name: str) -> bool:
    return name in _NEVER or name in (".env", ".envrc") or name.startswith(".env.")


def check_path(path: str) -> str:
    """Only a path that stays inside whatever folder it is joined to, and that git would not obey."""
    parts = path.split("/")
    if "\0" in path or any(part.lower() in ("", ".", "..", ".git") for part in parts):
        raise ValueError(f"the path {path!r} is not a plain one inside its folder")
    try:
        if len(path.encode()) > 1024 or max(len(part.encode()) for part in parts) > 255:
            raise ValueError(f"the path {path[:60]!r}... is longer than 1,024 bytes, or has a part longer than 255")
    except UnicodeError:
        raise ValueError(f"the path {path!a} is not UTF-8") from None
    return path


Hash = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]
RelativePath = Annotated[str, AfterValidator(check_path)]
#: A path, a size, and whether it is executable.
File = tuple[RelativePath, Annotated[int, Field(ge=0)], bool]


def hash_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


@dataclass(frozen=True, slots=True)
class Bundle:
    """The bytes of its files, one after the other, are those of its chunks."""

    files: Annotated[tuple[File, ...], Field(min_length=1, fail_fast=True)]
    chunks: Annotated[tuple[Hash, ...], Field(fail_fast=True)]

    def __post_init__(self) -> None:
        if len(self.chunks) != -(-self.size // CHUNK_BYTES) or (len(self.files) > 1 and len(self.chunks) > 1):
            raise ValueError(f"the chunks of {self.files[0][0]!r} do not match its size")

    @property
    def size(self) -> int:
        return sum(size for _, size, _ in self.files)

    @property
    def key(self) -> str:
        """Names its bytes."""
        return hash_of("".join(self.chunks).encode())

    def chunk_sizes(self) -> Iterator[tuple[str, int]]:
        size = self.size
        return ((chunk, min(CHUNK_BYTES, size - index * CHUNK_BYTES)) for index, chunk in enumerate(self.chunks))


def _check_together(bundles: list[Bundle]) -> list[Bundle]:
    paths = sorted(path.replace("/", "\0") for bundle in bundles for path, _, _ in bundle.files)
    if len(paths) > MOST_FILES:
        raise ValueError(f"it has more than {MOST_FILES:,} files")
    for path, following in itertools.pairwise(paths):
        if following == path or following.startswith(f"{path}\0"):
            raise ValueError(f"{path.replace(chr(0), '/')!r} is there twice, or is both a file and a folder")
    return bundles


class Tree(BaseModel):
    version: Literal[1] = 1
    bundles: Annotated[list[Bundle], Field(fail_fast=True), AfterValidator(_check_together)]

    @staticmethod
    def parse(text: bytes) -> "Tree":
        try:
            return Tree.model_validate_json(text)
        except ValidationError as error:
            raise DtfError(f"The list of files is refused: {explain(error.errors())}.") from None

    @property
    def size(self) -> int:
        return sum(bundle.size for bundle in self.bundles)

    @property
    def paths(self) -> list[str]:
        return [path for bundle in self.bundles for path, _, _ in bundle.files]


def gather(trees: Iterable[Tree | None], *reserved: str) -> Iterator[tuple[Bundle, dict[str, str]]]:
    """What a job's machines wrote, as one folder: each bundle, with its files' names there by their paths.

    A name that an earlier machine has used goes under machine-N/. Those that programs would obey are left out.
    """
    taken = {*reserved}
    for node, tree in enumerate(trees):
        for bundle in tree.bundles if tree else ():
            paths = (path for path, _, _ in bundle.files if not any(map(is_private, path.split("/"))))
            names = {path: f"machine-{node}/{path}" if path in taken else path for path in paths}
            taken.update(names.values())
            yield bundle, names


def explain(errors: Sequence[Any]) -> str:
    """The first of pydantic's, without the input, which may be huge or secret."""
    where, what = ".".join(map(str, errors[0]["loc"]))[:200], errors[0]["msg"].removeprefix("Value error, ")
    return f"{where}: {what}" if where else str(what)


class Packer:
    """Makes trees of files on this machine. It remembers their hashes, and reads again only what has changed."""

    def __init__(self) -> None:
        self._chunks: dict[object, tuple[str, ...]] = {}
        self._places: dict[str, list[tuple[Path, int, int]]] = {}

    def pack(self, files: Mapping[str, Path]) -> Tree:
        """`files` are by their paths in the tree."""
        if len(files) > MOST_FILES:
            raise UsageError(
                f"{len(files):,} files are more than the {MOST_FILES:,} that a folder may have in a pool. "
                "Put them in a few archives, such as Parquet or tar files."
            )
        known, self._chunks, self._places, bundles = self._chunks, {}, {}, []
        for group in _groups(files):
            key = tuple(seen[1:] for seen in group)  # With no names, as checkpoints share their frozen weights.
            self._chunks[key] = known.get(key) or _hash_chunks(group, files)
            bundles.append(bundle := Bundle(tuple(seen[:3] for seen in group), self._chunks[key]))
            for index, (chunk, size) in enumerate(bundle.chunk_sizes()):
                whole = [(files[path], 0, length) for path, length, _ in bundle.files]
                self._places[chunk] = whole if len(whole) > 1 else [(whole[0][0], index * CHUNK_BYTES, size)]
        return Tree(bundles=bundles)

    def read(self, chunk: str) -> bytes:
        """One of the last tree's."""
        data = b"".join(_read(*place) for place in self._places[chunk])
        if hash_of(data) != chunk:
            raise DtfError(f"{self._places[chunk][0][0]}, or a file beside it, changed while it was sent. Try again.")
        return data


#: A file with the time of its last change and its inode.
_Seen = tuple[str, int, bool, int, int]


def _groups(files: Mapping[str, Path]) -> Iterator[list[_Seen]]:
    small: list[_Seen] = []
    room = CHUNK_BYTES
    for path in sorted(files):
        stat = files[path].stat()
        seen = (path, stat.st_size, bool(stat.st_mode & 0o100), stat.st_mtime_ns, stat.st_ino)
        if stat.st_size > _SMALL_BYTES:
            yield [seen]
            continue
        # Cuts go by names, so that a file that is added changes its own bundle and not all that follow.
        if small and (stat.st_size > room or zlib.crc32(path.encode()) % _FILES_IN_A_BUNDLE == 0):
            yield small
            small, room = [], CHUNK_BYTES
        small.append(seen)
        room -= stat.st_size
    if small:
        yield small


def _hash_chunks(group: list[_Seen], files: Mapping[str, Path]) -> tuple[str, ...]:
    path, size = group[0][:2]
    pieces = (_read(files[path], at, min(CHUNK_BYTES, size - at)) for at in range(0, size, CHUNK_BYTES))
    if len(group) > 1:
        pieces = (data for data in [b"".join(_read(files[it[0]], 0, it[1]) for it in group)] if data)
    return tuple(map(hash_of, pieces))


def _read(path: Path, offset: int, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        data = file.read(size)
    if len(data) < size:
        raise DtfError(f"{path} changed while it was sent. Try again.")
    return data

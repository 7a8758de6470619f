"""A folder as the pool stores it: a list of files, whose bytes are cut into chunks named by their hashes.

That list is a tree. A large file is a bundle of its own. Small files share a bundle, so that they take few requests.
A long list is stored in pages, each of which names the next.
"""

import hashlib
import itertools
import zlib
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Field, StringConstraints, ValidationError
from pydantic.dataclasses import dataclass
from pydantic_core import to_json

from dtf.dashboard.protocol import is_private
from dtf.errors import DtfError, UsageError
from dtf.rpc.http_messages import explain

CHUNK_BYTES = 4 << 20
#: The largest size of a blob, which is a chunk or a page of a tree.
BLOB_BYTES = 16 << 20
#: These bound the memory and the time that one request can cost the server.
PAGE_FILES, MOST_PAGES = 100_000, 100
#: A folder in the trees of a job's other machines than the first: their files of checkpoints, named by their SHA-256.
SHARES = ".dtf-shares"
_SMALL_BYTES = CHUNK_BYTES // 8
_FILES_IN_A_BUNDLE = 256


def check_path(path: str) -> str:
    """Return `path` if it stays inside any folder that it is joined to and has no `.git`. Else raise ValueError."""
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
    """The name under which `data` is stored: its SHA-256 in hex."""
    return hashlib.sha256(data).hexdigest()


@dataclass(frozen=True, slots=True)
class Bundle:
    """One large file or several small ones. Their bytes, joined in order, are the bytes of `chunks`."""

    files: Annotated[tuple[File, ...], Field(min_length=1, fail_fast=True)]
    chunks: Annotated[tuple[Hash, ...], Field(fail_fast=True)]

    def __post_init__(self) -> None:
        if len(self.chunks) != -(-self.size // CHUNK_BYTES) or (len(self.files) > 1 and len(self.chunks) > 1):
            raise ValueError(f"the chunks of {self.files[0][0]!r} do not match its size")

    @property
    def size(self) -> int:
        return sum(size for _, size, _ in self.files)

    @property
    def paths(self) -> list[str]:
        return [path for path, _, _ in self.files]

    @property
    def is_share(self) -> bool:
        """Whether it is a checkpoint's file that the first machine's tree lists under its real name, if at all."""
        return len(self.files) == 1 and self.files[0][0].startswith(f"{SHARES}/")

    @property
    def key(self) -> str:
        """A hash that identifies the bundle's bytes, whatever its files are called."""
        return hash_of("".join(self.chunks).encode())

    def chunk_sizes(self) -> Iterator[tuple[str, int]]:
        """Each chunk's hash and size."""
        size = self.size
        return ((chunk, min(CHUNK_BYTES, size - index * CHUNK_BYTES)) for index, chunk in enumerate(self.chunks))


def _check_distinct_paths(bundles: list[Bundle]) -> list[Bundle]:
    paths = sorted(path.replace("/", "\0") for bundle in bundles for path, _, _ in bundle.files)
    for path, following in itertools.pairwise(paths):
        if following == path or following.startswith(f"{path}\0"):
            raise ValueError(f"{path.replace(chr(0), '/')!r} is there twice, or is both a file and a folder")
    return bundles


class Tree(BaseModel):
    """A folder's list of files, or one page of it."""

    #: 2 on a page that has a next one, which a reader of version 1 would miss.
    version: Literal[1, 2] = 1
    bundles: Annotated[list[Bundle], Field(fail_fast=True), AfterValidator(_check_distinct_paths)]
    next_page: Hash | None = None

    @staticmethod
    def parse(text: bytes) -> "Tree":
        """Read one page."""
        try:
            page = Tree.model_validate_json(text)
        except ValidationError as error:
            raise DtfError(f"The list of files is refused: {explain(error.errors())}.") from None
        if len(page.paths) > PAGE_FILES:
            raise DtfError(f"The list of files is refused: a page of it has more than {PAGE_FILES:,} files.")
        return page

    @staticmethod
    def join(pages: Iterable["Tree"]) -> "Tree":
        """The whole list, from its pages."""
        try:
            return Tree(bundles=[bundle for page in pages for bundle in page.bundles])
        except ValidationError as error:
            raise DtfError(f"The list of files is refused: {explain(error.errors())}.") from None

    def encode(self) -> list[bytes]:
        """Its pages as blobs. The hash of the first is the tree's name."""
        groups: list[list[Bundle]] = [[]]
        files = size = 0
        for bundle in self.bundles:
            length = len(to_json(bundle)) + 1
            if groups[-1] and (files + len(bundle.files) > PAGE_FILES or size + length > BLOB_BYTES - 200):
                groups.append([])
                files = size = 0
            groups[-1].append(bundle)
            files, size = files + len(bundle.files), size + length
        if len(groups) > MOST_PAGES:
            raise UsageError(
                f"{len(self.paths):,} files are more than a folder may have in a pool. "
                "Put them in a few archives, such as Parquet or tar files."
            )
        texts: list[bytes] = []
        for group in reversed(groups):
            links: dict[str, Any] = {"version": 2, "next_page": hash_of(texts[0])} if texts else {}
            texts.insert(0, Tree.model_construct(bundles=group, **links).model_dump_json(exclude_none=True).encode())
        return texts

    @property
    def size(self) -> int:
        return sum(bundle.size for bundle in self.bundles)

    @property
    def paths(self) -> list[str]:
        return [path for bundle in self.bundles for path, _, _ in bundle.files]


def read_pages(name: str, read: Callable[[str], bytes]) -> Iterator[Tree]:
    """The pages of the tree `name`, one at a time. `read` gives a blob's bytes."""
    for _ in range(MOST_PAGES):
        yield (page := Tree.parse(read(name)))
        if page.next_page is None:
            return
        name = page.next_page
    raise DtfError(f"The list of files is refused: it has more than {MOST_PAGES} pages.")


def merge_trees(trees: Iterable[Tree | None], *reserved: str) -> Iterator[tuple[Bundle, dict[str, str]]]:
    """Merge the trees that a job's machines wrote. Yields each bundle, and a map from its paths to their merged paths.

    A path that is `reserved`, or that an earlier machine has used, goes under machine-N/. Files that programs would
    obey, such as `.env`, are left out.
    """
    files, folders = {*reserved}, set[str]()
    for node, tree in enumerate(trees):
        for bundle in tree.bundles if tree else ():
            if bundle.is_share:
                continue
            names = {}
            for path in (path for path, _, _ in bundle.files if not any(map(is_private, path.split("/")))):
                name, folder = path, f"machine-{node}"
                while name in files or name in folders or not files.isdisjoint(folders_of(name)):
                    name, folder = f"{folder}/{path}", f"{folder}_"
                names[path] = name
                files.add(name)
                folders.update(folders_of(name))
            yield bundle, names


def folders_of(path: str) -> Iterator[str]:
    """The folders above `path`: a and a/b for a/b/c."""
    return itertools.accumulate(path.split("/")[:-1], "{}/{}".format)


class Packer:
    """Makes trees from local files. It caches their hashes, so it reads again only the files that have changed."""

    def __init__(self) -> None:
        self._chunks: dict[object, tuple[str, ...]] = {}
        self._places: dict[str, list[_Range]] = {}

    def pack(self, files: Mapping[str, Path], apart: Container[str] = ()) -> Tree:
        """Make a tree from `files`, which maps each path in the tree to a local file.

        Each of the paths `apart` gets a bundle of its own, however small it is, so that another tree can list it.
        """
        known, self._chunks, self._places, bundles = self._chunks, {}, {}, []
        for group in _groups(files, apart):
            key = tuple(entry[1:] for entry in group)  # With no names, as checkpoints share their frozen weights.
            places = _cut_into_chunks(group, files)
            self._chunks[key] = known.get(key) or tuple(hash_of(_read(ranges)) for ranges in places)
            self._places.update(zip(self._chunks[key], places, strict=True))
            bundles.append(Bundle(tuple(entry[:3] for entry in group), self._chunks[key]))
        return Tree(bundles=bundles)

    def read(self, chunk: str) -> bytes:
        """Read a chunk of the tree that was packed last, and check that it has not changed."""
        if chunk not in self._places:
            raise DtfError(f"The server has lost blob {chunk[:12]}. Ask the pool's host to check its disk.")
        data = _read(self._places[chunk])
        if hash_of(data) != chunk:
            raise DtfError(f"{self._places[chunk][0][0]}, or a file beside it, changed while it was sent. Try again.")
        return data


#: A `File`, followed by the time of its last change and its inode.
_FileStat = tuple[str, int, bool, int, int]
#: A local file, an offset and a size.
_Range = tuple[Path, int, int]


def _groups(files: Mapping[str, Path], apart: Container[str]) -> Iterator[list[_FileStat]]:
    small: list[_FileStat] = []
    free_bytes = CHUNK_BYTES
    for path in sorted(files):
        stat = files[path].stat()
        entry = (path, stat.st_size, bool(stat.st_mode & 0o100), stat.st_mtime_ns, stat.st_ino)
        if stat.st_size > _SMALL_BYTES or path in apart:
            yield [entry]
            continue
        # Cuts depend on names, so that a new file changes its own bundle and not all that follow.
        if small and (stat.st_size > free_bytes or zlib.crc32(path.encode()) % _FILES_IN_A_BUNDLE == 0):
            yield small
            small, free_bytes = [], CHUNK_BYTES
        small.append(entry)
        free_bytes -= stat.st_size
    if small:
        yield small


def _cut_into_chunks(group: list[_FileStat], files: Mapping[str, Path]) -> list[list[_Range]]:
    """For each chunk of a bundle, where its bytes are."""
    if len(group) > 1 and any(size for _, size, *_ in group):
        return [[(files[path], 0, size) for path, size, *_ in group]]
    path, size = group[0][:2]
    return [[(files[path], at, min(CHUNK_BYTES, size - at))] for at in range(0, size, CHUNK_BYTES)]


def _read(ranges: list[_Range]) -> bytes:
    parts = []
    for path, offset, size in ranges:
        with path.open("rb") as file:
            file.seek(offset)
            parts.append(file.read(size))
        if len(parts[-1]) < size:
            raise DtfError(f"{path} changed while it was sent. Try again.")
    return b"".join(parts)

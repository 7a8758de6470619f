"""Uploads and downloads of folders. Only chunks that the other side lacks are sent, so a broken transfer resumes."""

import math
import os
import shutil
import sys
import time
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar

from dtf.errors import DtfError
from dtf.log import get_logger, terminal_columns
from dtf.pool.connection import Connection
from dtf.pool.protocol.jobs import Missing
from dtf.pool.trees import CHUNK_BYTES, Bundle, Packer, Tree, hash_of, read_pages
from dtf.units import format_size

Item = TypeVar("Item")
Result = TypeVar("Result")
#: Called with the bytes done and the bytes in all. It may raise to end the transfer.
Progress = Callable[[int, int], None]
_AT_ONCE = 3


class ProgressBar:
    """A `Progress` for people: a line that changes on a terminal, and one every few seconds anywhere else."""

    def __init__(self, label: str) -> None:
        self._label, self._on_terminal = label, terminal_columns() is not None
        self._began = self._shown_at = time.monotonic()
        #: The bytes that had to travel.
        self.total = 0

    def __call__(self, done: int, total: int) -> None:
        self.total, now = max(self.total, total), time.monotonic()
        if now - self._shown_at > (0.2 if self._on_terminal else 10):
            self._shown_at, rate = now, format_size(done / (now - self._began))
            text = f"{self._label}: {format_size(done)} of {format_size(total)}, {rate}/s"
            if self._on_terminal:
                print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
            else:
                get_logger().info("%s", text)

    def __enter__(self) -> "ProgressBar":
        return self

    def __exit__(self, *_: object) -> None:
        if self._on_terminal and self._shown_at > self._began:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def accumulating(progress: Progress, total: int) -> Callable[[int], None]:
    """A function that takes the size of each finished piece, and tells `progress` their sum."""
    done = 0

    def advance(size: int) -> None:
        nonlocal done
        progress(done := done + size, total)

    return advance


def upload(
    connection: Connection,
    packer: Packer,
    files: Mapping[str, Path],
    progress: Progress,
    *,
    apart: Container[str] = (),
    stored: Sequence[Bundle] = (),
) -> str:
    """Upload `files` as a tree. Returns the tree's hash, once all of it is on the server's disk.

    `apart` is for `Packer.pack`. The tree also lists the bundles `stored`, whose chunks the server has already.
    """
    tree = packer.pack(files, apart)
    if stored:
        tree = Tree.join([tree, Tree.model_construct(bundles=list(stored))])
    pages = tree.encode()
    name = hash_of(pages[0])
    sizes = dict(pair for bundle in tree.bundles for pair in bundle.chunk_sizes())

    def send(chunk: str) -> int:
        connection.send("PUT", f"/blobs/{chunk}", packer.read(chunk))
        return sizes[chunk]

    for page in pages:
        connection.send("PUT", f"/blobs/{hash_of(page)}", page)
    while missing := connection.ask(Missing, "PUT", f"/trees/{name}").blobs:
        advance = accumulating(progress, sum(sizes[chunk] for chunk in missing))
        advance(0)
        for size in in_parallel(send, missing):
            advance(size)
    return name


def get_tree(connection: Connection, name: str) -> Tree:
    """Download the list of files whose hash is `name`."""
    return Tree.join(read_pages(name, partial(_get, connection)))


def read_file(connection: Connection, tree: Tree, path: str, most_bytes: int) -> bytes:
    """Download one of a tree's files into memory, or only its first `most_bytes`."""
    bundle = next(bundle for bundle in tree.bundles if path in bundle.paths)
    *before, size = (size for _, size, _ in bundle.files[: bundle.paths.index(path) + 1])
    start, end = sum(before), sum(before) + min(size, most_bytes)
    return b"".join(_get(connection, chunk) for chunk in bundle.chunks[: math.ceil(end / CHUNK_BYTES)])[start:end]


def separate(connection: Connection, tree: Tree, paths: Container[str]) -> list[Bundle]:
    """A bundle for each of a tree's files that is among `paths`. One that shares its bundle is uploaded again."""
    bundles = []
    for bundle in tree.bundles:
        for file in (file for file in bundle.files if file[0] in paths):
            chunks = bundle.chunks
            if len(bundle.files) > 1:
                data = read_file(connection, tree, file[0], CHUNK_BYTES)
                connection.send("PUT", f"/blobs/{hash_of(data)}", data)
                chunks = (hash_of(data),) if data else ()
            bundles.append(Bundle((file,), chunks))
    return bundles


def download(connection: Connection, bundle: Bundle, path: Path, advance: Callable[[int], None]) -> None:
    """Fill `path` with a bundle's bytes. Whole chunks that it holds already are kept."""
    with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666), "r+b") as file:
        for chunk, size in bundle.chunk_sizes():
            start = file.tell()
            if hash_of(file.read(size)) != chunk:
                if len(data := _get(connection, chunk)) != size:
                    raise DtfError(f"A part of {bundle.files[0][0]} has the wrong size.")
                file.seek(start)
                file.write(data)
            advance(size)
        file.truncate()
        file.flush()
        os.fsync(file.fileno())


def unpack(bundle: Bundle, source: Path, place: Callable[[str], Path | None], *, link: bool = False) -> None:
    """Write each file of a downloaded bundle to `place(path)`, which must not exist. A place of None skips the file.

    With `link`, a bundle of one file is hard-linked instead of copied where that is possible.
    """
    with source.open("rb") as whole:
        for path, size, is_executable in bundle.files:
            data = whole.read(size) if len(bundle.files) > 1 else None
            if (target := place(path)) is None:
                continue
            target.parent.mkdir(parents=True, exist_ok=True)
            if data is None and link and not is_executable:
                try:
                    os.link(source, target)
                    continue
                except OSError:  # Some file systems have no hard links.
                    pass
            mode = 0o777 if is_executable else 0o666
            with os.fdopen(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                if data is None:
                    shutil.copyfileobj(whole, file)
                else:
                    file.write(data)


def in_parallel(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterable[Result]:
    """Map `function` over `items` in a few threads. After an error, the items that have not begun are cancelled."""
    threads = ThreadPoolExecutor(_AT_ONCE)
    try:
        yield from threads.map(function, items)
    finally:
        threads.shutdown(cancel_futures=True)


def _get(connection: Connection, name: str) -> bytes:
    data = connection.send("GET", f"/blobs/{name}")
    if hash_of(data) != name:
        raise DtfError(f"The server's copy of blob {name[:12]} is damaged. Ask the pool's host to check its disk.")
    return data

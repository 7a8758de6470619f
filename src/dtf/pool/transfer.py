"""Trees to the server and back. Only chunks that the other side lacks travel, so a transfer resumes after any break."""

import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from dtf.errors import DtfError, UsageError
from dtf.pool.connection import Connection
from dtf.pool.protocol.jobs import Missing
from dtf.pool.trees import BLOB_BYTES, Bundle, Packer, Tree, hash_of

Item = TypeVar("Item")
#: Is told the bytes that have travelled and all that must. It may raise to end the transfer.
Progress = Callable[[int, int], None]
_AT_ONCE = 3


def upload(connection: Connection, packer: Packer, files: Mapping[str, Path], progress: Progress) -> str:
    """Returns the tree's hash, once all of it is on the server's disk."""
    tree = packer.pack(files)
    text = tree.model_dump_json().encode()
    if len(text) > BLOB_BYTES:
        raise UsageError(f"The list of {len(files):,} files is longer than 16 MiB. Send fewer, or split the folder.")
    name = hash_of(text)
    sizes = dict(pair for bundle in tree.bundles for pair in bundle.chunk_sizes())

    def send(chunk: str) -> int:
        connection.send("PUT", f"/blobs/{chunk}", packer.read(chunk))
        return sizes[chunk]

    connection.send("PUT", f"/blobs/{name}", text)
    while missing := connection.ask(Missing, "PUT", f"/trees/{name}").blobs:
        done, total = 0, sum(sizes[chunk] for chunk in missing)
        progress(done, total)
        for size in in_parallel(send, missing):
            progress(done := done + size, total)
    return name


def get_tree(connection: Connection, name: str) -> Tree:
    return Tree.parse(_get(connection, name))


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
    """Write the files of a downloaded bundle, each in the `place` for its path, which must be free, or nowhere."""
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
            with os.fdopen(
                os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666 | 0o111 * is_executable), "wb"
            ) as file:
                shutil.copyfileobj(whole, file) if data is None else file.write(data)


def in_parallel(function: Callable[[Item], int], items: Iterable[Item]) -> Iterable[int]:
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

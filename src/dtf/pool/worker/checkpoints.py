"""Finds dtf's checkpoints among a job's files, and reads from their manifests which files make them whole."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from posixpath import basename, dirname

from dtf.checkpoint.format.manifest import FORMAT, NAME, Manifest
from dtf.errors import DtfError
from dtf.pool import transfer
from dtf.pool.connection import Connection
from dtf.pool.protocol.workers import Share, ShareOrder
from dtf.pool.trees import Tree, check_path
from dtf.pool.worker.outbox import checkpoints_among

#: The job has written the manifest, and must not be able to fill the lender's memory with it.
_LARGEST_MANIFEST_BYTES = 128 << 20
#: A manifest names its format within these.
_HEAD_BYTES = 100


@dataclass(frozen=True)
class Checkpoint:
    """What one manifest says. Paths are those in the job's directory."""

    folder: str
    step: int
    is_damaged: bool = False
    #: By path, the files that the manifest lists, and the rank that has written each.
    shares: dict[str, Share] = field(default_factory=dict)
    writers: dict[str, int] = field(default_factory=dict)

    @property
    def run(self) -> str:
        """The checkpoints/ folder that holds it."""
        return dirname(self.folder)

    @property
    def paths(self) -> set[str]:
        """The manifest and the files that it lists."""
        return {f"{self.folder}/{NAME}", *self.shares}


def local_checkpoints(files: Mapping[str, Path]) -> list[Checkpoint]:
    """The checkpoints that have a manifest among `files`."""

    def read(path: str) -> bytes:
        with files[path].open("rb") as file:
            return file.read(_LARGEST_MANIFEST_BYTES)

    return _find(files, read)


def stored_checkpoints(connection: Connection, tree: Tree) -> list[Checkpoint]:
    """The checkpoints that have a manifest in a tree on the server."""
    return _find(tree.paths, lambda path: transfer.read_file(connection, tree, path, _LARGEST_MANIFEST_BYTES))


def own_part(tree: Tree, checkpoints: Collection[Checkpoint], order: ShareOrder) -> Tree:
    """`tree`, less the files of checkpoints that other workers download. The ranks fetch those from each other.

    A file goes to the rank that verifies it on a resume, which on the same layout is also the one that needs it.
    """
    elsewhere = {
        path
        for checkpoint in checkpoints
        for path, writer in checkpoint.writers.items()
        if not order.first_rank <= writer % order.job_ranks < order.first_rank + order.ranks
    }
    return Tree(bundles=[bundle for bundle in tree.bundles if not elsewhere.issuperset(bundle.paths)])


def name_in_request(path: str) -> str:
    """A file's step- folder and name. The folders above may differ, as a script can rename them on one machine."""
    return f"{basename(dirname(path))}/{basename(path)}"


def _find(paths: Collection[str], read: Callable[[str], bytes]) -> list[Checkpoint]:
    found = []
    for path, (_, step) in checkpoints_among(paths).items():
        if basename(path) == NAME and f'"{FORMAT}"'.encode() in (text := read(path))[:_HEAD_BYTES]:
            found.append(_parse(dirname(path), step, text))
    return found


def _parse(folder: str, step: int, text: bytes) -> Checkpoint:
    with suppress(DtfError, ValueError, TypeError, LookupError, RecursionError, OverflowError):
        manifest, shares, writers = Manifest.parse(text, folder), {}, {}
        for name, shard in manifest.shards.items():
            path = check_path(f"{folder}/{name}")
            shares[path] = Share(name=name_in_request(path), bytes=shard.bytes, sha256=shard.sha256)
            if manifest.index:
                writers[path] = int(next(iter(manifest.index["files"][name]["ranks"]), 0))
        return Checkpoint(folder, step, shares=shares, writers=writers)
    return Checkpoint(folder, step, is_damaged=True)

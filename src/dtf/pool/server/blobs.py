"""A room's files on disk: blobs by their hashes, and marks on those that are trees."""

import hashlib
import os
import shutil
import tempfile
import threading
from collections.abc import AsyncIterator, Collection
from contextlib import suppress
from pathlib import Path

from anyio.to_thread import run_sync

from dtf.errors import DtfError
from dtf.pool.refusal import Refusal
from dtf.pool.trees import BLOB_BYTES, Tree
from dtf.store.files import sync_directory
from dtf.units import format_size

#: What nothing refers to stays this long after its last use, and an upload that broke off for a day.
GRACE_S, DRAFT_S = 3600, 86400
#: Left free for the database.
_RESERVE_BYTES = 256 << 20
#: A large tree takes much memory while it is open.
_one_tree = threading.Lock()


class Blobs:
    def __init__(self, folder: Path, quota_bytes: int) -> None:
        self.folder, self._quota_bytes = folder, quota_bytes
        for part in ("blobs", "trees", "drafts", "incoming"):
            (folder / part).mkdir(parents=True, exist_ok=True)
        for left in (folder / "incoming").iterdir():
            left.unlink()
        #: Counted anew by each collection.
        self.stored_bytes = 0
        #: Keeps a collection from deleting a blob between the look at its age and its next use.
        self._lock = threading.Lock()

    def path(self, name: str) -> Path:
        return self.folder / "blobs" / name[:2] / name

    def use(self, name: str) -> int | None:
        """A blob's size, if it is here. It then stays for a while."""
        with self._lock, suppress(FileNotFoundError):
            os.utime(self.path(name))
            return self.path(name).stat().st_size
        return None

    def is_crowded_by(self, held_bytes: int) -> bool:
        """Whether as much again would not fit, of what the room holds elsewhere on this disk."""
        free_bytes = shutil.disk_usage(self.folder).free - 2 * _RESERVE_BYTES
        return held_bytes > min(self._quota_bytes - self.stored_bytes - held_bytes, free_bytes)

    def require_room(self, more_bytes: int) -> None:
        if self.stored_bytes + more_bytes > self._quota_bytes:
            raise Refusal(
                507, f"The room has used its {format_size(self._quota_bytes)}. Its host can raise --room-quota."
            )
        if shutil.disk_usage(self.folder).free < _RESERVE_BYTES + BLOB_BYTES:
            raise Refusal(507, "The server's disk is full. Ask the pool's host to free some, or to lower --keep-days.")

    async def add(self, name: str, pieces: AsyncIterator[bytes]) -> None:
        is_new = self.use(name) is None
        self.require_room(1 if is_new else -self.stored_bytes)
        digest, size = hashlib.sha256(), 0
        descriptor, temporary = tempfile.mkstemp(dir=self.folder / "incoming")
        try:
            with os.fdopen(descriptor, "wb") as file:
                async for piece in pieces:
                    digest.update(piece)
                    size += file.write(piece)
            if digest.hexdigest() != name:
                raise Refusal(422, "The blob does not have the hash that it was sent under. Send it again.")
            await run_sync(self._settle, Path(temporary), self.path(name))
            self.stored_bytes += size * is_new
        finally:
            Path(temporary).unlink(missing_ok=True)

    def _settle(self, temporary: Path, path: Path) -> None:
        with temporary.open("rb") as file:
            os.fsync(file.fileno())
        if not path.parent.exists():
            path.parent.mkdir(exist_ok=True)
            sync_directory(path.parent.parent)
        with self._lock:
            temporary.replace(path)
        sync_directory(path.parent)

    def offer(self, name: str) -> list[str]:
        """Take a blob for a tree. Returns the chunks that it lacks."""
        if self.use(name) is None:
            raise Refusal(404, f"This room has no blob {name[:12]}. Upload the tree's own JSON first.")
        with _one_tree:
            try:
                tree = Tree.parse(self.path(name).read_bytes())
            except DtfError as error:
                raise Refusal(422, str(error)) from None
            if tree.size > self._quota_bytes:
                sizes = f"{format_size(tree.size)} are more than the room's {format_size(self._quota_bytes)}"
                raise Refusal(413, f"{sizes}. Send less, or ask the pool's host to raise --room-quota.")
            missing = {}
            for chunk, size in (pair for bundle in tree.bundles for pair in bundle.chunk_sizes()):
                if (found := self.use(chunk)) is None:
                    missing[chunk] = size
                elif found != size:
                    raise Refusal(422, f"The tree gives the blob {chunk[:12]} the wrong size.")
        facts = f"{tree.size} {int('requirements.txt' in tree.paths)}"
        with self._lock:
            mark = self.folder / ("drafts" if missing else "trees") / name
            mark.write_text(facts)
        if not missing:
            (self.folder / "drafts" / name).unlink(missing_ok=True)
        return list(missing)

    def tree(self, name: str) -> Tree:
        """One that has been offered."""
        with _one_tree:
            return Tree.parse(self.path(name).read_bytes())

    def describe(self, name: str) -> tuple[int, bool]:
        """A whole tree's size, and whether it has a requirements.txt. It then stays for a while."""
        try:
            with self._lock:
                os.utime(mark := self.folder / "trees" / name)
                size, installs = mark.read_text().split()
        except (FileNotFoundError, ValueError):
            raise Refusal(409, f"This room has no whole tree {name[:12]}. Upload it first.") from None
        return int(size), installs == "1"

    def collect(self, wanted: Collection[str], now: float) -> int:
        """Delete what neither the `wanted` trees nor recent ones hold. Returns the bytes that went."""
        trees = set(wanted)
        for kind, life_s in (("trees", GRACE_S), ("drafts", DRAFT_S)):
            for mark in list((self.folder / kind).iterdir()):
                if mark.name in wanted or not self._expire(mark, now - life_s):
                    trees.add(mark.name)
        kept = set(trees)
        for name in trees:
            with _one_tree, suppress(FileNotFoundError):
                kept.update(it for bundle in Tree.parse(self.path(name).read_bytes()).bundles for it in bundle.chunks)
        before, stored, freed = self.stored_bytes, 0, 0
        for path in self.folder.glob("blobs/*/*"):
            size = path.stat().st_size
            if path.name not in kept and self._expire(path, now - GRACE_S):
                freed += size
            else:
                stored += size
        self.stored_bytes += stored - before
        return freed

    def _expire(self, path: Path, before: float) -> bool:
        with self._lock, suppress(FileNotFoundError):
            if path.stat().st_mtime < before:
                path.unlink()
                return True
        return False

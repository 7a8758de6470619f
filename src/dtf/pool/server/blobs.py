"""A room's content-addressed store on disk."""

import hashlib
import os
import shutil
import tempfile
import threading
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from anyio.to_thread import run_sync

from dtf.errors import DtfError
from dtf.files import sync_directory
from dtf.pool.trees import BLOB_BYTES, Tree, read_pages
from dtf.rpc.http_server import ApiError
from dtf.units import format_size

#: What nothing refers to stays this long after its last use, and an upload that broke off for a day.
GRACE_S, DRAFT_S = 3600, 86400
#: Left free for the database.
_RESERVE_BYTES = 256 << 20
#: A large tree takes much memory while it is open.
_tree_lock = threading.Lock()
#: The limit for a tree that is opened whole, for the dashboard.
_MOST_OPEN_PAGES = 5


class Blobs:
    """Stores blobs by their hashes, within the room's quota.

    A file in trees/ marks a blob as a tree whose chunks are all here, and one in drafts/ as a tree that lacks some.
    """

    def __init__(self, folder: Path, quota_bytes: int) -> None:
        self.folder, self._quota_bytes = folder, quota_bytes
        for part in ("blobs", "trees", "drafts", "incoming"):
            (folder / part).mkdir(parents=True, exist_ok=True)
        for left in (folder / "incoming").iterdir():
            left.unlink()
        #: Counted anew by each collection.
        self.stored_bytes = 0
        #: Keeps a collection from deleting a blob between the check of its age and its next use.
        self._lock = threading.Lock()

    def path(self, name: str) -> Path:
        """Where the blob with that hash is, or would be."""
        return self.folder / "blobs" / name[:2] / name

    def use(self, name: str) -> int | None:
        """A blob's size, or None if it is not here. This also keeps the blob from being collected for a while."""
        with self._lock, suppress(FileNotFoundError):
            os.utime(self.path(name))
            return self.path(name).stat().st_size
        return None

    def is_crowded_by(self, held_bytes: int) -> bool:
        """Whether the `held_bytes` that the room keeps elsewhere on this disk could not double and still fit."""
        free_bytes = shutil.disk_usage(self.folder).free - 2 * _RESERVE_BYTES
        return held_bytes > min(self._quota_bytes - self.stored_bytes - held_bytes, free_bytes)

    def require_room(self, more_bytes: int) -> None:
        """Raise a 507 unless `more_bytes` fit the quota and the disk has space."""
        if self.stored_bytes + more_bytes > self._quota_bytes:
            used = f"{format_size(self.stored_bytes)} of its {format_size(self._quota_bytes)}"
            raise ApiError(507, f"The room has used {used}, and this does not fit. Its host can raise --room-quota.")
        if shutil.disk_usage(self.folder).free < _RESERVE_BYTES + BLOB_BYTES:
            raise ApiError(507, "The server's disk is full. Ask the pool's host to free some, or to lower --keep-days.")

    async def add(self, name: str, pieces: AsyncIterator[bytes]) -> None:
        """Store a blob durably, after checking that it has the hash `name`."""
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
                raise ApiError(422, "The blob does not have the hash that it was sent under. Send it again.")
            await run_sync(self._commit, Path(temporary), self.path(name))
            if is_new:
                self.stored_bytes += size
        finally:
            Path(temporary).unlink(missing_ok=True)

    def _commit(self, temporary: Path, path: Path) -> None:
        with temporary.open("rb") as file:
            os.fsync(file.fileno())
        if not path.parent.exists():
            path.parent.mkdir(exist_ok=True)
            sync_directory(path.parent.parent)
        with self._lock:
            temporary.replace(path)
        sync_directory(path.parent)

    def offer(self, name: str) -> list[str]:
        """Register the blob `name` as a tree. Returns the chunks of it that are missing."""
        missing, size, installs = dict[str, int](), 0, False
        with _tree_lock:
            try:
                for page in read_pages(name, self._read_offered):
                    size, installs = size + page.size, installs or "requirements.txt" in page.paths
                    missing |= self._missing(page)
            except DtfError as error:
                raise ApiError(422, str(error)) from None
        if size > self._quota_bytes:
            sizes = f"{format_size(size)} are more than the room's {format_size(self._quota_bytes)}"
            raise ApiError(413, f"{sizes}. Send less, or ask the pool's host to raise --room-quota.")
        if missing:
            self.require_room(sum(missing.values()))
        facts = f"{size} {int(installs)}"
        with self._lock:
            mark = self.folder / ("drafts" if missing else "trees") / name
            mark.write_text(facts)
        if not missing:
            (self.folder / "drafts" / name).unlink(missing_ok=True)
        return list(missing)

    def _read_offered(self, name: str) -> bytes:
        if self.use(name) is None:
            raise ApiError(404, f"This room has no blob {name[:12]}. Upload the tree's own JSON first.")
        return self.path(name).read_bytes()

    def _missing(self, page: Tree) -> dict[str, int]:
        missing = {}
        for chunk, size in (pair for bundle in page.bundles for pair in bundle.chunk_sizes()):
            if (found := self.use(chunk)) is None:
                missing[chunk] = size
            elif found != size:
                raise ApiError(422, f"The tree gives the blob {chunk[:12]} the wrong size.")
        return missing

    def _pages(self, name: str) -> Iterator[Tree]:
        return read_pages(name, lambda page: self.path(page).read_bytes())

    def tree(self, name: str) -> Tree:
        """Read a registered tree into memory. Raises a 413 if it is too long for that."""
        with _tree_lock:
            pages = list(islice(self._pages(name), _MOST_OPEN_PAGES))
            if pages[-1].next_page:
                raise ApiError(413, "The job has too many files for a browser. Get them with `dtf fetch`.")
            return Tree.join(pages)

    def describe(self, name: str) -> tuple[int, bool]:
        """A complete tree's size, and whether it has a requirements.txt. This also keeps the tree for a while."""
        try:
            with self._lock:
                os.utime(mark := self.folder / "trees" / name)
                size, installs = mark.read_text().split()
        except (FileNotFoundError, ValueError):
            raise ApiError(409, f"This room has no whole tree {name[:12]}. Upload it first.") from None
        return int(size), installs == "1"

    def collect(self, wanted: Collection[str], now: float) -> int:
        """Delete the blobs that neither the `wanted` trees nor recently used ones hold. Returns the bytes freed."""
        trees = set(wanted)
        for kind, life_s in (("trees", GRACE_S), ("drafts", DRAFT_S)):
            for mark in list((self.folder / kind).iterdir()):
                if mark.name in wanted or not self._expire(mark, now - life_s):
                    trees.add(mark.name)
        kept = set(trees)
        for name in trees:
            with _tree_lock, suppress(FileNotFoundError):
                for page in self._pages(name):
                    kept.update(filter(None, [page.next_page]), *(bundle.chunks for bundle in page.bundles))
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

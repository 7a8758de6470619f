"""On the first worker of several: makes a tree with whole checkpoints from the shares that all workers have uploaded.

The first worker asks the others, through the server, for the files that it lacks. They upload those, and it lists
their chunks in its own tree. So it sends only its own bytes, and the job's files change in one step, from one tree
whose checkpoints are whole to the next.
"""

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from posixpath import basename, dirname

from dtf.cluster.hosts import list_some
from dtf.pool import transfer
from dtf.pool.connection import Connection
from dtf.pool.protocol.workers import Ending, Share, ShareRequest, SharesReceipt
from dtf.pool.trees import Bundle, Packer, Tree
from dtf.pool.worker.checkpoints import Checkpoint, local_checkpoints

_POLL_S = 1
#: After an outage of their common uplink, the other workers may come back this much later than the first.
_SILENCE_S = 10


class ShareCollector:
    """Uploads the first worker's files as a tree that also has the other workers' shares."""

    def __init__(
        self,
        connection: Connection,
        task_id: str,
        restored: Tree,
        checkpoints: list[Checkpoint],
        note: Callable[[str], None],
    ) -> None:
        """`checkpoints` are those in `restored`. `note` adds a line to the job's log."""
        self._connection, self._path, self._note = connection, f"/tasks/{task_id}/shares", note
        self._packer, self._number = Packer(), 0
        #: The job's files on the server, and the checkpoints among them. And the same for the last `upload`.
        self._stored = self._uploaded = restored, checkpoints
        #: Whether the last `upload` has left out a checkpoint, and has brought no new one.
        self.has_missed = False

    def upload(self, files: Mapping[str, Path], progress: transfer.Progress, ending: Ending | None) -> str:
        """Upload `files`, and return the tree's hash. `ending` is given once the job has ended here.

        A checkpoint that cannot be made whole is left out, and the one that the server has stays in its place.
        """
        checkpoints = local_checkpoints(files)
        lacking = {path: share for found in checkpoints for path, share in found.shares.items() if path not in files}
        apart = {path for found in checkpoints for path in found.paths}
        bundles = self._stored_shares()
        if wanted := {share.sha256: share for share in lacking.values() if share.sha256 not in bundles}:
            self._number += 1
            stop = ending is not None and ending.how != "finished"
            request = ShareRequest(number=self._number, shares=list(wanted.values()), stop=stop)
            self._connection.send("PUT", self._path, request)
            transfer.upload(self._connection, self._packer, files, progress, apart=apart)  # While the others do.
            bundles |= self._wait_for_shares(request, progress, is_last=ending is not None)

        def is_here(path: str, share: Share) -> bool:
            if path in files:
                return files[path].stat().st_size == share.bytes
            return share.sha256 in bundles and bundles[share.sha256].size == share.bytes

        whole = [
            found
            for found in checkpoints
            if not found.is_damaged and all(is_here(path, share) for path, share in found.shares.items())
        ]
        missed = [found for found in checkpoints if found not in whole]
        earlier = self._not_surpassed_by(whole) if missed else []
        if missed and ending:
            names = list_some([found.folder for found in missed])
            self._note(f"These checkpoints are not kept, as some of their files are on no worker or damaged: {names}.")
        others = [
            Bundle(((path, share.bytes, False),), bundles[share.sha256].chunks)
            for found in whole
            for path, share in found.shares.items()
            if path in lacking
        ]
        kept = {path for found in earlier for path in found.paths}
        others += transfer.separate(self._connection, self._stored[0], kept)
        left_out = {found.folder for found in missed}
        own = {path: file for path, file in files.items() if path not in kept and dirname(path) not in left_out}
        name = transfer.upload(self._connection, self._packer, own, progress, apart=apart, stored=others)
        self.has_missed = bool(missed) and all(found in self._stored[1] for found in whole)
        self._uploaded = transfer.get_tree(self._connection, name), [*whole, *earlier]
        return name

    def note_accepted(self) -> None:
        """Record that the tree of the last `upload` is now the job's files."""
        self._stored = self._uploaded

    def _stored_shares(self) -> dict[str, Bundle]:
        """By SHA-256, the shares among the job's files on the server, such as frozen weights."""
        tree, checkpoints = self._stored
        alone = {bundle.paths[0]: bundle for bundle in tree.bundles if len(bundle.files) == 1}
        shares = (pair for found in checkpoints for pair in found.shares.items())
        return {share.sha256: alone[path] for path, share in shares if path in alone}

    def _not_surpassed_by(self, whole: list[Checkpoint]) -> list[Checkpoint]:
        """The server's checkpoints that are later than all `whole` ones of their runs."""
        newest = dict(sorted((found.run, found.step) for found in whole))
        return [found for found in self._stored[1] if found.step > newest.get(found.run, -1)]

    def _wait_for_shares(
        self, request: ShareRequest, progress: transfer.Progress, *, is_last: bool
    ) -> dict[str, Bundle]:
        """By SHA-256, what the other workers have uploaded. Only the last upload does without a silent worker."""
        total, heard_at = sum(share.bytes for share in request.shares), None
        while True:
            progress(0, total)
            receipt = self._connection.ask(SharesReceipt, "PUT", self._path, request, wait=_POLL_S)
            if receipt.uploading or heard_at is None:
                heard_at = time.monotonic()
            has_given_up = is_last and time.monotonic() - heard_at > _SILENCE_S
            if not receipt.uploading and (not receipt.silent or has_given_up):
                break
        trees = [transfer.get_tree(self._connection, name) for name in receipt.trees]
        return {basename(bundle.paths[0]): bundle for tree in trees for bundle in tree.bundles if bundle.is_share}

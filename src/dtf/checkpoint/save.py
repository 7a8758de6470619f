"""One save, whose phases all ranks go through together: begin, write, commit, and for object storage upload.

An older checkpoint is deleted only once the new one is committed on every volume. So whichever rank or host is lost at
whichever moment, the other hosts have all files of a finished checkpoint.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from dtf.checkpoint.destination import Destination
from dtf.checkpoint.format import tensors
from dtf.checkpoint.format.manifest import FileChecksum, Manifest
from dtf.checkpoint.shares import transport
from dtf.checkpoint.shares.plan import FROZEN, SavePlan
from dtf.checkpoint.shares.together import RankFailed, attempt_on_all_ranks, in_threads
from dtf.checkpoint.storage.fence import Superseded
from dtf.checkpoint.storage.remote import RemoteStorage
from dtf.errors import DtfError
from dtf.rpc.control import Control


@dataclass(frozen=True)
class Snapshot:
    """One rank's part of a state that training can no longer change."""

    plan: SavePlan
    #: On rank 0: all that is not an array, as the manifest's `state`.
    state: dict[str, Any]
    #: For each file that the plan has this rank make: the bytes of its tensors, in order. Any thread may call it.
    data: Callable[[str], Iterable[Any]]

    def bytes_of(self, file: str) -> Iterator[memoryview]:
        """A whole file, a few megabytes at a time."""
        yield memoryview(tensors.beginning(self.plan.index.headers_in(file)))
        yield from transport.in_chunks(self.data(file))


class Save:
    """This rank's part in one save. `frozen` has the earlier files that it may link to."""

    def __init__(
        self,
        job: Control,
        destination: Destination,
        step: int,
        snapshot: Snapshot,
        state: dict[str, Any],
        frozen: dict[FileChecksum, Path],
    ) -> None:
        self._job, self._destination, self.step, self._snapshot = job, destination, step, snapshot
        self._plan, self._state, self._earlier = snapshot.plan, state, frozen
        self._local = destination.local
        self.folder = self._local.folder(step)
        #: Whether the checkpoint is finished in the local folders.
        self.is_committed = False
        self._has_begun = False
        #: By rank, where it serves the files that it is the source of. And the checksums of the frozen files.
        self._addresses: list[transport.Address] = []
        self._frozen: dict[str, FileChecksum] = {}

    def run(self) -> Manifest:
        """Raises RankFailed if a rank could not do its part, and DtfError if one was lost."""
        with ExitStack() as servers:
            try:
                self._begin(servers)
                manifest = Manifest(self.step, self._write_files(), self._state, self._plan.index.to_json())
                text = self._job.bytes_from_rank_0(self._what, manifest.to_bytes)
                self._on_each_volume(partial(self._local.commit, self.step, text))
            except RankFailed:  # After the loss of a rank the files stay, as another volume may have committed.
                self._abort()
                raise
            self.is_committed = True
            self._on_each_volume(self._local.retire_old)
            if self._destination.remote:
                self._upload(self._destination.remote, manifest, text)
        return manifest

    @property
    def _what(self) -> str:
        return f"the writing of step {self.step}"

    def _on_each_volume(self, action: Callable[[], None]) -> None:
        attempt_on_all_ranks(self._job, self._what, lambda: action() if self._destination.manages_local else None)

    def _on_rank_0(self, action: Callable[[], Any]) -> Any:
        return attempt_on_all_ranks(self._job, self._what, lambda: action() if self._job.rank == 0 else None)[0]

    def _begin(self, servers: ExitStack) -> None:
        plan, rank, volumes = self._plan, self._job.rank, self._destination.volumes
        provided = [file for file, source in plan.sources.items() if source == rank]
        # Rank 0 uploads the files of a host that cannot reach the object storage.
        may_be_asked = bool(self._destination.remote) and volumes.of_rank[rank] != 0
        is_needed = any(may_be_asked or plan.writers(file) != [rank] for file in provided)

        def begin() -> list[Any]:
            if rank == 0:
                self._destination.storage.replace_deleted_directory()
            if self._destination.manages_local:
                own = [
                    file for file in plan.sources if rank in (volumes.of_rank[other] for other in plan.writers(file))
                ]
                new = [file for file in own if not (self._earlier and file.startswith(FROZEN))]
                self._local.require_room(sum(map(plan.index.tensor_bytes, new)))
                self._local.begin(self.step, plan.sources)
                self._has_begun = True
            # By content, since a frozen parameter can still change: an EMA teacher does.
            frozen = {
                file: vars(tensors.checksum_of(self._snapshot.bytes_of(file)))
                for file in provided
                if file.startswith(FROZEN)
            }
            address = servers.enter_context(transport.serving(self._snapshot.bytes_of)) if is_needed else None
            return [str(self._local.path(self.step)) if self._has_begun else None, address, frozen]

        folders, addresses, frozen = zip(*attempt_on_all_ranks(self._job, self._what, begin), strict=True)
        self._addresses = list(addresses)
        self._frozen = {file: FileChecksum(**shard) for own in frozen for file, shard in own.items()}
        self.folder = self._local.folder(self.step)
        if (volume := volumes.of_rank[rank]) is not None and not self.folder.is_dir():
            self.folder = Path(folders[volume])  # The run's directory was deleted, and its manager has made another.

    def _abort(self) -> None:
        try:
            if self._has_begun:
                self._local.abort(self.step)
        except Superseded as error:  # That is why the save has failed, and the folder is now the later job's.
            raise RankFailed(self._host, str(error), Superseded, is_explained=True) from None

    @property
    def _host(self) -> str:
        return self._destination.volumes.hosts[self._job.rank]

    def _write_files(self) -> dict[str, FileChecksum]:
        """Write every copy of every file, and return their checksums."""
        plan, rank = self._plan, self._job.rank
        written = self._write([file for file in plan.sources if rank in plan.writers(file)], self._write_file)
        shards = {file: written[plan.writers(file)[0]][file] for file in plan.sources}
        # Unlike GPUs round differently, so another replica's copy may differ in its last bits.
        if any(shard != shards[file] for own in written for file, shard in own.items()):
            again = self._write([file for file, shard in written[rank].items() if shard != shards[file]], self._fetch)
            wrong = [(other, file) for other, own in enumerate(again) for file in own if own[file] != shards[file]]
            if wrong:
                other, file = wrong[0]
                raise RankFailed(self._destination.volumes.hosts[other], f"{file} has arrived damaged", DtfError, True)
        return shards

    def _write(self, files: list[str], write: Callable[[str], FileChecksum]) -> list[dict[str, FileChecksum]]:
        """Returns the checksums of what each rank has written."""
        written = {}

        def write_one(file: str) -> None:
            try:
                written[file] = vars(write(file))
            except OSError as error:
                if error.errno:  # A pinned or temporary path would tell the user nothing.
                    error.filename = os.path.realpath(self.folder / file)
                raise

        def write_all() -> dict[str, Any]:
            in_threads([partial(write_one, file) for file in files])
            return written

        sent = attempt_on_all_ranks(self._job, self._what, write_all)
        return [{file: FileChecksum(**shard) for file, shard in own.items()} for own in sent]

    def _write_file(self, file: str) -> FileChecksum:
        if (shard := self._frozen.get(file)) and (earlier := self._earlier.get(shard)):
            with suppress(OSError):  # It may be gone, and some file systems have no hard links.
                os.link(earlier, self.folder / file)
                return shard
        if self._job.rank in self._plan.receivers[file]:
            return self._fetch(file)
        return tensors.write_pieces(self.folder / file, self._snapshot.bytes_of(file))

    def _fetch(self, file: str) -> FileChecksum:
        index, source = self._plan.index, self._plan.sources[file]
        size = len(tensors.beginning(index.headers_in(file))) + index.tensor_bytes(file)
        host = self._destination.volumes.hosts[source]
        with closing(transport.Download(self._addresses[source], host, file)) as download:
            return tensors.write_pieces(self.folder / file, transport.in_chunks(download.chunks(size)))

    def _upload(self, remote: RemoteStorage, manifest: Manifest, text: bytes) -> None:
        """Each rank uploads the files that it has written. Rank 0 uploads those that have not arrived."""
        uploaded: list[str] = []

        def begin() -> list[str]:
            remote.begin(self.step, manifest.shards)
            return remote.copy_unchanged(manifest)

        def upload_own() -> list[str]:
            with suppress(DtfError):  # This host may lack the credentials.
                for file in manifest.shards.keys() - copied:
                    if self._job.rank in self._plan.writers(file) and remote.upload(self.step, file):
                        uploaded.append(file)
            return uploaded

        def finish() -> None:
            for file in manifest.shards.keys() - sent.intersection(remote.uploaded(self.step)):
                if not (self.folder / file).exists() and self._fetch(file) != manifest.shards[file]:
                    raise DtfError(f"{file} has arrived damaged.")
                remote.upload_as_owner(self.step, file)
            remote.commit(self.step, text)
            remote.note_whole(manifest)
            remote.retire_old()

        copied = set(self._on_rank_0(begin))
        sent = copied.union(*attempt_on_all_ranks(self._job, self._what, upload_own))
        self._on_rank_0(finish)

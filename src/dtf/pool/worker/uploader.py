"""Uploads the files that a job writes, while it runs and once it has ended."""

import threading
import time
from collections.abc import Callable, Collection
from pathlib import Path

from dtf.errors import DtfError
from dtf.pool import transfer
from dtf.pool.connection import Connection
from dtf.pool.protocol.workers import Ending, Order, Outputs, OutputsReceipt
from dtf.pool.trees import Packer, hash_of
from dtf.pool.worker.jobdir import FileStamp
from dtf.pool.worker.log_shipper import LogShipper
from dtf.pool.worker.outbox import Outbox, checkpoints_among
from dtf.pool.worker.relay import Relay
from dtf.pool.worker.share_collector import ShareCollector

#: Files take at most this share of the time on the lender's uplink.
_UPLOAD_SHARE = 0.25
_SCAN_EVERY_S = 2.0


class Uploader:
    """Uploads a task's outbox, and tells the server that those are now the job's files."""

    def __init__(
        self,
        connection: Connection,
        order: Callable[[], Order],
        outbox: Outbox,
        shipper: LogShipper,
        relay: Relay | None,
        collector: ShareCollector | None,
    ) -> None:
        """`order` returns the task's latest order."""
        self._connection, self._order, self._outbox = connection, order, outbox
        self._shipper, self._relay, self._collector = shipper, relay, collector
        self._packer, self._inherited, self._after = Packer(), InheritedFiles(outbox), order().restore
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._keep_sending, daemon=True)

    @property
    def is_wanted(self) -> bool:
        """Whether the final files are needed. Under a `Run`, only the leader's and a newer checkpoint are."""
        island = self._order().island
        return island is None or not island.is_elastic or self._is_leader or self._covered > island.covered

    @property
    def _is_leader(self) -> bool:
        """Whether this machine runs rank 0, which can pass from one island to another."""
        order = self._order()
        return order.node == 0 and (order.island is None or order.island.is_keeper)

    @property
    def _covered(self) -> int:
        return self._relay.covered(self._outbox.files) if self._relay else 0

    def start(self) -> None:
        """Start a thread that uploads whenever the job has written something worth it."""
        self._thread.start()

    def stop(self) -> None:
        """Stop that thread, and abandon its upload."""
        self._is_over.set()
        if self._thread.is_alive():
            self._thread.join()

    def send(self, progress: transfer.Progress, ending: Ending | None = None) -> None:
        """Upload the outbox now. If another island has uploaded files meanwhile, merge those in first.

        `ending` is given once the job has ended here.
        """
        while True:
            if self._collector:
                tree = self._collector.upload(self._outbox.files, progress, ending)
            else:
                tree = transfer.upload(self._connection, self._packer, self._inherited.files, progress)
            self._shipper.flush()  # A job that goes on from these files does not report their steps again.
            outputs = Outputs(
                tree=tree,
                is_progress=self._outbox.has_progress and not (self._collector and self._collector.has_missed),
                covered=self._covered,
                is_final=ending is not None and ending.how == "finished",
                after=self._after,
            )
            theirs = self._connection.ask(OutputsReceipt, "PUT", f"/tasks/{self._order().id}/outputs", outputs).tree
            if theirs is None:
                break
            self._inherited.take(self._connection, theirs)
            self._after = theirs
        self._after = tree
        self._outbox.note_upload()
        if self._collector:
            self._collector.note_accepted()

    def _keep_sending(self) -> None:
        def check(done: int, total: int) -> None:
            if self._is_over.is_set() and done < total:
                raise InterruptedError  # The last upload is of newer files.

        pause_s, logged = _SCAN_EVERY_S, None
        while not self._is_over.wait(pause_s):
            began = time.monotonic()
            try:
                if self._is_leader and self._outbox.refresh():
                    self.send(check)
            except (DtfError, OSError) as error:
                if not self._is_over.is_set() and logged != (logged := str(error)):
                    self._shipper.note(
                        f"The job's files could not be sent, and it would lose them with this worker: {error}"
                    )
            busy_s = min(time.monotonic() - began, 3600)
            pause_s = max(_SCAN_EVERY_S, busy_s / _UPLOAD_SHARE - busy_s)


class InheritedFiles:
    """The files that earlier leaders of a job wrote. An island that takes over uploads them with its own outbox."""

    def __init__(self, outbox: Outbox) -> None:
        self._folder, self._outbox = outbox.folder / "inherited", outbox
        #: Each with the stamp that the outbox's file of that name had when it came.
        self._files: dict[str, tuple[Path, FileStamp | None]] = {}

    @property
    def files(self) -> dict[str, Path]:
        """The inherited files and the outbox's together. A file that the job has written here since wins."""
        kept = self._unsurpassed(self._files)
        return self._outbox.files | {
            path: file
            for path, (file, stamp) in self._files.items()
            if path in kept and self._outbox.stamp(path) == stamp
        }

    def take(self, connection: Connection, name: str) -> None:
        """Download the files of the tree `name` for which this island has nothing newer."""
        tree = transfer.get_tree(connection, name)
        wanted = {path for path in self._unsurpassed(tree.paths) if not self._outbox.is_unsent(path)}
        (folder := self._folder / name).mkdir(parents=True, exist_ok=True)
        for bundle in tree.bundles:
            if places := {path: folder / hash_of(path.encode()) for path, _, _ in bundle.files if path in wanted}:
                transfer.download(connection, bundle, source := folder / "bundle", lambda _: None)
                for place in places.values():
                    place.unlink(missing_ok=True)
                transfer.unpack(bundle, source, places.get)
                source.unlink()
                self._files |= {path: (place, self._outbox.stamp(path)) for path, place in places.items()}

    def _unsurpassed(self, paths: Collection[str]) -> set[str]:
        """`paths`, less the checkpoints of runs for which this island has a later checkpoint."""
        ours = dict(sorted(checkpoints_among(self._outbox.files).values()))
        surpassed = {path for path, (run, step) in checkpoints_among(paths).items() if ours.get(run, -1) >= step}
        return set(paths) - surpassed

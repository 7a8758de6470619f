"""On a job's other workers than the first: uploads their shares of the checkpoints that the first one asks for."""

import threading
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path

from dtf.errors import DtfError
from dtf.files import sha256
from dtf.pool import transfer
from dtf.pool.connection import Connection
from dtf.pool.protocol.workers import Ending, Order, Outputs, ShareRequest
from dtf.pool.trees import SHARES, Packer
from dtf.pool.worker.cache import remove
from dtf.pool.worker.checkpoints import local_checkpoints, name_in_request
from dtf.pool.worker.jobdir import Changed, JobDirectory
from dtf.pool.worker.log_shipper import LogShipper
from dtf.pool.worker.outbox import Outbox

_POLL_S, _RETRY_S = 0.05, 5.0


class ShareUploader:
    """Answers each `ShareRequest` while the job runs, and uploads the outbox once it has ended.

    A share is named by the SHA-256 of the bytes that are sent, so a damaged file is never taken for the wanted one.
    """

    is_wanted = True

    def __init__(
        self, connection: Connection, order: Callable[[], Order], job: JobDirectory, outbox: Outbox, shipper: LogShipper
    ) -> None:
        """`order` returns the task's latest order."""
        self._connection, self._order, self._job = connection, order, job
        self._outbox, self._shipper, self._packer = outbox, shipper, Packer()
        #: The number of the last request, and links to its files by their paths in a tree. The job may delete its own.
        self._number, self._linked = 0, dict[str, Path]()
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._keep_answering, daemon=True)

    def start(self) -> None:
        """Start a thread that answers the first worker's requests."""
        self._thread.start()

    def stop(self) -> None:
        """Stop that thread, and abandon its upload."""
        self._is_over.set()
        if self._thread.is_alive():
            self._thread.join()

    def send(self, progress: transfer.Progress, ending: Ending) -> None:
        """Upload the outbox with its shares. The first worker may ask for those after this task has ended."""
        if request := _request_in(self._order()):
            self._link(request)
        files, shares = self._outbox.files, dict(self._linked)
        own = dict(files)
        for checkpoint in local_checkpoints(files):
            here = checkpoint.shares.keys() & files.keys()
            shares |= {f"{SHARES}/{sha256(files[path])}": files[path] for path in here}
            if len(here) < len(checkpoint.shares):  # A whole one may be of a run that only this machine has.
                own = {path: file for path, file in own.items() if path not in checkpoint.paths}
        tree = transfer.upload(self._connection, self._packer, own | shares, progress, apart=shares)
        self._shipper.flush()
        self._name_outputs(Outputs(tree=tree, is_final=ending.how == "finished"))

    def _keep_answering(self) -> None:
        answered, logged = None, None
        while not self._is_over.wait(_POLL_S):
            # A later order with the same request means that the server has restarted, and lacks the answer.
            if (order := self._order()) is answered or not (request := _request_in(order)):
                continue
            try:
                self._answer(request)
                answered = order
            except InterruptedError:
                continue
            except (DtfError, OSError) as error:
                if not self._is_over.is_set() and logged != (logged := str(error)):
                    self._shipper.note(f"A share could not be sent, so no newer checkpoint reaches the server: {error}")
                self._is_over.wait(_RETRY_S)

    def _answer(self, request: ShareRequest) -> None:
        def check(done: int, total: int) -> None:
            latest = _request_in(self._order()) or request
            if done < total and (self._is_over.is_set() or latest.number != request.number):
                raise InterruptedError

        self._link(request)
        tree = transfer.upload(self._connection, self._packer, self._linked, check, apart=self._linked)
        self._name_outputs(Outputs(tree=tree, answers=request.number))

    def _link(self, request: ShareRequest) -> None:
        """Link the requested files that this machine has, unless that is done."""
        if request.number == self._number:
            return
        self._number, self._linked = 0, {}
        remove(folder := self._outbox.folder / "shares")
        folder.mkdir()
        wanted, links, names = {(share.name, share.bytes) for share in request.shares}, [], count()
        for path, stamp in self._job.scan().files.items():
            if (name_in_request(path), stamp.size) in wanted:
                with suppress(Changed):
                    if not self._job.link(path, link := folder / str(next(names))):
                        self._job.copy(path, link, stamp)
                    links.append(link)
        hashes = {share.sha256 for share in request.shares}
        self._linked = {f"{SHARES}/{digest}": link for link in links if (digest := sha256(link)) in hashes}
        self._number = request.number

    def _name_outputs(self, outputs: Outputs) -> None:
        self._connection.send("PUT", f"/tasks/{self._order().id}/outputs", outputs)


def _request_in(order: Order) -> ShareRequest | None:
    return order.shares.request if order.shares else None

"""An island's requests to its worker, which passes them on to the server. Each has a connection of its own."""

import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dtf.rpc.connection import Connection
from dtf.rpc.island import IslandSetup
from dtf.wan.protocol import Blob, Damaged, Kind, Transfers

_PAUSE_S = 0.2


@contextmanager
def short_name(path: Path) -> Iterator[str]:
    """A short name for `path`, since a Unix socket's path holds only about 100 bytes."""
    folder = os.open(path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


def ask(relay: str, message: dict[str, Any], data: Blob = b"") -> Iterator[tuple[Any, bytes]]:
    """Send a request to the worker's socket `relay`, and yield the frames of the answer for as long as they come."""
    with suppress(OSError), socket.socket(socket.AF_UNIX) as sock:
        with short_name(Path(relay)) as name:
            sock.connect(name)
        connection = Connection(sock, limit=None)
        connection.send(message, bytes(data))
        while True:
            yield connection.receive()


def tell(relay: str, verb: str, **fields: Any) -> None:
    """Send the worker a notice, and return once it has acted on it."""
    for _ in ask(relay, {"verb": verb, **fields}):
        pass


class RoundTransfer:
    """Carries out one round: its threads upload this island's blob and, meanwhile, download the others'."""

    def __init__(
        self, setup: IslandSetup, number: int, blob: Blob | None, kind: Kind, patience_s: float | None
    ) -> None:
        self.transfers = Transfers(setup.seat.island, blob)
        self._relay, self._number, self._options = setup.relay, number, {"kind": kind, "patience_s": patience_s}
        self._is_over = threading.Event()
        self._sender: threading.Thread | None = None
        threading.Thread(target=self._fetch, name="dtf-round", daemon=True).start()

    def ends_within(self, timeout_s: float) -> bool:
        """Wait at most that long, and return whether all blobs have arrived."""
        return self._is_over.wait(timeout_s)

    def _send(self) -> None:
        label = self.transfers.label
        assert label is not None
        about = {"size": label.size, "checksum": label.checksum, **self._options}
        while piece := self.transfers.next_piece():
            request = {"verb": "send", "number": self._number, "offset": piece[0], **about}
            have = next((receipt["have"] for receipt, _ in ask(self._relay, request, piece[1])), None)
            self.transfers.on_receipt(have)
            if have is None:
                time.sleep(_PAUSE_S)

    def _fetch(self) -> None:
        while self.transfers.outcome is None:
            if self.transfers.label and not self.transfers.has_sent and not (self._sender and self._sender.is_alive()):
                self._sender = threading.Thread(target=self._send, name="dtf-round", daemon=True)
                self._sender.start()
            request = {
                "verb": "fetch",
                "number": self._number,
                "kind": self._options["kind"],
                **self.transfers.download_request(),
            }
            has_answer = False
            try:
                for message, data in ask(self._relay, request):
                    self.transfers.on_frame(message, data)
                    has_answer = True
                    if self.transfers.outcome is not None:
                        break
            except Damaged as error:
                tell(self._relay, "quit", how="broken", text=str(error))
                return
            if not has_answer:
                time.sleep(_PAUSE_S)
        self._is_over.set()

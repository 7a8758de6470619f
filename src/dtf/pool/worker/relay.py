"""A job's only way to the server: a socket in its /tmp, for the rounds of its own task. It never sees the token."""

import socket
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from dtf.errors import DtfError
from dtf.pool.connection import Connection, Refused
from dtf.pool.protocol.base import MESSAGE_BYTES
from dtf.pool.protocol.workers import BlobPiece, BlobReceipt, Ending, Order, RoundRequest
from dtf.rpc import connection as wire
from dtf.wan.protocol import PIECE_BYTES
from dtf.wan.transport import short_name

#: A download, an upload, and uploads to rounds that have closed meanwhile.
_AT_ONCE = 8
_FULL_PAUSE_S = 5


class Relay:
    """Forwards the ranks' requests for rounds from a Unix socket to the server."""

    def __init__(
        self,
        connection: Connection,
        order: Order,
        path: Path,
        root: str,
        note: Callable[[str], None],
        stop: Callable[[Ending], None],
    ) -> None:
        """Make it before the job runs. `root` is the path under which the job sees its own directory."""
        assert order.island is not None
        # The ranks try again themselves, with only what is still missing. A socket for each direction keeps the speed
        # that TCP has learnt for it.
        self._up, self._down = (connection.until(lambda _: True).with_own_sockets() for _ in range(2))
        self._path = f"/tasks/{order.id}/rounds"
        self._name, self._restored = order.island.seat.name, order.island.covered
        self._root, self._note, self._stop = root, note, stop
        #: By the path of a checkpoint's manifest: the first round that it does not cover.
        self._saved: dict[str, int] = {}
        self._logged: str | None = None
        self._slots = threading.Semaphore(_AT_ONCE)
        self._socket = socket.socket(socket.AF_UNIX)
        with short_name(path) as name:
            self._socket.bind(name)
        self._socket.listen()
        threading.Thread(target=self._accept, daemon=True).start()

    def covered(self, files: Collection[str]) -> int:
        """The first round that the checkpoints among `files` do not cover, from which a newcomer would replay."""
        saved = [number for path, number in list(self._saved.items()) if path.removeprefix(f"{self._root}/") in files]
        return max(saved, default=self._restored)

    def close(self) -> None:
        """Close the socket and the connections to the server."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        for resource in (self._socket, self._up, self._down):
            resource.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while self._slots.acquire():
                threading.Thread(target=self._serve, args=(self._socket.accept()[0],), daemon=True).start()

    def _serve(self, sock: socket.socket) -> None:
        try:
            # The job can say anything.
            with sock, suppress(OSError, DtfError, ValueError, TypeError, KeyError, RuntimeError):
                client = wire.Connection(sock, PIECE_BYTES + MESSAGE_BYTES)
                try:
                    self._handle(client, *client.receive())
                except Refused as refusal:
                    self._handle_refusal(refusal)
        finally:
            self._slots.release()

    def _handle(self, client: wire.Connection, request: dict[str, Any], data: bytes) -> None:
        match request:
            case {"verb": "send", "number": int(number)}:
                piece = BlobPiece(**request).model_dump()
                client.send(self._up.ask(BlobReceipt, "PUT", f"{self._path}/{number}", data, **piece).model_dump())
            case {"verb": "fetch", "number": int(number)}:
                self._down.pipe("POST", f"{self._path}/{number}", RoundRequest(**request), client.write)
            case {"verb": "leave"}:
                self._up.send("DELETE", self._path)
            case {"verb": "saved", "path": str(path), "number": int(number)}:
                self._saved = {**dict([*self._saved.items()][-99:]), path: number}
            case {"verb": "quit", "how": "broken" | "failed" as how, "text": str(text)}:
                self._stop(Ending(how=how, text=text))
                self._note(f"{self._name} leaves: {text}.")
                self._up.send("DELETE", self._path)

    def _handle_refusal(self, refusal: Refused) -> None:
        if refusal.status != 507:
            self._stop(Ending(how="failed" if refusal.status == 409 else "broken", text=str(refusal)))
            return
        if self._logged != str(refusal):
            self._logged = str(refusal)
            self._note(f"A round waits for room on the server. {refusal}")
        time.sleep(_FULL_PAUSE_S)

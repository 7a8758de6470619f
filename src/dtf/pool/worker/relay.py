"""A job's only way to the server: a socket in its /tmp, for the rounds of its own task. It never sees the token."""

import socket
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from dtf.errors import DtfError
from dtf.link import wire
from dtf.link.ferry import short_name
from dtf.link.rounds import PIECE_BYTES
from dtf.pool.connection import Connection, Refused
from dtf.pool.protocol.base import MESSAGE_BYTES
from dtf.pool.protocol.workers import Ending, Order, Piece, Receipt, Wish

#: A download, an upload, and uploads to rounds that have closed meanwhile.
_AT_ONCE = 8
_FULL_PAUSE_S = 5


class Relay:
    def __init__(
        self,
        connection: Connection,
        order: Order,
        path: Path,
        root: str,
        note: Callable[[str], None],
        stop: Callable[[Ending], None],
    ) -> None:
        """Made before the job runs, which calls its own directory `root`."""
        assert order.island is not None
        # The ranks try again themselves, with only what is still missing. A socket for each direction keeps the speed
        # that TCP has learnt for it.
        self._up, self._down = (connection.until(lambda _: True).apart() for _ in range(2))
        self._path = f"/tasks/{order.id}/rounds"
        self._name, self._restored = order.island.seat.name, order.island.covered
        self._root, self._note, self._stop = root, note, stop
        #: By the path of a checkpoint's manifest: the first round that it does not cover.
        self._saved: dict[str, int] = {}
        self._said: str | None = None
        self._turns = threading.Semaphore(_AT_ONCE)
        self._socket = socket.socket(socket.AF_UNIX)
        with short_name(path) as name:
            self._socket.bind(name)
        self._socket.listen()
        threading.Thread(target=self._accept, daemon=True).start()

    def covered(self, files: Collection[str]) -> int:
        """The rounds that a newcomer with those files need not replay."""
        return max(
            (number for path, number in list(self._saved.items()) if path.removeprefix(f"{self._root}/") in files),
            default=self._restored,
        )

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        for it in (self._socket, self._up, self._down):
            it.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while self._turns.acquire():
                threading.Thread(target=self._serve, args=(self._socket.accept()[0],), daemon=True).start()

    def _serve(self, sock: socket.socket) -> None:
        try:
            with (
                sock,
                suppress(OSError, DtfError, ValueError, TypeError, KeyError, RuntimeError),
            ):  # The job can say anything.
                line = wire.Connection(sock, PIECE_BYTES + MESSAGE_BYTES)
                try:
                    self._obey(line, *line.receive())
                except Refused as refusal:
                    self._hear(refusal)
        finally:
            self._turns.release()

    def _obey(self, line: wire.Connection, order: dict[str, Any], data: bytes) -> None:
        match order["verb"]:
            case "send":
                path, piece = f"{self._path}/{int(order['number'])}", Piece(**order)
                line.send(self._up.ask(Receipt, "PUT", path, data, **piece.model_dump()).model_dump())
            case "fetch":
                self._down.pipe("POST", f"{self._path}/{int(order['number'])}", Wish(**order), line.write)
            case "leave":
                self._up.send("DELETE", self._path)
            case "saved":
                self._saved = {**dict([*self._saved.items()][-99:]), str(order["path"]): int(order["number"])}
            case "quit":
                self._stop(Ending(how="broken" if order["how"] == "broken" else "failed", text=order["text"]))
                self._note(f"{self._name} leaves: {order['text']}.")
                self._up.send("DELETE", self._path)

    def _hear(self, refusal: Refused) -> None:
        if refusal.status != 507:
            self._stop(Ending(how="failed" if refusal.status == 409 else "broken", text=str(refusal)))
            return
        if self._said != str(refusal):
            self._said = str(refusal)
            self._note(f"A round waits for room on the server. {refusal}")
        time.sleep(_FULL_PAUSE_S)

"""Sends files and slices of them from one rank to another, over a TCP connection of their own.

A rank listens only during a save or a resume, and only if another host needs its bytes. The caller proves that it
belongs to the job and sends one request. The answer is raw bytes, in the clear like the tensors of Gloo and NCCL.
"""

import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from dtf.launch.recovery import reports
from dtf.log import get_logger
from dtf.rpc import control
from dtf.rpc.connection import Connection
from dtf.rpc.listener import Endpoint, Listener, connect_once, retry

_PURPOSE = "checkpoint shares"
_CONNECT_S = 60.0
_CHUNK_BYTES = 1 << 22

#: The addresses and the port of a rank that serves, as JSON.
Address = tuple[list[str], int]

log = get_logger()


@contextmanager
def serving(answer: Callable[[Any], Iterable[Any]]) -> Iterator[Address]:
    """Inside the block, answer other ranks' requests with the buffers that `answer` yields."""
    job, is_over = control.current(), threading.Event()
    listener = Listener(job.addresses, secret=job.secret_for(_PURPOSE))

    def reply(connection: Connection) -> None:
        with closing(connection):
            try:
                connection.limit = None
                for chunk in in_chunks(answer(connection.receive(job.timeout_s)[0])):
                    connection.socket.sendall(chunk)
            except ConnectionError:  # The caller has ended, or has a failure of its own to report.
                return
            except OSError as error:
                log.error("A checkpoint's file cannot be sent from %s: %s.", socket.gethostname(), error)

    def accept() -> None:
        callers: list[Connection] = []
        with closing(listener):
            while not is_over.is_set():
                for _, connection in listener.arrivals(0.1):
                    callers.append(connection)
                    threading.Thread(target=reply, args=(connection,)).start()
        for connection in callers:  # A caller that has died would leave its reply thread blocked in a send.
            with suppress(OSError):
                connection.socket.shutdown(socket.SHUT_RDWR)

    # This thread and the reply threads are not daemon threads, because a daemon thread that frees a tensor while
    # Python is exiting aborts the process.
    threading.Thread(target=accept, name="dtf-shares", daemon=False).start()
    try:
        yield job.addresses, listener.port
    finally:
        is_over.set()


class Download:
    """The answer to one request. Every failure is an OSError that names `host`."""

    def __init__(self, address: Address, host: str, request: Any) -> None:
        job, self._host = control.current(), host
        endpoint = Endpoint(address[0], [address[1]], job.secret_for(_PURPOSE))
        try:
            self._connection = _connect(endpoint, min(job.timeout_s, _CONNECT_S))
            self._connection.send(request)
        except OSError as error:
            raise OSError(f"{host} cannot be reached at {endpoint} ({error})") from None
        self._connection.socket.settimeout(job.timeout_s)

    def read_into(self, buffer: Any) -> None:
        """Fill a contiguous buffer with the next bytes."""
        rest = memoryview(buffer).cast("B")
        while rest:
            if not (count := self._connection.socket.recv_into(rest[:_CHUNK_BYTES])):
                raise OSError(f"{self._host} has stopped sending")
            rest = rest[count:]
            reports.heartbeat.note_progress()

    def chunks(self, size: int) -> Iterator[memoryview]:
        """The next `size` bytes. Each chunk is overwritten by the one after it."""
        buffer = memoryview(bytearray(min(size, _CHUNK_BYTES)))
        for start in range(0, size, _CHUNK_BYTES):
            self.read_into(chunk := buffer[: size - start])
            yield chunk

    def close(self) -> None:
        self._connection.close()


def _connect(endpoint: Endpoint, timeout_s: float) -> Connection:
    """Connect to a rank that serves, and try again for as long as it does not answer.

    The rank was listening before it sent its port. So if every address refuses the connection, retrying cannot help.
    """

    def attempt(patience_s: float) -> Connection | None:
        errors: list[OSError] = []
        for address in endpoint.addresses:
            try:
                return connect_once(Endpoint([address], endpoint.ports, endpoint.secret), None, patience_s)
            except ConnectionRefusedError:
                continue
            except OSError as error:
                errors.append(error)
        if errors:
            raise errors[0]
        return None

    if (connection := retry(attempt, timeout_s)) is None:
        raise ConnectionRefusedError("its rank has ended, or a firewall refuses the connection")
    return connection


def in_chunks(buffers: Iterable[Any]) -> Iterator[memoryview]:
    """The bytes of these buffers, a few megabytes at a time. Each chunk counts as progress of a save."""
    for buffer in buffers:
        view = memoryview(buffer)
        for start in range(0, view.nbytes, _CHUNK_BYTES):
            yield view.cast("B")[start : start + _CHUNK_BYTES]
            reports.note_save_progress()


def chunks_of(path: Path) -> Iterator[bytes]:
    """A file's bytes."""
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk

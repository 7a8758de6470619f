"""Framing: a message is a JSON value, followed by optional raw bytes."""

import json
import os
import resource
import select
import socket
import struct
import threading
import time
from contextlib import suppress
from typing import Any

from dtf.rpc.cipher import Cipher

_SIZES, _RECORD_SIZE = struct.Struct("!IQ"), struct.Struct("!Q")
_encode = json.JSONEncoder(separators=(",", ":")).encode

#: The most bytes in a message from a peer that has not proved who it is.
STRANGER_LIMIT = 1 << 20


def frame(message: Any, blob: bytes = b"") -> bytes:
    """The bytes that carry a message."""
    text = _encode(message).encode()
    return b"".join((_SIZES.pack(len(text), len(blob)), text, blob))


class Connection:
    """Messages over a stream socket. A closed or garbled stream raises ConnectionError."""

    def __init__(self, sock: socket.socket, limit: int | None = STRANGER_LIMIT) -> None:
        self.socket = sock
        self.limit = limit
        #: How long to poll before sleeping. Waking a sleeping core can take longer than an answer does.
        self.spin_s = 0.0
        #: The secret that the peer has proved to have, if any.
        self.secret: str | None = None
        #: Bytes that are ready to be parsed, and bytes as they came from the socket.
        self._buffer, self._received = bytearray(), bytearray()
        self._encryptor: Cipher | None = None
        self._decryptor: Cipher | None = None
        self._writing = threading.Lock()
        self._poll = select.poll()
        self._poll.register(sock, select.POLLIN)
        sock.settimeout(None)
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def encrypt(self, sending_key: bytes, receiving_key: bytes) -> None:
        """Encrypt and authenticate all further messages."""
        self._encryptor, self._decryptor = Cipher(sending_key), Cipher(receiving_key)
        self._buffer, self._received = bytearray(), self._buffer + self._received

    def stop_encrypting(self, *, authenticate: bool) -> None:
        """Go on in the clear. Both ends must call this between the same two messages."""
        for cipher in filter(None, (self._encryptor, self._decryptor)):
            cipher.hides_data = False
        if not authenticate:
            self._encryptor = self._decryptor = None
            self._buffer, self._received = self._buffer + self._received, bytearray()

    def send(self, message: Any, blob: bytes = b"") -> None:
        """Send a JSON value, and optionally raw bytes with it."""
        self.write(frame(message, blob))

    def write(self, framed: bytes) -> None:
        """Send messages that have been through `frame` already."""
        if self._encryptor is None:
            self.socket.sendall(framed)
            return
        with self._writing:  # Records must leave in the order of their numbers.
            record = self._encryptor.encrypt(framed)
            self.socket.sendall(_RECORD_SIZE.pack(len(record)) + record)

    def receive(self, timeout_s: float | None = None) -> tuple[Any, bytes]:
        """The next message. After a TimeoutError the call can be repeated, and no byte is lost."""
        self._fill(_SIZES.size, timeout_s)
        text_bytes, blob_bytes = _SIZES.unpack_from(self._buffer)
        self._check_size(text_bytes + blob_bytes)
        middle = _SIZES.size + text_bytes
        end = middle + blob_bytes
        self._fill(end, timeout_s)
        text, blob = self._buffer[_SIZES.size : middle], bytes(self._buffer[middle:end])
        del self._buffer[:end]
        try:
            return json.loads(text.decode()), blob
        except (ValueError, RecursionError):
            raise ConnectionError("the peer does not speak dtf's protocol") from None

    def _check_size(self, size: int) -> None:
        if self.limit is not None and size > self.limit:
            raise ConnectionError("the peer does not speak dtf's protocol")

    def _decrypt_record(self) -> bool:
        """Whether a whole record had been received."""
        if self._decryptor is None or len(self._received) < _RECORD_SIZE.size:
            return False
        end = _RECORD_SIZE.size + _RECORD_SIZE.unpack_from(self._received)[0]
        self._check_size(end)
        if len(self._received) < end:
            return False
        self._buffer += self._decryptor.decrypt(bytes(self._received[_RECORD_SIZE.size : end]))
        del self._received[:end]
        return True

    def _fill(self, size: int, timeout_s: float | None) -> None:
        while len(self._buffer) < size:
            if self._decrypt_record():
                continue
            spin_until = time.perf_counter() + (self.spin_s if timeout_s != 0 else 0)
            while not (readable := self._poll.poll(0)) and time.perf_counter() < spin_until:
                os.sched_yield()
            if not readable and not self._poll.poll(None if timeout_s is None else timeout_s * 1000):
                raise TimeoutError
            chunk = self.socket.recv(1 << 16)
            if not chunk:
                raise ConnectionError("the peer closed the connection")
            (self._received if self._decryptor else self._buffer).extend(chunk)

    def is_closed(self) -> bool:
        """Whether the peer has hung up. Only for a connection that no other thread reads."""
        try:
            self._fill(len(self._buffer) + 1, 0)
        except OSError as error:
            return not isinstance(error, TimeoutError)
        return False

    def close(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()


def allow_connections(count: int) -> None:
    """Raise the limit on open files, as far as the system allows, to leave room for `count` peers."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = soft + count if hard == resource.RLIM_INFINITY else min(soft + count, hard)
    if soft != resource.RLIM_INFINITY:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))

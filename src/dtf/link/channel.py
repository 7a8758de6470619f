"""A rank's line to the supervisor on its machine."""

import os
import socket
from contextlib import suppress
from functools import cache
from typing import Any

from dtf.link.wire import Connection


@cache
def _connect(path: str) -> Connection:
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.connect(path)
    except OSError:
        sock.close()
        raise
    return Connection(sock)


def tell_supervisor(kind: str, **fields: Any) -> bool:
    """Send a message without waiting for an answer. False if this rank has no supervisor to hear it."""
    if path := os.environ.get("DTF_CHANNEL"):
        with suppress(OSError):
            _connect(path).send({"kind": kind, **fields})
            return True
    return False

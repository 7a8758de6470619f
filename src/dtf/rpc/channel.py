"""A rank's line to the supervisor on its machine."""

import os
import socket
from contextlib import suppress
from functools import cache
from typing import Any

from dtf.link.wire import Connection, frame

#: Set in an elastic job: "kept" if rank 0's machine was the last to save, and else "sought".
ELASTIC = "DTF_ELASTIC"
#: Set in a pool: the job's id, a file to which every step's metrics are appended, and the seconds between checkpoints.
POOL_JOB, METRICS_COPY, CHECKPOINT_EVERY_S = "DTF_POOL_JOB", "DTF_METRICS_COPY", "DTF_CHECKPOINT_SECONDS"
#: How much of its device's memory the lender allows each rank.
LENT_BYTES = "DTF_LENT_BYTES"
#: In a pool, a line of output that begins with this, a number and a space is that rank's.
RANK_MARK = "\x1e"
#: Makes every `Run` take a profile.
PROFILE = "DTF_PROFILE"
_PATIENCE_S = 5.0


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


def make_known(kind: str, **fields: Any) -> None:
    """From any thread: return once the supervisor has the message, so that it hears this before the rank's end."""
    if path := os.environ.get("DTF_CHANNEL"):
        with suppress(OSError), socket.socket(socket.AF_UNIX) as sock:
            sock.settimeout(_PATIENCE_S)
            sock.connect(path)
            sock.sendall(frame({"kind": kind, **fields}))
            sock.shutdown(socket.SHUT_WR)
            sock.recv(1)  # It hangs up in turn.

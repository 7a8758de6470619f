"""How fast the link to the server is."""

import os
import time
from collections.abc import Callable

from dtf.pool.connection import Connection
from dtf.pool.protocol.base import PROBE_BYTES
from dtf.pool.protocol.workers import Link

_ENOUGH_S = 0.3


def measure(connection: Connection) -> Link:
    data = os.urandom(PROBE_BYTES)
    up = _rate(lambda size: connection.send("PUT", "/worker/link", data[:size]))
    return Link(up=up, down=_rate(lambda size: connection.send("GET", "/worker/link", size=size)))


def _rate(carry: Callable[[int], object]) -> int:
    """With larger and larger pieces, so that a slow link is not held up and TCP has found its pace on a fast one."""

    def timed(size: int) -> float:
        began = time.monotonic()
        carry(size)
        return time.monotonic() - began

    round_trip_s, size = min(timed(0), timed(0)), PROBE_BYTES // 64
    while (seconds := timed(size)) - round_trip_s < _ENOUGH_S and size < PROBE_BYTES:
        size *= 4
    return int(size / max(seconds - round_trip_s, seconds / 2))

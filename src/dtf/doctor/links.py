"""Tests of the connections between a job's hosts, with one process on each."""

import os
import statistics
import threading
import time
from contextlib import closing, suppress
from dataclasses import asdict
from typing import Any

from dtf.launch.boards import open_door
from dtf.link.control import Control
from dtf.link.door import Door, Invitation, knock
from dtf.link.wire import Connection, frame

_STREAM_S = 0.25
_CHUNK = 1 << 18


def offsets(size: int) -> list[int]:
    """Host i calls host i + offset: every other host in a small job, and a spread of them in a large one."""
    return (
        list(range(1, size))
        if size <= 16
        else sorted({1 << bit for bit in range((size - 1).bit_length())} | {size - 1})
    )


def measure_links(job: Control) -> list[dict[str, Any]]:
    """For each host that this one calls, its rank as `to`, and `gbit_s` and `ping_ms`, or else `error`."""
    door = open_door(os.environ)
    threading.Thread(target=_serve, args=(door,), daemon=True).start()
    invitations = job.meet("the exchange of addresses", asdict(door.invitation))
    results: list[dict[str, Any]] = []
    for offset in offsets(job.size):
        rank = (job.rank + offset) % job.size
        try:
            with closing(knock(Invitation(**invitations[rank]), None, 3)) as peer:
                results.append({"to": rank, **_measure(peer)})
        except OSError as error:
            results.append({"to": rank, "error": error.strerror or str(error) or "timed out"})
        job.meet("a round of link tests", None, lambda _: None)  # So each host sends one stream and receives one.
    return results


def _measure(peer: Connection) -> dict[str, float]:
    def ping() -> float:
        started = time.perf_counter()
        peer.send("ping")
        peer.receive(30)
        return time.perf_counter() - started

    peer.socket.settimeout(30)  # A wrong MTU lets the pings through, and then nothing.
    ping_s = statistics.median(ping() for _ in range(9))
    chunk, sent, started = frame("data", bytes(_CHUNK)), 0, time.perf_counter()
    while time.perf_counter() - started < _STREAM_S:
        peer.write(chunk)
        sent += _CHUNK
    ping()
    return {"gbit_s": sent * 8 / (time.perf_counter() - started) / 1e9, "ping_ms": ping_s * 1000}


def _serve(door: Door) -> None:
    def answer(peer: Connection) -> None:
        with closing(peer), suppress(OSError):
            while True:
                if peer.receive()[0] == "ping":
                    peer.send("pong")

    while True:
        for _, peer in door.arrivals(60):
            threading.Thread(target=answer, args=(peer,), daemon=True).start()

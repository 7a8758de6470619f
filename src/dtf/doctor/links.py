"""Tests of the connections between a job's hosts, with one process on each."""

import os
import statistics
import threading
import time
from contextlib import closing, suppress
from dataclasses import asdict
from typing import TypedDict

from dtf.launch.rendezvous.discovery import open_listener
from dtf.rpc.connection import Connection
from dtf.rpc.control import Control
from dtf.rpc.listener import Endpoint, Listener, connect_once

_STREAM_S = 0.25
_CHUNK = 1 << 18
_PING = b"!"


class Link(TypedDict, total=False):
    """The test of a connection to the host of rank `to`: its speed and round trip, or else an error."""

    to: int
    gbit_s: float
    ping_ms: float
    error: str


def offsets(size: int) -> list[int]:
    """Host i calls host i + offset: every other host in a small job, and a spread of them in a large one."""
    if size <= 16:
        return list(range(1, size))
    return sorted({1 << bit for bit in range((size - 1).bit_length())} | {size - 1})


def measure_links(job: Control) -> list[Link]:
    """Tests this host's connections to the others. Every host must call it."""
    listener = open_listener(os.environ)
    threading.Thread(target=_serve, args=(listener,), daemon=True).start()
    endpoints = job.gather_and_broadcast("the exchange of addresses", asdict(listener.endpoint))
    results: list[Link] = []
    for offset in offsets(job.size):
        rank = (job.rank + offset) % job.size
        try:
            with closing(connect_once(Endpoint(**endpoints[rank]), None, 3)) as peer:
                results.append(_measure(peer, rank))
        except OSError as error:
            results.append({"to": rank, "error": error.strerror or str(error) or "timed out"})
        # A barrier, so that each host sends one stream and receives one at a time.
        job.gather_and_broadcast("a round of link tests", None, lambda _: None)
    return results


def _measure(peer: Connection, rank: int) -> Link:
    """Uses the bare socket, since encryption would limit the rate. The peer answers each `_PING` among the zeros."""

    def ping() -> float:
        started = time.perf_counter()
        peer.socket.sendall(_PING)
        if not peer.socket.recv(1):
            raise ConnectionError("the peer closed the connection")
        return time.perf_counter() - started

    peer.receive(30)
    peer.socket.settimeout(30)  # A wrong MTU lets the pings through, and then nothing.
    ping_s = statistics.median(ping() for _ in range(9))
    chunk, sent, started = bytes(_CHUNK), 0, time.perf_counter()
    while time.perf_counter() - started < _STREAM_S:
        peer.socket.sendall(chunk)
        sent += _CHUNK
    ping()
    return {"to": rank, "gbit_s": sent * 8 / (time.perf_counter() - started) / 1e9, "ping_ms": ping_s * 1000}


def _serve(listener: Listener) -> None:
    def answer(peer: Connection) -> None:
        with closing(peer), suppress(OSError):
            peer.send("ready")
            while chunk := peer.socket.recv(_CHUNK):
                if chunk.endswith(_PING):
                    peer.socket.sendall(_PING)

    while True:
        for _, peer in listener.arrivals(60):
            threading.Thread(target=answer, args=(peer,), daemon=True).start()

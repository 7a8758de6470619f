"""Probes of a worker's network: which other workers it reaches, and how fast its link to the server is."""

import ipaddress
import os
import socket
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import compress

from dtf.cluster import network
from dtf.errors import UsageError
from dtf.pool.connection import Connection
from dtf.pool.protocol.base import PROBE_BYTES
from dtf.pool.protocol.workers import Address, Link
from dtf.rpc.listener import Endpoint, Listener, connect_once

_PROBE_EVERY_S, _PROBE_TIMEOUT_S = 20.0, 3.0
#: A transfer that takes this long gives a fair measure of the link.
_ENOUGH_S = 0.3


class PeerProber:
    """Answers other workers' probes, and probes them in turn. It listens on any free port, as a job will."""

    def __init__(self, host: str, on_change: Callable[[], None]) -> None:
        """`on_change` is called when `reached`, the ids of the peers that answer, has changed."""
        own = network.own_addresses({})
        try:
            named = [str(entry[4][0]) for entry in socket.getaddrinfo(host, 0)]
        except (OSError, UnicodeError):
            named = []
        if not (found := [address for address in named if address in own]):
            raise UsageError(
                f"--listen takes an address of this machine that other lenders can reach, which {host} is not. "
                f"It has {', '.join(own)}."
            )
        self._listener, self._on_change = Listener(found[:1]), on_change
        secret = self._listener.endpoint.secret
        self.address = Address(host=ipaddress.ip_address(found[0]), port=self._listener.port, secret=secret)
        self.reached: list[str] = []
        self._peers: Mapping[str, Address] = {}
        self._have_changed = threading.Event()
        for work in (self._keep_accepting, self._keep_probing):
            threading.Thread(target=work, daemon=True).start()

    def set_peers(self, peers: Mapping[str, Address]) -> None:
        """Replace the workers to probe. If they have changed, they are probed at once."""
        if peers != self._peers:
            self._peers = peers
            self._have_changed.set()

    def _keep_accepting(self) -> None:
        while True:
            for _, connection in self._listener.arrivals(60):
                connection.close()
            time.sleep(0.01)

    def _keep_probing(self) -> None:
        while True:
            self._have_changed.wait(_PROBE_EVERY_S)
            self._have_changed.clear()
            peers = self._peers
            with ThreadPoolExecutor(16) as threads:
                reached = list(compress(peers, threads.map(_reaches, peers.values())))
            if reached != self.reached:
                self.reached = reached
                self._on_change()


def _reaches(address: Address) -> bool:
    try:
        connect_once(Endpoint([str(address.host)], [address.port], address.secret), None, _PROBE_TIMEOUT_S).close()
    except OSError:
        return False
    return True


def measure_link(connection: Connection) -> Link:
    """Time an upload to the server and a download from it."""
    data = os.urandom(PROBE_BYTES)
    up = _rate(lambda size: connection.send("PUT", "/worker/link", data[:size]))
    return Link(up=up, down=_rate(lambda size: connection.send("GET", "/worker/link", size=size)))


def _rate(transfer: Callable[[int], object]) -> int:
    """Bytes a second, from growing transfers: a slow link is not held up, and TCP speeds up on a fast one."""

    def timed(size: int) -> float:
        began = time.monotonic()
        transfer(size)
        return time.monotonic() - began

    round_trip_s, size = min(timed(0), timed(0)), PROBE_BYTES // 64
    while (seconds := timed(size)) - round_trip_s < _ENOUGH_S and size < PROBE_BYTES:
        size *= 4
    return int(size / max(seconds - round_trip_s, seconds / 2))

"""Finding out which other workers this one can reach. Its port is any that the system gives, as a job's will be."""

import ipaddress
import socket
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

from dtf.cluster import network
from dtf.errors import UsageError
from dtf.link.door import Door, Invitation, knock
from dtf.pool.protocol.workers import Address

_AGAIN_S, _PATIENCE_S = 20.0, 3.0


class Neighbours:
    def __init__(self, host: str, tell: Callable[[], None]) -> None:
        """`tell` is called when `reached` has changed."""
        own = network.own_addresses({})
        try:
            named = [str(it[4][0]) for it in socket.getaddrinfo(host, 0)]
        except (OSError, UnicodeError):
            named = []
        if not (found := [address for address in named if address in own]):
            raise UsageError(
                f"--listen takes an address of this machine that other lenders can reach, which {host} is not. "
                f"It has {', '.join(own)}."
            )
        self._door, self._tell = Door(found[:1]), tell
        secret = self._door.invitation.secret
        self.address = Address(host=ipaddress.ip_address(found[0]), port=self._door.port, secret=secret)
        self.reached: list[str] = []
        self._others: Mapping[str, Address] = {}
        self._have_changed = threading.Event()
        for work in (self._answer, self._call):
            threading.Thread(target=work, daemon=True).start()

    def learn(self, others: Mapping[str, Address]) -> None:
        if others != self._others:
            self._others = others
            self._have_changed.set()

    def _answer(self) -> None:
        while True:
            for _, guest in self._door.arrivals(60):
                guest.close()
            time.sleep(0.01)

    def _call(self) -> None:
        while True:
            self._have_changed.wait(_AGAIN_S)
            self._have_changed.clear()
            others = self._others
            with ThreadPoolExecutor(16) as threads:
                reached = [
                    name
                    for name, is_there in zip(others, threads.map(_reaches, others.values()), strict=True)
                    if is_there
                ]
            if reached != self.reached:
                self.reached = reached
                self._tell()


def _reaches(address: Address) -> bool:
    try:
        knock(Invitation([str(address.host)], [address.port], address.secret), None, _PATIENCE_S).close()
    except OSError:
        return False
    return True

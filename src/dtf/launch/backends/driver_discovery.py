"""How the hosts of an elastic job find their coordinator when a driver has started them: the driver appoints it."""

import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from dtf.launch.messages import FromDriver, ToDriver
from dtf.launch.plan import LaunchPlan
from dtf.launch.rendezvous.discovery import DiscoveryBackend, advice_on_interfaces, open_listener
from dtf.launch.rendezvous.peers import ELASTIC_SILENCE
from dtf.rpc.connection import Connection
from dtf.rpc.listener import Endpoint, Listener

#: How long a host looks for the coordinator before it tells the driver.
_SEEK_S = 4.0


class DriverDiscovery(DiscoveryBackend):
    """A supervisor's side of the driver's `Succession`. The thread that reads from the driver calls `handle`."""

    is_shared = True

    def __init__(self, plan: LaunchPlan, send: Callable[[ToDriver], None]) -> None:
        self._plan, self._send, self._host = plan, send, plan.node_rank or 0
        self.advice = advice_on_interfaces(plan.env) or self.advice
        #: The coordinator, and its endpoint once that is known. They change together.
        self._coordinator: tuple[int, Endpoint | None] = (0, None)
        #: How many appointments there have been, now and at this host's last claim. A later one needs a new claim.
        self._appointments = self._claimed_after = 0
        self._silent_s = 0
        # With so many spares, they could form a second job while the first trains on, cut off from the driver.
        hosts, fewest = plan.nodes + plan.spare_hosts, plan.fewest_nodes or plan.nodes
        self._needs_lease = plan.spare_hosts > 0 and hosts >= 2 * fewest
        self._has_ranks: bool | None = None
        #: The coordinator that this host has not reached yet and since when, and the one that it has said so of.
        self._sought: tuple[int, float] | None = None
        self._reported: int | None = None

    @property
    def is_appointed(self) -> bool:
        return self._coordinator[0] == self._host

    def handle(self, message: FromDriver | None) -> None:
        """Take in a message from the driver, or None for a second without one."""
        self._silent_s = 0 if message else self._silent_s + 1
        if message and message["kind"] == "appointed":
            self._coordinator = message["node"], None
            self._appointments += 1
        elif message and message["kind"] == "endpoint":
            self._coordinator = message["node"], Endpoint(**message["endpoint"])

    def claim(self, node: int | None) -> Listener | None:
        self._claimed_after = self._appointments
        if not self.is_held():
            return None
        listener = open_listener(self._plan.env, self._plan.master_port)
        self._send({"kind": "endpoint", "node": self._host, "endpoint": asdict(listener.endpoint)})
        return listener

    def is_held(self) -> bool:
        # A second less than the others wait for a silent coordinator.
        has_expired = self._needs_lease and self._silent_s >= ELASTIC_SILENCE - 1
        return self.is_appointed and self._claimed_after == self._appointments and not has_expired

    def read(self) -> Endpoint | None:
        coordinator, endpoint = self._coordinator
        if coordinator == self._host:
            return None
        if self._sought is None or self._sought[0] != coordinator:
            self._sought, self._reported = (coordinator, time.monotonic()), None
        elif self._reported is None and time.monotonic() - self._sought[1] > _SEEK_S:
            self._reported = coordinator
            self._send({"kind": "reach", "node": self._host, "coordinator": coordinator, "is_reachable": False})
        return endpoint

    def connect(self, endpoint: Endpoint, hello: Any, patience_s: float) -> Connection:
        connection = super().connect(endpoint, hello, patience_s)
        if self._reported is not None:
            self._send({"kind": "reach", "node": self._host, "coordinator": self._reported, "is_reachable": True})
        self._sought = self._reported = None
        return connection

    def note_role(self, *, has_ranks: bool) -> None:
        if has_ranks != self._has_ranks:
            self._has_ranks = has_ranks
            self._send({"kind": "role", "node": self._host, "has_ranks": has_ranks})

"""The connections between a running job's supervisors: from machine 0 to each of the others."""

import socket
import struct
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress

from dtf.launch.event_queue import EventQueue
from dtf.launch.messages import COMMANDS, REPORTS, Event, KeepAlive, is_one_of
from dtf.rpc.connection import Connection

BEAT: KeepAlive = {"kind": "keepalive"}
#: The keep-alives that a machine may miss. Only a job that can go on without it gains from finding out soon.
SILENCE, ELASTIC_SILENCE = 60, 6
_CLOSE_S = 2.0
#: Of Linux's `struct tcp_info`: the retransmissions and the probes in a row that have had no answer, and the
#: milliseconds since data came, and since an acknowledgement did.
_TCP_INFO = struct.Struct("2xBB48xII")
#: TCP doubles its pause from one try to the next, so these take 6 s on a fast link, and 31 round trips on a slow one.
_UNANSWERED = 5
#: A link that has been dead for this long is reported, though it may yet come back.
_REPORT_LINK_S = 6.0


def beat_s(nodes: int) -> float:
    """The time between keep-alives. Machine 0 gets every machine's, so in a huge job they are rarer."""
    return max(1.0, nodes / 500)


def is_link_dead(sock: socket.socket, timeout_s: float) -> bool:
    """Whether what was sent on a TCP socket goes unanswered, and nothing at all has come for `timeout_s`.

    The peer's kernel answers even while its processes are starved or stopped, and on a congested link some packets get
    through. So this tells a dead link or machine far sooner than silence does. It is False if the kernel cannot tell.
    """
    if sys.platform != "linux" or sock.family == socket.AF_UNIX:
        return False
    try:
        info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        retransmissions, probes, since_data_ms, since_ack_ms = _TCP_INFO.unpack(info)
    except (OSError, struct.error):  # An emulator or a sandbox may lack the option, or give only a part of it.
        return False
    return bool(max(retransmissions, probes) >= _UNANSWERED and min(since_data_ms, since_ack_ms) >= 1000 * timeout_s)


class PeerConnections:
    """Sends keep-alives to other supervisors, and puts their messages into `events`.

    A peer that hangs up, falls silent, sends an invalid message or whose link stays dead for `link_timeout_s` becomes a
    `Lost` event. A link that dies, or comes back in time, becomes a `Link` event.
    """

    def __init__(
        self,
        connections: Mapping[int, Connection],
        events: EventQueue,
        beat_s: float,
        max_missed: int,
        link_timeout_s: float,
    ) -> None:
        self._link_timeout_s = link_timeout_s
        self._connections, self._events, self._beat_s, self._max_missed = connections, events, beat_s, max_missed
        self._sending, self._delivering, self._closed = threading.Lock(), threading.Lock(), threading.Event()
        self._readers = [threading.Thread(target=self._read, args=(node,), daemon=True) for node in connections]
        for reader in self._readers:
            reader.start()
        if connections:
            threading.Thread(target=self._keep_alive, daemon=True).start()

    def send(self, message: Event) -> None:
        """Send a message to every peer."""
        with self._sending:
            for connection in self._connections.values():
                with suppress(OSError):  # Its reader reports it as lost.
                    connection.send(message)

    def close(self) -> None:
        """Stop delivering, and hang up gently: closing with a keep-alive unread could discard our last message."""
        with self._delivering:
            self._closed.set()
        for connection in self._connections.values():
            with suppress(OSError):
                connection.socket.shutdown(socket.SHUT_WR)
        deadline = time.monotonic() + _CLOSE_S
        for reader in self._readers:
            reader.join(max(0.0, deadline - time.monotonic()))

    def _keep_alive(self) -> None:
        while not self._closed.wait(self._beat_s):
            self.send(BEAT)

    def _read(self, node: int) -> None:
        missed = 0  # Counted, not timed: a job that was suspended as a whole has lost nobody.
        sock, was_dead = self._connections[node].socket, False
        with suppress(OSError):
            while missed < self._max_missed:
                try:
                    message, missed = self._connections[node].receive(self._beat_s)[0], 0
                except TimeoutError:
                    if not was_dead and is_link_dead(sock, min(_REPORT_LINK_S, self._link_timeout_s)):
                        was_dead = True
                        self._deliver({"kind": "link", "node": node, "is_dead": True})
                    if was_dead and is_link_dead(sock, self._link_timeout_s):
                        break
                    missed += 1
                    continue
                if was_dead:
                    was_dead = False
                    self._deliver({"kind": "link", "node": node, "is_dead": False})
                if not is_one_of(REPORTS if node else COMMANDS, message):
                    break
                if message != BEAT:
                    self._deliver(message)
        self._connections[node].close()
        self._deliver({"kind": "lost", "node": node})

    def _deliver(self, event: Event) -> None:
        with self._delivering:
            if not self._closed.is_set():
                self._events.put(event)

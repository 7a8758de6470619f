"""A supervisor's lines to the others: on machine 0 one to each, and on those one to machine 0."""

import socket
import threading
import time
from collections.abc import Mapping
from contextlib import suppress

from dtf.launch.inbox import Event, Inbox
from dtf.launch.messages import ORDERS, REPORTS, is_one_of
from dtf.link.wire import Connection

BEAT: Event = {"kind": "beat"}
#: The beats that a machine may miss. Only a job that can go on without it gains from finding out soon.
SILENCE, ELASTIC_SILENCE = 60, 6
_FAREWELL_S = 2.0


def beat_s(nodes: int) -> float:
    """Machine 0 hears every machine's beats, so in a huge job they are rarer."""
    return max(1.0, nodes / 500)


class Peers:
    """Their messages go to `inbox`, and so does `lost` for each that hangs up, falls silent or talks nonsense."""

    def __init__(self, lines: Mapping[int, Connection], inbox: Inbox, beat_s: float, silence: int) -> None:
        self._lines, self._inbox, self._beat_s, self._silence = lines, inbox, beat_s, silence
        self._sending, self._delivering, self._closed = threading.Lock(), threading.Lock(), threading.Event()
        self._readers = [threading.Thread(target=self._read, args=(node,), daemon=True) for node in lines]
        for thread in (*self._readers, *[threading.Thread(target=self._beat, daemon=True)] * bool(lines)):
            thread.start()

    def tell(self, message: Event) -> None:
        with self._sending:
            for line in self._lines.values():
                with suppress(OSError):  # Its reader reports it as lost.
                    line.send(message)

    def close(self) -> None:
        """Nothing is delivered after this. To close a line with a beat unread could discard our last message."""
        with self._delivering:
            self._closed.set()
        for line in self._lines.values():
            with suppress(OSError):
                line.socket.shutdown(socket.SHUT_WR)
        deadline = time.monotonic() + _FAREWELL_S
        for reader in self._readers:
            reader.join(max(0.0, deadline - time.monotonic()))

    def _beat(self) -> None:
        while not self._closed.wait(self._beat_s):
            self.tell(BEAT)

    def _read(self, node: int) -> None:
        missed = 0  # Counted, not timed: a job that was suspended as a whole has lost nobody.
        with suppress(OSError):
            while missed < self._silence:
                try:
                    message, missed = self._lines[node].receive(self._beat_s)[0], 0
                except TimeoutError:
                    missed += 1
                    continue
                if not is_one_of(REPORTS if node else ORDERS, message):
                    break
                if message != BEAT:
                    self._deliver(message)
        self._lines[node].close()
        self._deliver({"kind": "lost", "node": node})

    def _deliver(self, event: Event) -> None:
        with self._delivering:
            if not self._closed.is_set():
                self._inbox.put(event)

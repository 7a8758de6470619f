"""Where machines wait to be taken into an elastic job. Its door stays open for as long as this machine coordinates."""

import threading
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

from dtf.launch.messages import ELASTIC_HELLO, fits
from dtf.launch.peers import ELASTIC_SILENCE
from dtf.launch.seats import Hello, is_hello, objection, refuse
from dtf.link.door import Door
from dtf.link.wire import Connection
from dtf.log import get_logger


@dataclass
class Guest:
    hello: Hello
    line: Connection
    came_at: float
    heard_at: float


class Lobby:
    """Each second its guests get `news`, and answer with a beat."""

    def __init__(self, door: Door, first: Hello) -> None:
        self.news: dict[str, Any] | None = None
        self._door, self._first = door, first
        self._guests: list[Guest] = []
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._keeper = threading.Thread(target=self._keep, daemon=True)
        self._keeper.start()

    @property
    def guests(self) -> list[Guest]:
        return list(self._guests)

    def take(self, fewest: int, most: int) -> list[Guest] | None:
        """Those that were in the job last come first, as they may hold its state. None if too few are left."""
        with self._lock:
            if len(self._guests) < fewest:
                return None
            self._guests.sort(key=lambda guest: -guest.hello["sat_in"])
            taken, self._guests = self._guests[:most], self._guests[most:]
        return taken

    def close(self, farewell: dict[str, Any] | None = None) -> None:
        """With no `farewell`, the guests look for the job again."""
        self._closing.set()
        self._keeper.join()
        for guest in self._guests:
            with suppress(OSError), closing(guest.line):
                guest.line.send(farewell or {"news": self.news})

    def _keep(self) -> None:
        told_at = 0.0
        with closing(self._door):
            while not self._closing.is_set():
                arrivals, now = self._door.arrivals(0.05), time.monotonic()
                is_due = now - told_at > 1
                told_at = now if is_due else told_at
                with self._lock:
                    admitted = [Guest(hello, line, now, now) for hello, line in arrivals if self._admit(hello, line)]
                    self._guests = [it for it in (*self._guests, *admitted) if self._stays(it, now, tell=is_due)]

    def _admit(self, hello: Any, line: Connection) -> bool:
        if not is_hello(hello):
            line.close()
        elif reason := objection(hello, self._first):
            get_logger().warning("Turned a machine away: %s.", reason)
            refuse(line, f"{hello['host']} cannot join the job: {reason}.")
        elif fits(hello, ELASTIC_HELLO):
            return True
        else:
            line.close()
        return False

    def _stays(self, guest: Guest, now: float, *, tell: bool) -> bool:
        with suppress(OSError):
            with suppress(TimeoutError):
                while guest.line.receive(0):
                    guest.heard_at = now
            if tell:
                guest.line.send({"news": self.news})
            if now - guest.heard_at < ELASTIC_SILENCE:
                return True
        guest.line.close()
        return False

"""The machines that wait to join an elastic job. The coordinator listens for them while the job runs."""

import threading
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

from dtf.launch.messages import ElasticJoinRequest, Hello, JobOver, JobStateFields, Refusal, StandBy, has_type
from dtf.launch.rendezvous.assignment import is_hello, refuse, why_incompatible
from dtf.launch.rendezvous.peers import ELASTIC_SILENCE
from dtf.log import get_logger
from dtf.rpc.connection import Connection
from dtf.rpc.listener import Listener


@dataclass
class Candidate:
    """A machine that has asked to join, and waits for an answer."""

    hello: ElasticJoinRequest
    connection: Connection
    came_at: float
    heard_at: float


class WaitingList:
    """Accepts machines in a background thread. Each second it sends them `news`, and drops any that are silent."""

    def __init__(self, listener: Listener, first: Hello) -> None:
        self.news: JobStateFields | None = None
        self._listener, self._first = listener, first
        self._candidates: list[Candidate] = []
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    @property
    def candidates(self) -> list[Candidate]:
        return list(self._candidates)

    def take(self, fewest: int, most: int) -> list[Candidate] | None:
        """Remove and return `fewest` to `most` machines; None if too few are waiting.

        Those that were in the job last come first, as they may hold its state.
        """
        with self._lock:
            if len(self._candidates) < fewest:
                return None
            self._candidates.sort(key=lambda candidate: -candidate.hello["last_attempt"])
            taken, self._candidates = self._candidates[:most], self._candidates[most:]
        return taken

    def close(self, answer: JobOver | Refusal | None = None) -> None:
        """Send the waiting machines a last `answer`. Without one, they look for the job again."""
        self._closing.set()
        self._thread.join()
        for candidate in self._candidates:
            with suppress(OSError), closing(candidate.connection):
                candidate.connection.send(answer or StandBy(news=self.news))

    def _serve(self) -> None:
        sent_at = 0.0
        with closing(self._listener):
            while not self._closing.is_set():
                arrivals, now = self._listener.arrivals(0.05), time.monotonic()
                is_due = now - sent_at > 1
                sent_at = now if is_due else sent_at
                with self._lock:
                    admitted = [
                        Candidate(hello, connection, now, now)
                        for hello, connection in arrivals
                        if self._admit(hello, connection)
                    ]
                    everyone = [*self._candidates, *admitted]
                    self._candidates = [
                        candidate for candidate in everyone if self._is_alive(candidate, now, send_news=is_due)
                    ]

    def _admit(self, hello: Any, connection: Connection) -> bool:
        if not is_hello(hello):
            connection.close()
        elif reason := why_incompatible(hello, self._first):
            get_logger().warning("Turned a machine away: %s.", reason)
            refuse(connection, f"{hello['host']} cannot join the job: {reason}.")
        elif has_type(hello, ElasticJoinRequest):
            return True
        else:
            connection.close()
        return False

    def _is_alive(self, candidate: Candidate, now: float, *, send_news: bool) -> bool:
        with suppress(OSError):
            with suppress(TimeoutError):
                while candidate.connection.receive(0):
                    candidate.heard_at = now
            if send_news:
                candidate.connection.send(StandBy(news=self.news))
            if now - candidate.heard_at < ELASTIC_SILENCE:
                return True
        candidate.connection.close()
        return False

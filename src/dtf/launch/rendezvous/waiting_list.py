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


@dataclass(eq=False)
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
        self._called_at = 0.0
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    @property
    def candidates(self) -> list[Candidate]:
        """The machines that have been heard from since the last roll call."""
        return [candidate for candidate in self._candidates if candidate.heard_at >= self._called_at]

    @property
    def has_all_answers(self) -> bool:
        """Whether every machine that waits has answered the last roll call."""
        return all(candidate.heard_at >= self._called_at for candidate in self._candidates)

    def call_roll(self) -> None:
        """Send the news now. Whatever has cut one machine off may have cut off these too, so they have to answer."""
        with self._lock:
            self._called_at = time.monotonic()
            self._send_news()

    def announce(self, news: JobStateFields) -> None:
        """Change the news, and send it now."""
        with self._lock:
            self.news = news
            self._send_news()

    def _send_news(self) -> None:
        for candidate in self._candidates:
            with suppress(OSError):  # It is dropped when its connection is next read.
                candidate.connection.send(StandBy(news=self.news))

    def take(self, fewest: int, most: int) -> list[Candidate] | None:
        """Remove and return `fewest` to `most` machines; None if too few are waiting.

        Those that were in the job last come first, as they may hold its state, and then those with the lowest numbers.
        """
        with self._lock:
            if len(present := self.candidates) < fewest:
                return None
            present.sort(key=lambda candidate: (-candidate.hello["last_attempt"], candidate.hello["node"] or 0))
            taken = present[:most]
            leaving = set(taken)
            self._candidates = [candidate for candidate in self._candidates if candidate not in leaving]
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
                arrivals = self._listener.arrivals(0.05)
                with self._lock:
                    now = time.monotonic()
                    admitted = [
                        Candidate(hello, connection, now, now)
                        for hello, connection in arrivals
                        if self._admit(hello, connection)
                    ]
                    everyone = [*self._candidates, *admitted]
                    self._candidates = [candidate for candidate in everyone if self._is_alive(candidate, now)]
                    if now - sent_at > 1:
                        sent_at = now
                        self._send_news()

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

    def _is_alive(self, candidate: Candidate, now: float) -> bool:
        with suppress(OSError):
            with suppress(TimeoutError):
                while candidate.connection.receive(0):
                    candidate.heard_at = now
            if now - candidate.heard_at < ELASTIC_SILENCE:
                return True
        candidate.connection.close()
        return False

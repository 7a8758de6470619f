"""The coordinator's decisions: when to stop the ranks, whose fault it was, and whether to try again.

A pure state machine from events and time to orders, which every machine's supervisor carries out.
"""

import signal
from dataclasses import asdict
from typing import Any

from dtf.launch.restarts import Failure, Restarts

#: How long to wait for the real cause when the only ranks that have failed say that they lost a peer.
GRACE_S = 5.0

Message = dict[str, Any]


class Referee:
    """Events: failed, ended, lost, interrupted, preempted, warned of a time limit, and rank 0's news.

    Orders: stop, interrupt, note, and one verdict for each attempt.
    """

    def __init__(self, hosts: list[str], max_restarts: int | None) -> None:
        self._hosts = hosts
        self._restarts = Restarts(max_restarts)
        self._signal: int | None = None
        self._lost = self._warned = self._yields = False
        self._begin()

    def _begin(self) -> None:
        self._running = set(range(len(self._hosts)))
        self._failures: list[tuple[float, Failure]] = []
        self._stopping = False
        #: Whether rank 0 holds signals back until the end of a step, and has reached one since.
        self._is_watching = self._is_training = False
        #: When `tick` next has something to do.
        self.deadline: float | None = None

    def handle(self, event: Message, now: float) -> list[Message]:
        orders: list[Message] = []
        if event["kind"] == "interrupted" and (self._signal is None or self._yields):
            self._signal, self._yields = event["signal"], False
            orders.append({"kind": "interrupt", "signal": self._signal})
        elif event["kind"] == "preempted":
            self._signal = self._signal or event["signal"]
        elif event["kind"] == "failed":
            orders += self._fail(Failure(**event["failure"]), now)
        elif event["kind"] == "lost":
            self._lost = True
            if event["node"] in self._running:
                summary = f"The launcher on {self._hosts[event['node']]} (machine {event['node']}) was lost"
                orders += self._fail(Failure(summary, 1), now)
        elif event["kind"] == "watching":
            self._is_watching, self._is_training = event["pid"] is not None, False
        elif event["kind"] == "stepped":
            self._is_training = self._is_watching
        elif event["kind"] in ("resumed", "saving", "saved") and (text := self._restarts.note(event, now)):
            orders.append({"kind": "note", "text": text})
        self._warned |= event["kind"] == "warned"
        # A job that would save nothing is better left to use the rest of its time.
        if self._warned and self._is_training and self._signal is None and not self._failures:
            self._signal, self._yields = signal.SIGUSR1, True
            orders.append({"kind": "interrupt", "signal": self._signal, "patient": True})
        if event["kind"] in ("ended", "lost") and event["node"] in self._running:
            self._running.remove(event["node"])
            if not self._running:
                orders.append(self._verdict())
        return orders

    def tick(self, now: float) -> list[Message]:
        return self._stop() if self.deadline is not None and now >= self.deadline else []

    def _fail(self, failure: Failure, now: float) -> list[Message]:
        self._failures.append((now - failure.age_s, failure))
        if not failure.secondary:
            will_restart = self._signal is None and not self._lost and self._restarts.is_in_a_hurry(failure)
            return [{**order, "at_once": True} if will_restart else order for order in self._stop()]
        if self.deadline is None and not self._stopping:
            self.deadline = now + GRACE_S
        return []

    def _stop(self) -> list[Message]:
        self.deadline = None
        if self._stopping:
            return []
        self._stopping = True
        return [{"kind": "stop"}]

    def _verdict(self) -> Message:
        first = min(self._failures, key=lambda timed: (timed[1].secondary, timed[0]), default=None)
        restart, why = False, None
        if first is not None and self._signal is None and not self._lost:
            restart, why = self._restarts.judge(first[1])
        if restart:
            self._begin()
        unfinished = self._yields and self._restarts.has_saved and (not first or self._restarts.would_restart(first[1]))
        failure = first and asdict(first[1])
        return {"kind": "verdict", "failure": failure, "restart": restart, "why": why, "unfinished": unfinished}

"""The coordinator's decisions: when to stop the ranks, whose fault it was, and whether to try again.

A pure state machine from events and time to orders, which every machine's supervisor carries out.
"""

from dataclasses import asdict, dataclass
from typing import Any

#: How long to wait for the real cause when the only ranks that have failed say that they lost a peer.
GRACE_S = 5.0

Message = dict[str, Any]


@dataclass(frozen=True)
class Failure:
    #: Such as "Rank 1 on host failed with exit code 7".
    summary: str
    code: int
    #: The end of the rank's stderr.
    error: str = ""
    #: Whether `error` is a reaction to the loss of another rank.
    secondary: bool = False
    #: How long before it was reported it began. An age, because machines' clocks differ.
    age_s: float = 0.0
    rank: int | None = None


class Referee:
    """Events: failed, ended, lost, interrupted. Orders: stop, interrupt, and one verdict for each attempt."""

    def __init__(self, hosts: list[str], max_restarts: int) -> None:
        self._hosts = hosts
        self._restarts_left = max_restarts
        self._signal: int | None = None
        self._lost = False
        self._begin()

    def _begin(self) -> None:
        self._running = set(range(len(self._hosts)))
        self._failures: list[tuple[float, Failure]] = []
        self._stopping = False
        #: When `tick` next has something to do.
        self.deadline: float | None = None

    def handle(self, event: Message, now: float) -> list[Message]:
        orders: list[Message] = []
        if event["kind"] == "interrupted" and self._signal is None:
            self._signal = event["signal"]
            orders.append({"kind": "interrupt", "signal": self._signal})
        elif event["kind"] == "failed":
            orders += self._fail(Failure(**event["failure"]), now)
        elif event["kind"] == "lost":
            self._lost = True
            if event["node"] in self._running:
                summary = f"The launcher on {self._hosts[event['node']]} (machine {event['node']}) was lost"
                orders += self._fail(Failure(summary, 1), now)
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
            return self._stop()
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
        restart = first is not None and self._restarts_left > 0 and self._signal is None and not self._lost
        if restart:
            self._restarts_left -= 1
            self._begin()
        return {"kind": "verdict", "failure": first and asdict(first[1]), "restart": restart}

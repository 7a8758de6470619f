"""The coordinator's decisions: when to stop the ranks, whose fault it was, and whether to try again.

A pure state machine from events and time to orders, which every machine's supervisor carries out.
"""

import signal
from dataclasses import asdict
from typing import Any

from dtf.cluster.hosts import list_some
from dtf.launch.hangs import Hangs, Sign
from dtf.launch.restarts import Failure, Restarts

#: How long to wait for the real cause when the only ranks that have failed say that they lost a peer.
GRACE_S = 5.0

Message = dict[str, Any]


class Referee:
    """Events: failed, ended, lost, interrupted, preempted, warned of a time limit, the ranks' signs, and rank 0's news.
    In an `elastic` job also: a machine departs, or some are waiting.

    Orders: stop, interrupt, pause, hung, note, and one verdict for each attempt.
    """

    def __init__(self, hosts: list[str], restarts: Restarts, hangs: Hangs, *, elastic: bool = False) -> None:
        self._hosts, self._restarts, self._hangs, self._is_elastic = hosts, restarts, hangs, elastic
        #: The signals that have come to a launcher, and to the ranks.
        self._signal: int | None = None
        self._preempted: set[int] = set()
        #: For each machine that is lost or on its way out, the words for that.
        self._gone: dict[int, str] = {}
        self._newcomers: list[str] = []
        self._yields = self._is_growing = False
        self._begin()

    def _begin(self) -> None:
        self._running = set(range(len(self._hosts)))
        self._failures: list[tuple[float, Failure]] = []
        self._stopping, self._has_finished = False, True
        #: Whether rank 0 holds signals back until the end of a step, and has reached one since.
        self._is_watching = self._is_training = False
        self._stop_at: float | None = None
        #: Whether the ranks would have been killed at once, but for a checkpoint that is being written.
        self._awaits_save = False
        self._hangs.begin()

    def handle(self, event: Message, now: float) -> list[Message]:
        orders = [*self._hear(event, now), *self._take_chance(), *self._hurry()]
        if event["kind"] in ("ended", "lost") and event["node"] in self._running:
            self._running.remove(event["node"])
            self._hangs.hear(event["node"], [])
            self._has_finished &= event.get("finished", False)
            if not self._running:
                orders.append(self._verdict())
        return orders

    def tick(self, now: float) -> list[Message]:
        if self._stop_at is not None and now >= self._stop_at:
            return self._stop()
        # To stop any other command is its user's own affair.
        is_watched = self._is_watching or self._is_elastic or self._restarts.are_possible
        if is_watched and not self._stopping and not self._failures and (hang := self._hangs.look(now)):
            self._hangs.begin()
            return [{"kind": "hung", **hang}]
        return []

    def _hear(self, event: Message, now: float) -> list[Message]:
        match event["kind"]:
            case "interrupted" if self._signal is None or self._yields:
                self._signal, self._yields = event["signal"], False
                return [{"kind": "interrupt", "signal": self._signal}]
            case "preempted":
                self._preempted.add(event["signal"])
            case "failed":
                return self._fail(Failure(**event["failure"]), now)
            case "lost":
                summary = f"The launcher on {self._hosts[event['node']]} (machine {event['node']}) was lost"
                self._gone.setdefault(event["node"], summary)
                return self._fail(Failure(summary, 1), now) if event["node"] in self._running else []
            case "departs":
                self._gone[event["node"]] = f"{self._hosts[event['node']]} has left"
                return [] if self._is_watching else self._stop()  # In a loop, its ranks make all the others save.
            case "waiting":
                self._newcomers = event["hosts"]
            case "warned":
                self._restarts.is_warned = True
            case "signs" if event["node"] in self._running:
                self._hangs.hear(event["node"], [Sign(*sign) for sign in event["signs"]])
            case "watching":
                self._is_watching, self._is_training = event["pid"] is not None, False
            case "stepped":
                self._is_training = self._is_watching
            case "resumed" if loss := self._restarts.loss(event):
                return self._fail(Failure(loss, 1, is_final=True), now)
            case "resumed" | "saving" | "saved" if text := self._restarts.note(event, now):
                return [{"kind": "note", "text": text}]
        return []

    def _take_chance(self) -> list[Message]:
        """What has had to wait until the ranks can save."""
        if self._signal is not None or self._preempted or self._failures or self._stopping or not self._running:
            return []
        # A job that would save nothing is better left to use the rest of its time.
        if self._restarts.is_warned and self._is_training:
            self._signal, self._yields = signal.SIGUSR1, True
            return [{"kind": "interrupt", "signal": self._signal, "patient": True}]
        if self._newcomers and not self._is_resizing and (self._is_training or not self._restarts.resumes):
            self._is_growing = True
            note = {"kind": "note", "text": f"Taking in {list_some(self._newcomers)}."}
            return [note, *([{"kind": "pause"}] if self._is_training else self._stop())]
        return []

    def _hurry(self) -> list[Message]:
        if not self._awaits_save or self._is_told_to_end or not self._restarts.is_in_a_hurry:
            return []
        self._awaits_save = False
        return [{"kind": "stop", "at_once": True}]

    @property
    def _is_resizing(self) -> bool:
        return self._is_elastic and (self._is_growing or bool(self._gone))

    @property
    def _is_told_to_end(self) -> bool:
        expected = {signal.SIGUSR1} if self._is_growing else set()
        expected |= {signal.SIGTERM} if self._is_elastic and self._gone else set()
        return self._signal is not None or not self._preempted <= expected

    def _fail(self, failure: Failure, now: float) -> list[Message]:
        self._failures.append((now - failure.age_s, failure))
        if not failure.secondary:
            goes_on = self._is_resizing or (not self._gone and self._restarts.would_restart(failure))
            at_once = goes_on and not self._is_told_to_end and self._restarts.is_in_a_hurry
            if not self._stopping:
                self._awaits_save = goes_on and not at_once
            return self._stop(at_once=at_once)
        if self._stop_at is None and not self._stopping:
            self._stop_at = now + GRACE_S
        return []

    def _stop(self, *, at_once: bool = False) -> list[Message]:
        self._stop_at = None
        if self._stopping:
            return []
        self._stopping = True
        # Ranks that have had a signal are left their time to save, unless they will not get to it.
        is_firm = self._is_resizing or any(failure.hung for _, failure in self._failures)
        return [{"kind": "stop", **dict.fromkeys(["at_once"] * at_once + ["firm"] * is_firm, True)}]

    def _verdict(self) -> Message:
        timed = min(self._failures, key=lambda it: (not it[1].is_final, it[1].secondary, it[0]), default=None)
        first, restart, why = timed and timed[1], False, None
        may_go_on = not self._is_told_to_end and not (first and first.is_final)
        if may_go_on and self._is_resizing and not self._has_finished:
            crashes = [first.summary] if first and first.rank is not None and not first.secondary else []
            why = " ".join(f"{words}." for words in (*crashes, *self._gone.values()))
            survivors = len(self._hosts) - len(self._gone)
            return {"kind": "verdict", "failure": None, "regroup": True, "why": why, "survivors": survivors}
        if first and may_go_on and not self._gone:
            restart, why = self._restarts.judge(first)
        if restart:
            self._begin()
        unfinished = self._yields and self._restarts.has_saved and (not first or self._restarts.would_restart(first))
        failure = first and asdict(first)
        return {"kind": "verdict", "failure": failure, "restart": restart, "why": why, "unfinished": unfinished}

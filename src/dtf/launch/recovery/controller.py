"""Machine 0's decisions: when to stop the ranks, whose fault it was, and whether to try again."""

import math
import signal
from bisect import bisect_right
from collections.abc import Sequence
from typing import Literal

from dtf.cluster.hosts import list_some
from dtf.launch.batch.time_limit import warning_s
from dtf.launch.messages import Command, Event, RankStatus, Verdict
from dtf.launch.recovery.hangs import HangDetector
from dtf.launch.recovery.restarts import Failure, RestartPolicy

#: How long to wait for the real cause when the only ranks that have failed say that they lost a peer.
GRACE_S = 5.0
#: After a signal, ranks finish a snapshot and a checkpoint at most, and then save their step. With more they train on.
_SAVES_TO_STOP = 3
_KEEP_WAITING_EVERY_S = 0.5


def verdict(
    action: Literal["end", "restart", "regroup"],
    failure: Failure | None = None,
    *,
    why: str | None = None,
    survivors: int | None = None,
    dropped: int | None = None,
    unfinished: bool = False,
) -> Verdict:
    """The message that ends an attempt."""
    fields = failure.to_json() if failure else None
    return Verdict(
        kind="verdict",
        failure=fields,
        next=action,
        why=why,
        survivors=survivors,
        dropped=dropped,
        unfinished=unfinished,
    )


class JobController:
    """A pure state machine from the supervisors' reports and the time to commands for every supervisor.

    The reports and commands are the types in `dtf.launch.messages`. Each attempt ends with exactly one `Verdict`.
    """

    def __init__(
        self,
        hosts: list[str],
        restarts: RestartPolicy,
        hangs: HangDetector,
        *,
        first_ranks: Sequence[int] = (0,),
        fewest: int | None = None,
        first_can_leave: bool = False,
        can_requeue: bool = False,
    ) -> None:
        """`hosts` and `first_ranks` have an item for each machine. An elastic job has `fewest` machines or more."""
        self._hosts, self._first_ranks, self._restarts, self._hangs = hosts, first_ranks, restarts, hangs
        self._is_elastic, self._fewest, self._first_can_leave = fewest is not None, fewest, first_can_leave
        self._can_requeue = can_requeue
        #: The signals that have come to a launcher, and to the ranks.
        self._signal: int | None = None
        self._preempted: set[int] = set()
        #: For each machine that is lost or on its way out, a sentence that says so.
        self._gone: dict[int, str] = {}
        self._dead_links: set[int] = set()
        self._newcomers: list[str] = []
        self._spares = 0
        #: When the scheduler will end the job, and how long it allows in all.
        self._ends_at, self._limit_s = math.inf, 0
        self._saves_since_signal = 0
        self._kept_waiting_at = -math.inf
        #: Whether the ranks were told to save because the time limit is near.
        self._at_time_limit = False
        self._is_growing = False
        self._begin_attempt()

    def _begin_attempt(self) -> None:
        self._running = set(range(len(self._hosts)))
        self._failures: list[tuple[float, Failure]] = []
        self._stopping, self._has_finished = False, True
        #: Whether rank 0 holds signals back until the end of a step, and has reached one since.
        self._is_watching = self._is_training = False
        self._stop_at: float | None = None
        #: Whether the ranks would have been killed at once, but for a checkpoint that is being written.
        self._awaits_save = False
        self._hangs.reset()

    def handle(self, event: Event, now: float) -> list[Command]:
        """Take in one report, and return the commands that follow from it."""
        commands = [*self._on_event(event, now), *self._when_ranks_can_save(), *self._when_save_is_done()]
        commands += self._while_saving(event, now)
        if (event["kind"] == "ended" or event["kind"] == "lost") and event["node"] in self._running:
            self._running.remove(event["node"])
            self._hangs.update(event["node"], [])
            self._has_finished &= event["kind"] == "ended" and event["finished"]
            if not self._running:
                commands.append(self._verdict(now))
        return commands

    def tick(self, now: float) -> list[Command]:
        """The commands that follow from the passing of time: after a grace period, a hang, or near the time limit."""
        if self._stop_at is not None and now >= self._stop_at:
            return self._stop()
        if not self._restarts.is_warned and self._is_near_time_limit(now):
            return self.handle({"kind": "warned"}, now)
        # To stop any other command is its user's own affair.
        is_watched = self._is_watching or self._is_elastic or self._restarts.allowed > 0
        if is_watched and not self._stopping and not self._failures and (hang := self._hangs.check(now)):
            self._hangs.reset()
            return [hang]
        return []

    def note_suspension(self, seconds: float) -> None:
        """Take in that the job was suspended for that long, which a scheduler does not count against its limit."""
        self._ends_at += seconds

    def _on_event(self, event: Event, now: float) -> list[Command]:
        match event["kind"]:
            case "interrupted" if self._signal is None or self._at_time_limit:
                self._signal, self._at_time_limit = event["signal"], False
                return [{"kind": "interrupt", "signal": event["signal"], "patient": False}]
            case "preempted":
                self._preempted.add(event["signal"])
            case "failed":
                return self._fail(Failure(**event["failure"]), now)
            case "faulty" if not any(failure.is_faulty for _, failure in self._failures):
                rank, step = event["rank"], event["step"]
                summary = f"Rank {rank} on {self._hosts[self._node_of(rank)]} computes wrongly: {event['reason']}"
                return self._fail(Failure(summary, 1, rank=rank, step=step, is_faulty=True), now)
            case "lost":
                summary = f"The launcher on {self._hosts[event['node']]} (machine {event['node']}) was lost"
                self._gone.setdefault(event["node"], summary)
                return self._fail(Failure(summary, 1), now) if event["node"] in self._running else []
            case "link" if event["is_dead"]:
                self._dead_links.add(event["node"])
            case "link":
                self._dead_links.discard(event["node"])
            case "departs":
                self._gone[event["node"]] = f"{self._hosts[event['node']]} has left"
                return [] if self._is_watching else self._stop()  # In a loop, its ranks make all the others save.
            case "waiting":
                self._newcomers, self._spares = event["hosts"], event["spares"]
            case "time_left":
                self._ends_at, self._limit_s = now + event["left_s"], event["limit_s"]
            case "warned":
                self._restarts.is_warned = True
            case "statuses" if event["node"] in self._running:
                self._hangs.update(event["node"], [RankStatus(*status) for status in event["statuses"]])
            case "watching":
                self._is_watching, self._is_training = event["pid"] is not None, False
            case "stepped":
                self._is_training = self._is_watching
            case "resumed" if loss := self._restarts.lost_checkpoint(event):
                return self._fail(Failure(loss, 1, is_final=True), now)
            case "resumed" | "saving" | "saved" if text := self._restarts.record(event, now):
                return [{"kind": "note", "text": text}]
        return []

    def _node_of(self, rank: int) -> int:
        return bisect_right(self._first_ranks, rank) - 1

    def _is_near_time_limit(self, now: float) -> bool:
        if now < self._ends_at - self._limit_s:
            return False
        checkpoint_s = max(self._restarts.checkpoints_s, default=None)
        ahead_s = warning_s(self._limit_s, self._hangs.step_s, checkpoint_s, self._restarts.snapshot_s)
        return now >= self._ends_at - ahead_s

    def _while_saving(self, event: Event, now: float) -> list[Command]:
        """After a signal, have every machine wait for as long as any rank's save makes progress."""
        if event["kind"] not in ("saving", "save_progress", "saved") or (self._signal is None and not self._gone):
            return []
        if event["kind"] == "saved":
            self._saves_since_signal += 1
        if self._saves_since_signal > _SAVES_TO_STOP or now - self._kept_waiting_at < _KEEP_WAITING_EVERY_S:
            return []
        self._kept_waiting_at = now
        return [{"kind": "keep_waiting"}]

    def _when_ranks_can_save(self) -> list[Command]:
        """Act on a time limit or on waiting machines, which has to wait until the ranks can save."""
        if self._signal is not None or self._preempted or self._failures or self._stopping or not self._running:
            return []
        # A job that would save nothing is better left to use the rest of its time.
        if self._restarts.is_warned and self._is_training:
            self._signal, self._at_time_limit = signal.SIGUSR1, True
            return [{"kind": "interrupt", "signal": signal.SIGUSR1, "patient": True}]
        if self._newcomers and not self._is_resizing and (self._is_training or not self._restarts.resumes):
            self._is_growing = True
            note: Command = {"kind": "note", "text": f"Taking in {list_some(self._newcomers)}."}
            return [note, {"kind": "pause"}] if self._is_training else [note, *self._stop()]
        return []

    def _when_save_is_done(self) -> list[Command]:
        """Kill the ranks that were only left running to finish a checkpoint."""
        if not self._awaits_save or self._is_told_to_end or not self._restarts.can_kill_at_once:
            return []
        self._awaits_save = False
        return [{"kind": "stop", "at_once": True, "force": False}]

    @property
    def _is_resizing(self) -> bool:
        return self._is_elastic and (self._is_growing or bool(self._gone))

    @property
    def _is_told_to_end(self) -> bool:
        expected = {signal.SIGUSR1} if self._is_growing else set()
        expected |= {signal.SIGTERM} if self._is_elastic and self._gone else set()
        return self._signal is not None or not self._preempted <= expected

    def _fail(self, failure: Failure, now: float) -> list[Command]:
        self._failures.append((now - failure.age_s, failure))
        if not failure.secondary:
            goes_on = self._is_resizing or (not self._gone and self._restarts.would_restart(failure))
            at_once = goes_on and not self._is_told_to_end and self._restarts.can_kill_at_once
            if not self._stopping:
                self._awaits_save = goes_on and not at_once
            return self._stop(at_once=at_once)
        if self._stop_at is None and not self._stopping:
            self._stop_at = now + GRACE_S
        return []

    def _stop(self, *, at_once: bool = False) -> list[Command]:
        self._stop_at = None
        if self._stopping:
            return []
        self._stopping = True
        # Ranks that have had a signal are left their time to save, unless they will not get to it.
        force = self._is_resizing or any(failure.hung for _, failure in self._failures)
        return [{"kind": "stop", "at_once": at_once, "force": force}]

    def _find_bad_host(self, first: Failure, now: float) -> int | None:
        """The machine that the job should go on without, if `first` shows that one is bad, and the job can."""
        if first.rank is None or first.secondary or self._fewest is None:
            return None
        node = self._node_of(first.rank)
        if node in self._gone or (node == 0 and not self._first_can_leave):
            return None
        spares = self._spares - len(self._gone)  # Not the newcomers, for which the job has room as it is.
        if first.is_faulty:
            return node if len(self._hosts) - 1 + spares + len(self._newcomers) >= self._fewest else None
        # What fails on several machines at once is the script, or something that they share.
        causes = [failure.rank for _, failure in self._failures if failure.rank is not None and not failure.secondary]
        is_its_own = {self._node_of(rank) for rank in causes} == {node} and (self._hangs.has_culprit or not first.hung)
        keeps_failing = is_its_own and self._restarts.blame(self._hosts[node], now)
        is_worth_a_spare = keeps_failing and self._restarts.would_restart(first, is_elsewhere=True)
        return node if is_worth_a_spare and spares > 0 else None

    def _drop(self, node: int, cause: Failure) -> Verdict:
        """Go on without a bad machine. Unless it is known to be faulty, that counts as a restart."""
        host, others = self._hosts[node], "".join(f"{words}. " for words in self._gone.values())
        if cause.is_faulty:
            why = f"{others}{cause.summary}. The job goes on without {host}."
        else:
            restart = self._restarts.decide(cause, is_elsewhere=True)[1]
            why = f"{others}{host} keeps failing, so a spare takes its place. {restart}"
        return verdict("regroup", cause, why=why, survivors=len(self._hosts) - len(self._gone) - 1, dropped=node)

    def _verdict(self, now: float) -> Verdict:
        by_time = [failure for _, failure in sorted(self._failures, key=lambda timed: timed[0])]
        first = min(
            by_time, key=lambda failure: (not failure.is_final, not failure.is_faulty, failure.secondary), default=None
        )
        restart, why = False, None
        may_go_on = not self._is_told_to_end and not (first and first.is_final)
        if may_go_on and first and (bad := self._find_bad_host(first, now)) is not None:
            return self._drop(bad, first)
        if may_go_on and self._is_resizing and not self._has_finished:
            crashes = [first.summary] if first and first.rank is not None and not first.secondary else []
            why = " ".join(f"{words}." for words in (*crashes, *self._gone.values()))
            return verdict("regroup", why=why, survivors=len(self._hosts) - len(self._gone))
        if first and may_go_on and not self._gone:
            restart, why = self._restarts.decide(first)
        if restart:
            self._begin_attempt()
        is_out_of_time = self._at_time_limit and (not first or self._restarts.would_restart(first))
        # Slurm takes minutes to find a dead node, and by then there would be no job left for it to requeue.
        has_lost_node = self._can_requeue and may_go_on and not self._dead_links.isdisjoint(self._gone)
        unfinished = self._restarts.has_saved and (is_out_of_time or has_lost_node)
        return verdict("restart" if restart else "end", first, why=why, unfinished=unfinished)

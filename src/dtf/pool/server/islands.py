"""Decides what the islands of a job that has rounds must do. An island is a set of machines that reach each other."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from dtf.pool.protocol.workers import Ending
from dtf.pool.server import attempts
from dtf.pool.server.open_round import OpenRound
from dtf.pool.server.tables import Task
from dtf.rpc.island import Seat

#: A worker whose island has broken off this often waits for a newer checkpoint, and is left out of this attempt.
_MOST_BREAKS, _MOST_BREAKS_IN_ALL = 2, 10


@dataclass(frozen=True)
class Island:
    """The tasks of one island, and their states. The first task's machine takes part in the rounds."""

    tasks: list[Task]
    statuses: list[attempts.TaskStatus]

    @property
    def seat(self) -> Seat:
        return seat_of(self.tasks)

    @property
    def is_lost(self) -> bool:
        """Whether the island will upload no more blobs, unless a silent worker returns."""
        return self.statuses[0].ending is not None or any(map(_has_trouble, self.statuses))

    @property
    def trouble(self) -> Ending | None:
        """How the island broke off, or None if it is running or has finished."""
        return attempts.first_cause(self.statuses)[1] if any(map(_has_trouble, self.statuses)) else None


def _has_trouble(status: attempts.TaskStatus) -> bool:
    return not status.has_finished if status.ending else status.is_silent


def seat_of(tasks: Sequence[Task]) -> Seat:
    """The number, the name and the size by which rounds know the island of these tasks."""
    assert tasks[0].island is not None
    return Seat(tasks[0].island, tasks[0].worker_name, sum(len(task.devices) for task in tasks))


class Islands:
    """The islands of one attempt. `members` take part in the open round; others are catching up or have gone."""

    def __init__(self, tasks: Sequence[Task], statuses: Sequence[attempts.TaskStatus], open_round: OpenRound) -> None:
        self.all: dict[int, Island] = {}
        for task, status in zip(tasks, statuses, strict=True):
            assert task.island is not None
            island = self.all.setdefault(task.island, Island([], []))
            island.tasks.append(task)
            island.statuses.append(status)
        self.members = [self.all[seat.island] for seat in open_round.members]
        self.is_elastic = open_round.kind == "elastic"
        self.has_failed = any(member.trouble is not None and member.trouble.how == "failed" for member in self.members)
        self.has_finished = any(member.statuses[0].ending and member.trouble is None for member in self.members)

    @property
    def statuses(self) -> list[attempts.TaskStatus]:
        """The states of the members' tasks, the leader's first. Islands that are only catching up do not count."""
        return [status for island in self.members for status in island.statuses]

    @property
    def goes_on(self) -> bool:
        """Whether the job is elastic, and some island is training or will take over."""
        candidates = self.members if self.has_failed or self.has_finished else self.all.values()
        return self.is_elastic and not all(island.is_lost for island in candidates)

    def decide(self, is_cancelled: bool, losses: int) -> attempts.Decision:
        """Decide the job's next state, as `attempts.decide` does for a job with no rounds."""
        if self.goes_on and not self.has_finished:
            return attempts.Decision("running")
        decision = attempts.decide(self.statuses, is_cancelled, losses)
        everyone = [status for island in self.all.values() for status in island.statuses]
        failed = [status.ending for status in everyone if status.ending and status.ending.how == "failed"]
        if decision.state == "done" and failed:
            return replace(decision, why=f"It went on without an island that failed. {failed[0].text}")
        if decision.state == "done" and self.is_elastic:  # Only the leader's files are the job's.
            return replace(decision, why=None)
        return decision

    def statuses_for(self, number: int) -> list[attempts.TaskStatus]:
        """The states that decide when that island starts and stops. In an elastic job, only its own count."""
        return self.all[number].statuses if self.is_elastic else self.all[number].statuses + self.statuses

    def vacancies(self, wanted: int) -> int:
        """How many ranks new islands may add, in a job that wants `wanted` in all."""
        if not self.goes_on or self.has_failed or self.has_finished:
            return 0
        return wanted - sum(island.seat.ranks for island in self.all.values() if not island.is_lost)

    def barred_workers(self, covered: int) -> set[str]:
        """The ids of the workers that must not join now. `covered` is the first round after the newest checkpoint."""
        barred, breaks, recent_breaks = set(), Counter[str](), Counter[str]()
        for island in (island for island in self.all.values() if island.is_lost):
            for task, status in zip(island.tasks, island.statuses, strict=True):
                worker = task.worker_id
                if not status.ending or status.ending.how == "failed":
                    barred.add(worker)
                elif status.ending.how == "broken":
                    breaks[worker] += 1
                    if task.covered == covered:
                        recent_breaks[worker] += 1
                    if recent_breaks[worker] >= _MOST_BREAKS or breaks[worker] >= _MOST_BREAKS_IN_ALL:
                        barred.add(worker)
        return barred

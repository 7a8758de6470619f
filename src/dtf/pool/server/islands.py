"""The tasks of a job that has rounds, island by island."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from dtf.link.rounds import Seat
from dtf.pool.protocol.workers import Ending
from dtf.pool.server import attempts
from dtf.pool.server.ledger import Ledger
from dtf.pool.server.tables import Task

#: A worker whose island has broken off this often waits for a newer checkpoint, and is left out of this attempt.
_MOST_BREAKS, _MOST_BREAKS_IN_ALL = 2, 10


@dataclass(frozen=True)
class Island:
    #: Its first machine's comes first.
    tasks: list[Task]
    parts: list[attempts.Part]

    @property
    def seat(self) -> Seat:
        return seat_of(self.tasks)

    @property
    def is_lost(self) -> bool:
        """Whether it will hand in no more blobs, unless a silence ends."""
        return self.parts[0].ending is not None or any(map(_has_trouble, self.parts))

    @property
    def trouble(self) -> Ending | None:
        return attempts.first_cause(self.parts)[1] if any(map(_has_trouble, self.parts)) else None


def _has_trouble(part: attempts.Part) -> bool:
    return part.ending.how != "finished" if part.ending else part.is_silent


def seat_of(tasks: Sequence[Task]) -> Seat:
    assert tasks[0].island is not None
    return Seat(tasks[0].island, tasks[0].worker_name, sum(len(task.devices) for task in tasks))


class Islands:
    def __init__(self, tasks: Sequence[Task], parts: Sequence[attempts.Part], ledger: Ledger) -> None:
        self.all: dict[int, Island] = {}
        for task, part in zip(tasks, parts, strict=True):
            assert task.island is not None
            island = self.all.setdefault(task.island, Island([], []))
            island.tasks.append(task)
            island.parts.append(part)
        self.members = [self.all[seat.island] for seat in ledger.members]
        self.is_elastic = ledger.kind == "elastic"
        self.has_failed = any(it.trouble is not None and it.trouble.how == "failed" for it in self.members)
        self.has_finished = any(it.parts[0].ending and it.trouble is None for it in self.members)

    @property
    def parts(self) -> list[attempts.Part]:
        """The members' machines, the keeper's first. Those that only replay have no say."""
        return [part for island in self.members for part in island.parts]

    @property
    def goes_on(self) -> bool:
        """Whether some island trains, or will take over."""
        heirs = self.members if self.has_failed or self.has_finished else self.all.values()
        return self.is_elastic and not all(island.is_lost for island in heirs)

    def judge(self, is_cancelled: bool, losses: int) -> attempts.Verdict:
        if self.goes_on and not self.has_finished:
            return attempts.Verdict("running")
        verdict = attempts.judge(self.parts, is_cancelled, losses)
        failed = [it for island in self.all.values() for it in island.parts if it.ending and it.ending.how == "failed"]
        if verdict.state == "done" and failed:
            return replace(
                verdict, why=f"It went on without an island that failed. {attempts.first_cause(failed)[1].text}"
            )
        return verdict

    def must_stop(self, number: int, is_cancelled: bool) -> bool:
        parts = self.all[number].parts
        return attempts.must_stop(parts if self.is_elastic else [*parts, *self.parts], is_cancelled)

    def may_go(self, number: int) -> bool:
        return attempts.may_go(self.all[number].parts if self.is_elastic else [*self.all[number].parts, *self.parts])

    def vacancies(self, wanted: int) -> int:
        """The ranks that newcomers may add."""
        if not self.goes_on or self.has_failed or self.has_finished:
            return 0
        return wanted - sum(island.seat.ranks for island in self.all.values() if not island.is_lost)

    def shunned(self, covered: int) -> set[str]:
        """The ids of the workers that are not to join now. `covered` is the newest checkpoint's."""
        pairs = [pair for it in self.all.values() if it.is_lost for pair in zip(it.tasks, it.parts, strict=True)]
        broken = [task for task, part in pairs if part.ending and part.ending.how == "broken"]
        ever, lately = (
            Counter(it.worker_id for it in broken),
            Counter(it.worker_id for it in broken if it.covered == covered),
        )
        found = {task.worker_id for task, part in pairs if not part.ending or part.ending.how == "failed"}
        return found | {it for it in ever if lately[it] >= _MOST_BREAKS or ever[it] >= _MOST_BREAKS_IN_ALL}

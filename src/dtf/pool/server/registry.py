"""The workers of a room: those that are connected, and those that were lost."""

import math
import random
import time
from dataclasses import dataclass, field
from typing import Any

from dtf.pool.protocol.workers import MOST_NEIGHBOURS, Address, Report
from dtf.rpc.http_server import ApiError

MOST_WORKERS = 1000
#: What a large room's workers send in a second, all together.
_REPORTS_PER_S, _NEWS_PER_S = 50, 25
#: A live worker whose long poll is cut opens another within this time.
_RECONNECT_S = 1.0
_LOST_LISTED_S = 7 * 86400
_NOT_STORED = {"replaces", "address", "reaches", "tasks"}


@dataclass
class Worker:
    """A worker's process, with its last report and the monotonic time at which that came."""

    id: str
    token_id: str
    report: Report
    heard_at: float
    #: The same moment in seconds since 1970.
    last_heard: float = field(default_factory=time.time)
    #: When its long poll was cut, unless it has opened another.
    hung_up_at: float | None = None
    #: A lost worker gets no new job. It keeps those that it has until the whole timeout has passed.
    is_lost: bool = False


class WorkerRegistry:
    """Tracks a room's workers by their heartbeats, and which of them reach each other."""

    def __init__(self, timeout_s: float, now: float) -> None:
        self._timeout_s = timeout_s
        #: The workers that have reported within the timeout, and the others, which are kept only to be listed.
        self.workers: dict[str, Worker] = {}
        self.absent: dict[str, Worker] = {}
        #: The workers that may form islands: the first few that listen.
        self.listeners: dict[str, Address] = {}
        self._heard_at, self._back_at = -math.inf, now

    @property
    def listed(self) -> list[Worker]:
        """Every worker that has not left by itself, in the order of their names."""
        return sorted((self.workers | self.absent).values(), key=lambda worker: worker.report.name)

    @property
    def connected(self) -> list[Worker]:
        """The workers that are not lost."""
        return [worker for worker in self.workers.values() if not worker.is_lost]

    def find(self, worker_id: str) -> Worker | None:
        """The listed worker with that id."""
        return self.workers.get(worker_id) or self.absent.get(worker_id)

    def to_json(self) -> list[Any]:
        """What a later server needs in order to list the workers until they report to it."""
        return [
            {
                "id": worker.id,
                "token_id": worker.token_id,
                "report": worker.report.model_dump(exclude=_NOT_STORED),
                "last_heard": worker.last_heard,
                "is_lost": worker.is_lost,
            }
            for worker in self.listed
        ]

    def restore(self, stored: list[Any], now: float) -> None:
        """Take in an earlier server's `to_json`."""
        for fields in stored:
            self.absent[fields["id"]] = Worker(**fields | {"report": Report(**fields["report"]), "heard_at": now})

    def record(self, worker: Worker) -> bool:
        """Record a worker's report. Returns whether it changes anything for the scheduler."""
        before = self.workers.get(worker.id)
        if before is None and len(self.workers) >= MOST_WORKERS:
            raise ApiError(409, f"The room has {MOST_WORKERS} workers, which is the most. Lend to another.")
        if worker.heard_at - self._heard_at > self._timeout_s / 2:
            self._back_at = worker.heard_at  # The silence may have been the server's own, so all get time to return.
        self._heard_at, self.workers[worker.id] = worker.heard_at, worker
        self.absent.pop(worker.id, None)
        if worker.report.address and (worker.id in self.listeners or len(self.listeners) < MOST_NEIGHBOURS):
            self.listeners[worker.id] = worker.report.address
        return before is None or before.is_lost or _scheduling_state(before.report) != _scheduling_state(worker.report)

    def note_hang_up(self, worker_id: str, at: float | None) -> None:
        """Record when a worker's long poll was cut, or with None that it has one open."""
        if worker := self.workers.get(worker_id):
            worker.hung_up_at = at

    def mark_lost(self, now: float) -> list[Worker]:
        """Mark the workers that have hung up, or have been silent for half the timeout. Returns the newly lost."""
        lost = []
        for worker in (self.workers | self.absent).values():
            has_hung_up = worker.hung_up_at is not None and now - worker.hung_up_at > _RECONNECT_S
            if not worker.is_lost and (has_hung_up or now - worker.heard_at > self._timeout_s / 2):
                worker.is_lost = True
                lost.append(worker)
        return lost

    def lost_namesake(self, worker: Worker) -> Worker | None:
        """A lost worker with the same token and name. It is taken for the same machine, with a new data directory."""
        for other in self.listed:
            is_gone = other.is_lost or other.hung_up_at is not None
            if is_gone and (other.token_id, other.report.name) == (worker.token_id, worker.report.name):
                return other
        return None

    def intervals(self) -> tuple[float, float]:
        """The seconds between a worker's reports, and between its sends of a job's log. Both grow with the room."""
        jitter = random.uniform(0.8, 1.2)  # Jitter, or workers that once waited together stay in lockstep.
        beat_s = min(max(self._timeout_s / 6, len(self.workers) / _REPORTS_PER_S), self._timeout_s / 3)
        return beat_s * jitter, max(0.5, len(self.workers) / _NEWS_PER_S) * jitter

    def forget(self, worker_id: str) -> None:
        """Remove a worker, if it is known."""
        self.workers.pop(worker_id, None)
        self.absent.pop(worker_id, None)
        self.listeners.pop(worker_id, None)

    def forget_silent(self, now: float) -> None:
        """Move the workers that have not reported within the timeout to `absent`, and drop the oldest of those."""
        for worker in [known for known in self.workers.values() if now - known.heard_at > self._timeout_s]:
            self.forget(worker.id)
            self.absent[worker.id] = worker
        newest = sorted(self.absent.values(), key=lambda worker: -worker.last_heard)[:MOST_WORKERS]
        self.absent = {worker.id: worker for worker in newest if time.time() - worker.last_heard < _LOST_LISTED_S}

    def is_silent(self, worker_id: str, now: float) -> bool:
        """Whether a worker is absent although it has had the whole timeout in which to report."""
        return worker_id not in self.workers and now - self._back_at > self._timeout_s

    def have_all_reported(self, now: float) -> bool:
        """Whether every live worker is known: none is newly lost, and the server has been back for long enough."""
        return now - self._back_at > self._timeout_s / 2 and len(self.connected) == len(self.workers)

    def neighbours(self, worker: Worker) -> frozenset[str]:
        """The ids of the workers that `worker` reaches and that reach it."""
        if worker.id not in self.listeners:
            return frozenset()
        reached = (peer_id for peer_id in worker.report.reaches if peer_id in self.listeners and peer_id != worker.id)
        return frozenset(peer_id for peer_id in reached if worker.id in self.workers[peer_id].report.reaches)


def _scheduling_state(report: Report) -> object:
    tasks = [(task.id, task.stage, task.doing) for task in report.tasks]
    return report.leaving, report.reaches, [device.withheld for device in report.devices], tasks

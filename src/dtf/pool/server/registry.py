"""The connected workers of a room. Nothing here is stored: after a restart, their next reports restore it."""

import math
import random
from dataclasses import dataclass

from dtf.pool.protocol.workers import MOST_NEIGHBOURS, Address, Report
from dtf.rpc.http_server import ApiError

MOST_WORKERS = 1000
#: What a large room's workers send in a second, all together.
_REPORTS_PER_S, _NEWS_PER_S = 50, 25


@dataclass
class Worker:
    """A connected worker, with its last report and the monotonic time at which that came."""

    id: str
    token_id: str
    report: Report
    heard_at: float


class WorkerRegistry:
    """Tracks a room's workers by their heartbeats, and which of them reach each other."""

    def __init__(self, timeout_s: float, now: float) -> None:
        self._timeout_s = timeout_s
        self.workers: dict[str, Worker] = {}
        #: The workers that may form islands: the first few that listen.
        self.listeners: dict[str, Address] = {}
        self._heard_at, self._back_at = -math.inf, now

    def record(self, worker: Worker) -> bool:
        """Record a worker's report. Returns whether it changes anything for the scheduler."""
        before = self.workers.get(worker.id)
        if before is None and len(self.workers) >= MOST_WORKERS:
            raise ApiError(409, f"The room has {MOST_WORKERS} workers, which is the most. Lend to another.")
        if worker.heard_at - self._heard_at > self._timeout_s / 2:
            self._back_at = worker.heard_at  # The silence may have been the server's own, so all get time to return.
        self._heard_at, self.workers[worker.id] = worker.heard_at, worker
        if worker.report.address and (worker.id in self.listeners or len(self.listeners) < MOST_NEIGHBOURS):
            self.listeners[worker.id] = worker.report.address
        return before is None or _scheduling_state(before.report) != _scheduling_state(worker.report)

    def intervals(self) -> tuple[float, float]:
        """The seconds between a worker's reports, and between its sends of a job's log. Both grow with the room."""
        jitter = random.uniform(0.8, 1.2)  # Jitter, or workers that once waited together stay in lockstep.
        beat_s = min(max(self._timeout_s / 6, len(self.workers) / _REPORTS_PER_S), self._timeout_s / 3)
        return beat_s * jitter, max(0.5, len(self.workers) / _NEWS_PER_S) * jitter

    def forget(self, worker_id: str) -> None:
        """Remove a worker, if it is known."""
        self.workers.pop(worker_id, None)
        self.listeners.pop(worker_id, None)

    def forget_silent(self, now: float) -> None:
        """Remove the workers that have not reported within the timeout."""
        for worker in [known for known in self.workers.values() if now - known.heard_at > self._timeout_s]:
            self.forget(worker.id)

    def is_silent(self, worker_id: str, now: float) -> bool:
        """Whether a worker is unknown although it has had the whole timeout in which to report."""
        return worker_id not in self.workers and now - self._back_at > self._timeout_s

    def have_all_reported(self, now: float) -> bool:
        """Whether the server has been back for long enough to have heard from every live worker."""
        return now - self._back_at > self._timeout_s / 2

    def neighbours(self, worker: Worker) -> frozenset[str]:
        """The ids of the workers that `worker` reaches and that reach it."""
        if worker.id not in self.listeners:
            return frozenset()
        reached = (peer_id for peer_id in worker.report.reaches if peer_id in self.listeners and peer_id != worker.id)
        return frozenset(peer_id for peer_id in reached if worker.id in self.workers[peer_id].report.reaches)


def _scheduling_state(report: Report) -> object:
    tasks = [(task.id, task.stage, task.doing) for task in report.tasks]
    return report.leaving, report.reaches, [device.withheld for device in report.devices], tasks

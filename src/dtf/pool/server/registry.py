"""The workers of a room. Nothing here is stored: after a restart they say it all again."""

import math
import random
from dataclasses import dataclass

from dtf.pool.protocol.base import MOST_NEIGHBOURS
from dtf.pool.protocol.workers import Address, Report
from dtf.pool.refusal import Refusal

MOST_WORKERS = 1000
#: What a large room's workers send in a second, all together.
_REPORTS_PER_S, _NEWS_PER_S = 50, 25


@dataclass
class Worker:
    id: str
    token_id: str
    report: Report
    heard_at: float


class Presence:
    def __init__(self, timeout_s: float, now: float) -> None:
        self._timeout_s = timeout_s
        self.workers: dict[str, Worker] = {}
        #: Those that may form islands: the first few that listen.
        self.listeners: dict[str, Address] = {}
        self._heard_at, self._back_at = -math.inf, now

    def hear(self, worker: Worker) -> bool:
        """Returns whether there is news for the queue."""
        before = self.workers.get(worker.id)
        if before is None and len(self.workers) >= MOST_WORKERS:
            raise Refusal(409, f"The room has {MOST_WORKERS} workers, which is the most. Lend to another.")
        if worker.heard_at - self._heard_at > self._timeout_s / 2:
            self._back_at = worker.heard_at  # The silence may have been the server's own, so all get time to return.
        self._heard_at, self.workers[worker.id] = worker.heard_at, worker
        if worker.report.address and (worker.id in self.listeners or len(self.listeners) < MOST_NEIGHBOURS):
            self.listeners[worker.id] = worker.report.address
        return before is None or _gist(before.report) != _gist(worker.report)

    def pace(self) -> tuple[float, float]:
        """The seconds between a worker's reports, and between its news of a job."""
        spread = random.uniform(0.8, 1.2)  # Or those that have once waited together come together for ever.
        beat_s = min(max(self._timeout_s / 6, len(self.workers) / _REPORTS_PER_S), self._timeout_s / 3)
        return beat_s * spread, max(0.5, len(self.workers) / _NEWS_PER_S) * spread

    def forget(self, worker_id: str) -> None:
        self.workers.pop(worker_id, None)
        self.listeners.pop(worker_id, None)

    def forget_the_silent(self, now: float) -> None:
        for worker in [it for it in self.workers.values() if now - it.heard_at > self._timeout_s]:
            self.forget(worker.id)

    def is_silent(self, worker_id: str, now: float) -> bool:
        return worker_id not in self.workers and now - self._back_at > self._timeout_s

    def have_all_reported(self, now: float) -> bool:
        return now - self._back_at > self._timeout_s / 2

    def neighbours(self, worker: Worker) -> frozenset[str]:
        if worker.id not in self.listeners:
            return frozenset()
        reached = (it for it in worker.report.reaches if it in self.listeners and it != worker.id)
        return frozenset(it for it in reached if worker.id in self.workers[it].report.reaches)


def _gist(report: Report) -> object:
    tasks = [(task.id, task.stage, task.doing) for task in report.tasks]
    return report.leaving, report.reaches, [device.withheld for device in report.devices], tasks

"""Between a room's tables and its pure queue: what the queue is asked, and the tasks that come of its plan."""

import secrets
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from dtf.pool.protocol.jobs import Needs
from dtf.pool.server import queue
from dtf.pool.server.islands import seat_of
from dtf.pool.server.presence import Presence
from dtf.pool.server.tables import Job, Task, open_tasks

_needs = lru_cache(1024)(lambda items: Needs(**dict(items)))


class Running(NamedTuple):
    """An open task, and its job."""

    id: str
    stage: str
    worker_id: str
    devices: list[str]
    job_number: int
    job_id: str
    token_id: str
    user: str
    is_cancelled: bool


def running_tasks(db: Session, room_id: int) -> list[Running]:
    columns = Task.id, Task.stage, Task.worker_id, Task.devices, Task.job_number
    query = select(*columns, Job.id, Job.token_id, Job.user, Job.is_cancelled).join(Job)
    rows = db.execute(query.where(Job.room_id == room_id, Job.state == "running", Task.is_open))
    return [Running(*row) for row in rows]


def wish_of(job: Job) -> queue.Wish:
    needs = job.needs | {"fewest": 1} if job.is_elastic and job.needs["ranks"] else job.needs
    size = job.input_bytes + job.output_bytes
    return queue.Wish(
        job.id, (job.token_id, job.user), _needs(tuple(needs.items())), size, job.installs, frozenset(job.avoids)
    )


class Seating:
    def __init__(self, room_id: int, presence: Presence) -> None:
        self._room_id, self._presence = room_id, presence
        self._first: str | None = None
        self._served: dict[queue.Submitter, float] | None = None

    def plan(self, db: Session, wishes: Sequence[queue.Wish], running: Sequence[Running], now: float) -> queue.Plan:
        held: dict[str, frozenset[str]] = {}
        turns = queue.Turns(Counter(), first=self._first)
        for task in running:
            held[task.worker_id] = held.get(task.worker_id, frozenset()).union(task.devices)
            turns.held[task.token_id, task.user] += len(task.devices)
        machines = [
            queue.Machine(
                it.id,
                it.report.kind,
                it.report.build,
                it.report.devices,
                held.get(it.id, frozenset()),
                self._presence.neighbours(it),
                it.report.disk,
                it.report.installs,
            )
            for it in self._presence.workers.values()
            if not it.report.leaving
        ]
        if self._served is None:
            last = select(Job.token_id, Job.user, func.max(Job.served)).where(Job.room_id == self._room_id)
            rows = db.execute(last.group_by(Job.token_id, Job.user))
            self._served = {(token, user): served or 0.0 for token, user, served in rows}
        turns.served = self._served
        plan = queue.plan(machines, wishes, turns, now)
        self._first = plan.first
        return plan

    def start(self, db: Session, job: Job, plan: queue.Plan, now: float) -> list[str]:
        """A new attempt. Returns lines for the job's log."""
        job.state, job.attempts, job.started, job.served = "running", job.attempts + 1, job.started or now, now
        job.covered, restore = 0, job.outputs[0] if job.outputs else None
        islands = self._make_tasks(db, job, plan, 0, now)
        tasks = [task for island in islands for task in island]
        job.founders = [list(seat_of(island)) for island in islands] if job.id in plan.islands else None
        job.ranks, job.workers = sum(len(task.devices) for task in tasks), [task.worker_name for task in tasks]
        job.outputs = [restore, *[None] * (len(tasks) - 1)]
        kinds = sorted({task.device_kind for task in tasks}, reverse=True)
        if kinds == ["gpu"]:  # Or it would crawl on, unnoticed, once the last GPU has left.
            job.needs = {**job.needs, "device": "gpu"}
        how = f", in {len(islands)} island(s) that rounds join" * bool(job.founders)
        what = " and ".join(kind.upper() for kind in kinds)
        return [f"Starting {job.ranks} {what} rank(s) on {', '.join(job.workers)}{how}."]

    def add_islands(self, db: Session, job: Job, plan: queue.Plan, now: float) -> list[str]:
        """To the running attempt. Returns lines for the job's log."""
        islands = self._make_tasks(db, job, plan, len(open_tasks(db, job)), now)
        return [f"{tasks[0].worker_name} starts from the last checkpoint, to join." for tasks in islands]

    def _make_tasks(self, db: Session, job: Job, plan: queue.Plan, node: int, now: float) -> list[list[Task]]:
        seats, made = plan.starts[job.id], list[list[Task]]()
        for workers in plan.islands.get(job.id, [list(seats)]):
            island, secret = node if job.id in plan.islands else None, secrets.token_hex(16)
            made.append([])
            for worker in map(self._presence.workers.__getitem__, workers):
                task = Task(id=secrets.token_hex(8), job=job, node=node, island=island, secret=secret, started=now)
                task.restore, task.covered = job.outputs[0] if job.outputs else None, job.covered
                task.worker_id, task.worker_name, task.token_id = worker.id, worker.report.name, worker.token_id
                task.devices, task.host = seats[worker.id], str(it.host) if (it := worker.report.address) else None
                task.device_kind = worker.report.kind
                db.add(task)
                made[-1].append(task)
                node += 1
        return made

"""Connects a room's tables to the pure scheduler: it gathers the scheduler's input, and makes tasks from its plan."""

import secrets
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from dtf.pool.protocol.jobs import Needs
from dtf.pool.server import attempts, scheduler
from dtf.pool.server.islands import seat_of
from dtf.pool.server.registry import WorkerRegistry
from dtf.pool.server.tables import Job, Task


class RunningTask(NamedTuple):
    """An open task, and its job."""

    id: str
    stage: str
    worker_id: str
    devices: list[str]
    job_number: int
    job_id: str
    token_id: str
    login: str
    is_cancelled: bool


def running_tasks(db: Session, room_id: int) -> list[RunningTask]:
    """The open tasks of a room's running jobs."""
    columns = Task.id, Task.stage, Task.worker_id, Task.devices, Task.job_number
    query = select(*columns, Job.id, Job.token_id, Job.login, Job.is_cancelled).join(Job)
    rows = db.execute(query.where(Job.room_id == room_id, Job.state == "running", Task.is_open))
    return [RunningTask(*row) for row in rows]


def request_of(job: Job, now: float) -> scheduler.JobRequest:
    """A job's row as a request to the scheduler."""
    needs = job.needs | {"fewest": 1} if job.is_elastic and job.needs["ranks"] else job.needs
    size = job.input_bytes + job.output_bytes
    avoids = frozenset(attempts.given_up(job.avoids) | attempts.paused(job.avoids, now))
    submitter = job.token_id, job.login
    return scheduler.JobRequest(job.id, submitter, Needs(**needs), size, job.installs, avoids, job.attempts > 0)


class Placer:
    """Runs the scheduler for one room, remembers whose turn is next, and makes the tasks of jobs that start."""

    def __init__(self, room_id: int, registry: WorkerRegistry) -> None:
        self._room_id, self._registry = room_id, registry
        self._first: str | None = None
        self._served: dict[scheduler.Submitter, float] | None = None

    def plan(
        self, db: Session, requests: Sequence[scheduler.JobRequest], running: Sequence[RunningTask], now: float
    ) -> scheduler.Plan:
        """Ask the scheduler which of `requests` can start on the connected workers, beside the `running` tasks."""
        held: dict[str, frozenset[str]] = {}
        fair_share = scheduler.FairShare(Counter(), first=self._first)
        for task in running:
            held[task.worker_id] = held.get(task.worker_id, frozenset()).union(task.devices)
            fair_share.held[task.token_id, task.login] += len(task.devices)
        machines = [
            scheduler.Machine(
                worker.id,
                worker.report.kind,
                worker.report.build,
                worker.report.devices,
                held.get(worker.id, frozenset()),
                self._registry.neighbours(worker),
                worker.report.disk,
                worker.report.installs,
            )
            for worker in self._registry.connected
            if not worker.report.leaving
        ]
        if self._served is None:
            last = select(Job.token_id, Job.login, func.max(Job.served)).where(Job.room_id == self._room_id)
            rows = db.execute(last.group_by(Job.token_id, Job.login))
            self._served = {(token, login): served or 0.0 for token, login, served in rows}
        fair_share.served = self._served
        plan = scheduler.plan(machines, requests, fair_share, now)
        self._first = plan.first
        return plan

    def start(self, db: Session, job: Job, plan: scheduler.Plan, now: float) -> str:
        """Start a new attempt at the job. Returns a line for the job's log."""
        job.state, job.attempts, job.started, job.served = "running", job.attempts + 1, job.started or now, now
        job.covered, restore = 0, job.outputs[0] if job.outputs else None
        islands = self.make_tasks(db, job, plan, 0, now)
        tasks = [task for island in islands for task in island]
        job.founders = [list(seat_of(island)) for island in islands] if job.id in plan.islands else None
        job.ranks, job.workers = sum(len(task.devices) for task in tasks), [task.worker_name for task in tasks]
        job.outputs = [restore, *[None] * (len(tasks) - 1)]
        kinds = sorted({task.device_kind for task in tasks}, reverse=True)
        if kinds == ["gpu"]:  # Or it would crawl on, unnoticed, once the last GPU has left.
            job.needs = {**job.needs, "device": "gpu"}
        how = f", in {len(islands)} island(s) that rounds join" if job.founders else ""
        what = " and ".join(kind.upper() for kind in kinds)
        return f"Starting {job.ranks} {what} rank(s) on {', '.join(job.workers)}{how}."

    def make_tasks(self, db: Session, job: Job, plan: scheduler.Plan, node: int, now: float) -> list[list[Task]]:
        """Store a task for each worker that `plan` gives the job, numbered from `node`. Returns them by island."""
        allocation, made = plan.starts[job.id], list[list[Task]]()
        for workers in plan.islands.get(job.id, [list(allocation)]):
            island, secret = node if job.id in plan.islands else None, secrets.token_hex(16)
            made.append([])
            for worker in map(self._registry.workers.__getitem__, workers):
                task = Task(id=secrets.token_hex(8), job=job, node=node, island=island, secret=secret, started=now)
                task.restore, task.covered = job.outputs[0] if job.outputs else None, job.covered
                task.worker_id, task.worker_name, task.token_id = worker.id, worker.report.name, worker.token_id
                task.devices, task.device_kind = allocation[worker.id], worker.report.kind
                task.host = str(worker.report.address.host) if worker.report.address else None
                db.add(task)
                made[-1].append(task)
                node += 1
        return made

"""What workers say and are told, and the list of them."""

import hashlib
import time
from ipaddress import ip_address
from typing import get_args

from sqlalchemy import bindparam, select
from sqlalchemy.orm import Session, joinedload

from dtf.link.rounds import Seat
from dtf.log import get_logger
from dtf.pool.protocol.base import Stage, WorkerState
from dtf.pool.protocol.jobs import Work
from dtf.pool.protocol.workers import (
    Address,
    Ending,
    IslandOrder,
    Order,
    Orders,
    Report,
    TaskReport,
    Welcome,
    WorkerInfo,
)
from dtf.pool.server import attempts
from dtf.pool.server.dispatch import Dispatcher
from dtf.pool.server.guard import Member, WorkerId, guarded
from dtf.pool.server.islands import Islands
from dtf.pool.server.presence import Worker
from dtf.pool.server.routes.jobs import Wait
from dtf.pool.server.tables import Job, Task, open_tasks

_STAGES = get_args(Stage)
_OPEN_TASKS = select(Task).options(joinedload(Task.job)).where(Task.worker_id == bindparam("worker"), Task.is_open)

router, listing = guarded("lender"), guarded("lender", "submitter")
log = get_logger()


@router.put("/worker")
async def report(caller: Member, worker_id: WorkerId, report: Report) -> Welcome:
    room = caller.room
    before = room.presence.workers.get(worker_id)
    if (said := {task.id: task for task in report.tasks}) and (before is None or report.tasks != before.report.tasks):
        with caller.core.transaction() as db:
            for task in _tasks_of(db, worker_id):
                if task.id in said:
                    _hear(room, db, task, said[task.id])
    room.has_news |= room.presence.hear(Worker(worker_id, caller.token.id, report, time.monotonic()))
    if before is None:
        log.info("%s: %s lends %d %s device(s).", room.name, report.name, len(report.devices), report.kind.upper())
    beat_s, news_s = room.presence.pace()
    return Welcome(room=room.name, beat_s=beat_s, news_s=news_s)


@router.delete("/worker", status_code=204)
async def leave(caller: Member, worker_id: WorkerId) -> None:
    caller.room.presence.forget(worker_id)
    with caller.core.transaction() as db:
        for task in _tasks_of(db, worker_id):
            caller.room.end(db, task, Ending(how="left", text="the lender took it back"), time.time())


@router.get("/worker/orders")
async def get_orders(caller: Member, worker_id: WorkerId, seen: str = "", wait: Wait = 0) -> Orders:
    """Answers once the orders are not the version `seen`."""
    room, until = caller.room, time.monotonic() + wait
    while True:
        with caller.core.transaction() as db:
            tasks = [_order(room, db, task) for task in _tasks_of(db, worker_id)]
        listeners = room.presence.listeners
        others = {it: address for it, address in listeners.items() if it != worker_id} if worker_id in listeners else {}
        orders = Orders(version="", tasks=tasks, neighbours=others)
        orders.version = hashlib.sha256(orders.model_dump_json().encode()).hexdigest()[:16]
        if orders.version != seen or not await caller.wait(worker_id, until):
            return orders


@listing.get("/workers")
async def list_workers(caller: Member) -> list[WorkerInfo]:
    presence, jobs = caller.room.presence, dict[str, list[str]]()
    with caller.core.transaction() as db:
        query = select(Task.worker_id, Job.id).join(Job).where(Task.is_open, Task.stage != "ended")
        for worker_id, job_id in db.execute(query):
            jobs.setdefault(worker_id, []).append(job_id)
    found = []
    for worker in presence.workers.values():
        said = worker.report
        found.append(
            WorkerInfo(
                **{name: getattr(said, name) for name in ("name", "kind", "build", "isolation", "devices", "link")},
                id=worker.id,
                state=_state(said, has_job=worker.id in jobs),
                jobs=jobs.get(worker.id, []),
                neighbours=sorted(presence.workers[it].report.name for it in presence.neighbours(worker)),
                listens=said.address is not None,
            )
        )
    return sorted(found, key=lambda it: it.name)


def _state(said: Report, *, has_job: bool) -> WorkerState:
    if said.leaving:
        return "leaving"
    if has_job:
        return "working"
    return "withheld" if all(device.withheld for device in said.devices) else "idle"


def _tasks_of(db: Session, worker_id: str) -> list[Task]:
    tasks = db.scalars(_OPEN_TASKS, {"worker": worker_id})
    return [task for task in tasks if task.stage != "ended"]


def _hear(room: Dispatcher, db: Session, task: Task, said: TaskReport) -> None:
    if said.gpu_utilization not in (None, task.gpu_utilization):
        task.gpu_utilization = said.gpu_utilization
        known = [
            (it.gpu_utilization, len(it.devices)) for it in open_tasks(db, task.job) if it.gpu_utilization is not None
        ]
        task.job.gpu_utilization = sum(mean * gpus for mean, gpus in known) / sum(gpus for _, gpus in known)
    if said.ending:
        room.end(db, task, said.ending, time.time())
    elif _STAGES.index(task.stage) < _STAGES.index(said.stage) < _STAGES.index("ended"):  # Reports can overtake.
        task.stage, task.port = said.stage, said.port
        room.wake(db, task.job)


def _order(room: Dispatcher, db: Session, task: Task) -> Order:
    job, tasks = task.job, open_tasks(db, task.job)
    parts, own = room.parts(tasks, time.monotonic()), None
    go, stop = attempts.may_go(parts), attempts.must_stop(parts, job.is_cancelled)
    if task.island is not None:
        rounds = room.rounds[job.number]
        islands = Islands(tasks, parts, rounds.ledger)
        go, stop, tasks = (
            islands.may_go(task.island),
            islands.must_stop(task.island, job.is_cancelled),
            islands.all[task.island].tasks,
        )
        own = IslandOrder(
            log=rounds.folder.name,
            seat=islands.all[task.island].seat,
            founders=[Seat(*it) for it in job.founders or ()],
            covered=task.covered,
            is_keeper=task.island == rounds.keeper,
            is_elastic=job.is_elastic,
        )
    first = tasks[0]
    meeting = None
    if first.host and first.port:
        meeting = Address(host=ip_address(first.host), port=first.port, secret=first.secret)
    return Order(
        id=task.id,
        job=job.id,
        room=room.name,
        name=job.name,
        user=job.user,
        node=tasks.index(task),
        nodes=len(tasks),
        devices=task.devices,
        work=Work(**job.work),
        restore=task.restore,
        go=go and not stop,
        meeting=meeting,
        stop=stop,
        is_cancelled=job.is_cancelled,
        island=own,
    )

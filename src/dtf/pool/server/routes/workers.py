"""The routes with which workers report, get their orders and measure their links."""

import asyncio
import hashlib
import os
import time
from ipaddress import ip_address
from statistics import fmean
from typing import Annotated, get_args

from fastapi import Query, Request, Response
from sqlalchemy import bindparam, select
from sqlalchemy.orm import Session, joinedload

from dtf.log import get_logger
from dtf.pool.protocol.base import PROBE_BYTES, Stage
from dtf.pool.protocol.jobs import Work
from dtf.pool.protocol.workers import (
    Address,
    Ending,
    IslandOrder,
    Order,
    Orders,
    Report,
    ShareOrder,
    TaskReport,
    Welcome,
)
from dtf.pool.server import attempts
from dtf.pool.server.access import Caller, CurrentCaller, WorkerId, router_for, worker_id_of
from dtf.pool.server.dispatch import Dispatcher
from dtf.pool.server.islands import Islands
from dtf.pool.server.registry import Worker
from dtf.pool.server.routes.files import BYTES
from dtf.pool.server.routes.jobs import Wait
from dtf.pool.server.tables import Task, open_tasks
from dtf.rpc.island import Seat

_STAGES = get_args(Stage)
_OPEN_TASKS = select(Task).options(joinedload(Task.job)).where(Task.worker_id == bindparam("worker"), Task.is_open)

router, link_probes = router_for("lender"), router_for("lender", streams_bytes=PROBE_BYTES)
log = get_logger()


@router.put("/worker")
async def report(caller: CurrentCaller, worker_id: WorkerId, report: Report) -> Welcome:
    """A worker's heartbeat. The first one registers the worker."""
    room = caller.room
    before = room.registry.workers.get(worker_id)
    if report.tasks and (before is None or report.tasks != before.report.tasks):
        reported = {task.id: task for task in report.tasks}
        with caller.server.transaction() as db:
            for task in _tasks_of(db, worker_id):
                if task.id in reported:
                    _update_task(room, db, task, reported[task.id])
    worker = Worker(worker_id, caller.token.id, report, time.monotonic())
    earlier = room.registry.find(worker_id) or _drop_predecessor(caller, worker)
    room.needs_update |= room.registry.record(worker)
    if earlier is None:
        log.info("%s: %s lends %d %s device(s).", room.name, report.name, len(report.devices), report.kind.upper())
    elif before is None or before.is_lost:
        log.info("%s: %s is back after %.0f s.", room.name, report.name, worker.last_heard - earlier.last_heard)
    beat_s, news_s = room.registry.intervals()
    return Welcome(room=room.name, beat_s=beat_s, news_s=news_s)


@router.delete("/worker", status_code=204)
async def leave(caller: CurrentCaller, worker_id: WorkerId) -> None:
    """Take the worker out of the room. Its jobs go on elsewhere."""
    if worker := caller.room.registry.find(worker_id):
        log.info("%s: %s has left.", caller.room.name, worker.report.name)
    with caller.server.transaction() as db:
        caller.room.drop_worker(db, worker_id, Ending(how="left", text="the lender took it back"), time.time())


@router.get("/worker/orders")
async def get_orders(caller: CurrentCaller, worker_id: WorkerId, seen: str = "", wait: Wait = 0) -> Orders:
    """The worker's orders. With `wait`, the answer comes once they differ from the version `seen`."""
    room, until = caller.room, time.monotonic() + wait
    room.registry.note_hang_up(worker_id, None)
    watcher = asyncio.create_task(_watch_for_hang_up(caller.request, room, worker_id))
    try:
        while True:
            with caller.server.transaction() as db:
                orders = _orders(room, db, worker_id)
            if orders.version != seen or not await caller.wait(worker_id, until):
                return orders
    finally:
        watcher.cancel()


@link_probes.put("/worker/link", status_code=204, openapi_extra={"requestBody": BYTES})
async def take_bytes(caller: CurrentCaller) -> None:
    """Read and drop the body, so that a worker can time its uplink."""
    async for _ in caller.body(PROBE_BYTES):
        pass


@link_probes.get("/worker/link", response_class=Response, responses={200: BYTES})
def give_bytes(size: Annotated[int, Query(ge=0, le=PROBE_BYTES)] = 0) -> Response:
    """Send random bytes, so that a worker can time its downlink."""
    return Response(os.urandom(size), media_type="application/octet-stream")  # A tunnel cannot compress these.


def _drop_predecessor(caller: Caller, worker: Worker) -> Worker | None:
    """End the tasks of the process that a new worker replaces, so that they go on at once. Returns it, if listed."""
    registry, key = caller.room.registry, worker.report.replaces
    named_id = key and worker_id_of(caller.token, key)
    earlier = (registry.find(named_id) if named_id else None) or registry.lost_namesake(worker)
    if earlier_id := earlier.id if earlier else named_id:
        with caller.server.transaction() as db:
            caller.room.drop_worker(db, earlier_id, Ending(how="lost"), time.time())
    return earlier


async def _watch_for_hang_up(request: Request, room: Dispatcher, worker_id: str) -> None:
    """A worker always has a long poll open, so its closing is the first sign that the worker has died."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
    room.registry.note_hang_up(worker_id, time.monotonic())


def _orders(room: Dispatcher, db: Session, worker_id: str) -> Orders:
    tasks = [_order(room, db, task) for task in _tasks_of(db, worker_id)]
    listeners = room.registry.listeners if worker_id in room.registry.listeners else {}
    others = {peer_id: address for peer_id, address in listeners.items() if peer_id != worker_id}
    orders = Orders(version="", tasks=tasks, neighbours=others)
    orders.version = hashlib.sha256(orders.model_dump_json().encode()).hexdigest()[:16]
    return orders


def _tasks_of(db: Session, worker_id: str) -> list[Task]:
    tasks = db.scalars(_OPEN_TASKS, {"worker": worker_id})
    return [task for task in tasks if task.stage != "ended"]


def _update_task(room: Dispatcher, db: Session, task: Task, reported: TaskReport) -> None:
    if reported.gpu_utilization not in (None, task.gpu_utilization):
        task.gpu_utilization = reported.gpu_utilization
        by_gpu = [other.gpu_utilization for other in open_tasks(db, task.job) for _ in other.devices]
        task.job.gpu_utilization = fmean(percent for percent in by_gpu if percent is not None)
    if reported.ending:
        room.end(db, task, reported.ending, time.time())
    elif _STAGES.index(task.stage) < _STAGES.index(reported.stage) < _STAGES.index("ended"):  # Reports may be late.
        task.stage, task.port = reported.stage, reported.port
        room.wake(db, task.job)


def _order(room: Dispatcher, db: Session, task: Task) -> Order:
    job, tasks = task.job, open_tasks(db, task.job)
    statuses, island_order = room.statuses(tasks), None
    if task.island is not None:
        rounds = room.rounds[job.number]
        islands = Islands(tasks, statuses, rounds.open_round)
        tasks, statuses = islands.all[task.island].tasks, islands.statuses_for(task.island)
        island_order = IslandOrder(
            log=rounds.folder.name,
            seat=islands.all[task.island].seat,
            founders=[Seat(*founder) for founder in job.founders or ()],
            covered=task.covered,
            is_keeper=task.island == rounds.leader,
            is_elastic=job.is_elastic,
        )
    stop = attempts.must_stop(statuses, job.is_cancelled)
    share_order = None
    if task.island is None and len(tasks) > 1:
        ranks = [len(other.devices) for other in tasks]
        share_order = ShareOrder(first_rank=sum(ranks[: task.node]), ranks=ranks[task.node], job_ranks=sum(ranks))
        if task.node > 0 and (asked := room.share_requests.get(job.number)):
            share_order.request = None if task.id in asked.answered else asked.request
            stop = stop or asked.request.stop
    first, rendezvous = tasks[0], None
    if first.host and first.port:
        rendezvous = Address(host=ip_address(first.host), port=first.port, secret=first.secret)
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
        go=attempts.may_start(statuses) and not stop,
        meeting=rendezvous,
        stop=stop,
        is_cancelled=job.is_cancelled,
        island=island_order,
        shares=share_order,
    )

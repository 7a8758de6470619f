"""What a worker sends of a running job: its log, its metrics and its files."""

import time
from itertools import groupby
from typing import Any, TypeVar

from sqlalchemy import Row
from sqlalchemy.orm import Session
from sqlalchemy.orm.attributes import flag_modified

from dtf.dashboard.curves import RunProgress
from dtf.dashboard.settings import settings_in
from dtf.metrics.columns import EVENT, RUN
from dtf.pool.protocol.base import LOG_BYTES
from dtf.pool.protocol.jobs import Record
from dtf.pool.protocol.workers import News, Outputs, OutputsReceipt, ShareRequest, SharesReceipt
from dtf.pool.server import logs, metrics
from dtf.pool.server.access import Caller, CurrentCaller, WorkerId, router_for
from dtf.pool.server.dispatch import OpenRequest
from dtf.pool.server.routes.jobs import Wait
from dtf.pool.server.tables import Job, Task, open_tasks
from dtf.rpc.http_server import ApiError

#: The limit on the runs of one job that a page offers.
_MOST_RUNS = 100
_TaskRow = TypeVar("_TaskRow", Task, Row[Any])

router = router_for("lender")


@router.post("/tasks/{task_id}/news", status_code=204)
async def add_news(caller: CurrentCaller, worker_id: WorkerId, task_id: str, news: News) -> None:
    """Append to the job's log and metrics."""
    with caller.server.transaction() as db:
        task = require_running(db.get(Task, task_id), worker_id)
        if news.number <= task.news:
            return
        job, had_room = task.job, task.log_bytes < LOG_BYTES
        task.news, task.heard = news.number, time.time()
        task.log_bytes += len(news.log.encode())
        if news.log and had_room:
            text = news.log
            if task.log_bytes >= LOG_BYTES:
                text += f"\ndtf pool: The log of {task.worker_name} has reached 64 MiB, and the rest is left out.\n"
            logs.add(db.connection(), job.number, text)
        records = news.records if _is_leader(caller, task) else []
        if job.is_elastic:  # Every island has every step, so one that dies leaves no gap.
            drafts = set(news.drafts)
            whole = [record for place, record in enumerate(news.records) if place not in drafts]
            records = metrics.unseen(db.connection(), job.number, whole)
        if records:
            _add_records(db, job, records)
    caller.room.notifier.notify(job.id)


@router.put("/tasks/{task_id}/outputs")
async def set_outputs(caller: CurrentCaller, worker_id: WorkerId, task_id: str, outputs: Outputs) -> OutputsReceipt:
    """Name the files that the job has written on this machine. The next attempt starts from the first machine's."""
    with caller.server.transaction() as db:
        task, size = require_running(db.get(Task, task_id), worker_id), caller.room.blobs.describe(outputs.tree)[0]
        job, trees = task.job, list(task.job.outputs or ())
        is_current = outputs.is_final or outputs.covered == job.covered
        # An island that was the leader until it left may have the newest checkpoint.
        is_main = outputs.covered > job.covered or (_is_leader(caller, task) and is_current)
        if not is_main and (job.is_elastic or not 0 < task.node < len(trees)):
            return OutputsReceipt()
        if is_main and task.island is not None and trees[0] not in (None, outputs.after, outputs.tree):
            return OutputsReceipt(tree=trees[0])
        trees[0 if is_main else task.node] = outputs.tree
        job.outputs = trees
        if is_main:
            job.output_bytes, job.covered = size, outputs.covered
        if is_main and outputs.is_progress:
            job.losses = 0
    if is_main and task.island is not None:
        caller.room.rounds[job.number].covered = outputs.covered
    if (asked := caller.room.share_requests.get(job.number)) and outputs.answers == asked.request.number:
        asked.answered.add(task.id)
        caller.room.notifier.notify(task.worker_id)
    return OutputsReceipt()


@router.put("/tasks/{task_id}/shares")
async def request_shares(
    caller: CurrentCaller, worker_id: WorkerId, task_id: str, request: ShareRequest, wait: Wait = 0
) -> SharesReceipt:
    """Have the job's other machines upload their files of checkpoints. With `wait`, the answer comes once they have."""
    room, until = caller.room, time.monotonic() + wait
    while True:
        with caller.server.transaction() as db:
            task = require_running(db.get(Task, task_id), worker_id)
            if task.node > 0 or task.island is not None:
                raise ApiError(409, "Only the first machine of a job with no rounds asks for shares.")
            job, others = task.job, open_tasks(db, task.job)[1:]
        asked = room.share_requests.get(job.number)
        if asked is None or asked.request.number < request.number:
            asked = room.share_requests[job.number] = OpenRequest(request)
            room.notifier.notify(*(other.worker_id for other in others))
        awaited = [other for other in others if other.stage != "ended" and other.id not in asked.answered]
        # A worker's topic is notified when it answers, and when any task of its job ends.
        if not awaited or not await caller.wait(awaited[0].worker_id, until):
            silent = sum(status.is_silent for status in room.statuses(awaited))
            trees = list(filter(None, (job.outputs or [])[1:]))
            return SharesReceipt(uploading=len(awaited) - silent, silent=silent, trees=trees)


def _is_leader(caller: Caller, task: Task) -> bool:
    return task.node == (0 if task.island is None else caller.room.rounds[task.job_number].leader)


def require_running(task: _TaskRow | None, worker_id: str) -> _TaskRow:
    """Return `task` if it is one of the worker's running tasks, or raise a 404 or a 410."""
    if task is None or task.worker_id != worker_id:
        raise ApiError(404, "This worker has no task with that id.")
    if not task.is_open or task.stage == "ended":
        raise ApiError(410, "That task is over, and its job may be running elsewhere.")
    return task


def _note_start(job: Job, record: Record) -> None:
    """Take in what a run says of itself in its first record, which is no metric."""
    given = record.values.pop(RUN)
    match given:
        case {"setup": dict(setup)}:
            job.settings = settings_in(setup)
    match given:
        case {"restart": {"cause": str(cause)}}:
            job.add_restart(time.time(), cause)
    if job.restarts:
        job.restarts = [*job.restarts[:-1], {"step": record.step, **job.restarts[-1]}]


def _add_records(db: Session, job: Job, records: list[Record]) -> None:
    for record in records:
        if RUN in record.values:
            _note_start(job, record)
    if 0 < job.recorded < job.attempts:  # The run's own restart event may be in a step that is known already.
        records[0].values.setdefault(EVENT, "Restarted")
    metrics.add(db.connection(), job.number, records)
    runs = dict(job.runs)
    for run, of_run in groupby(records, lambda record: record.run):
        progress = RunProgress(**runs.pop(run, {})).advance((record.step, record.values) for record in of_run)
        progress.heard = time.time()
        runs[run] = job.pace = vars(progress)
    job.runs, job.recorded = dict([*runs.items()][-_MOST_RUNS:]), job.attempts
    flag_modified(job, "runs")  # Even if only their order has changed.

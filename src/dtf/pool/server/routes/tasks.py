"""What a worker sends of a running job: its log, its metrics and its files."""

import time
from itertools import groupby
from typing import Any

from sqlalchemy import Connection, Row, bindparam, select, update

from dtf.metrics.columns import EVENT
from dtf.pool.dashboard.pace import Pace
from dtf.pool.protocol.base import LOG_BYTES
from dtf.pool.protocol.jobs import Record
from dtf.pool.protocol.workers import News, Outputs, OutputsReceipt
from dtf.pool.refusal import Refusal
from dtf.pool.server import logs, metrics
from dtf.pool.server.guard import Caller, Member, WorkerId, guarded
from dtf.pool.server.tables import Job, Task

#: Of one job, that a page offers.
_MOST_RUNS = 100
# News is most of what a server does, and building statements and objects would be most of that.
_TASK = (
    select(Task.worker_id, Task.worker_name, Task.is_open, Task.stage, Task.node, Task.news, Task.log_bytes)
    .add_columns(Job.number, Job.id, Job.outputs, Job.runs, Task.island, Job.is_elastic, Job.covered)
    .add_columns(Job.attempts, Job.recorded)
    .join(Job)
    .where(Task.id == bindparam("task"))
)
_SET_TASK, _SET_JOB = (
    update(Task).where(Task.id == bindparam("task")),
    update(Job).where(Job.number == bindparam("job")),
)

router = guarded("lender")


@router.post("/tasks/{task_id}/news", status_code=204)
async def add_news(caller: Member, worker_id: WorkerId, task_id: str, news: News) -> None:
    """More of the job's log and metrics."""
    with caller.core.engine.begin() as db:
        task = find_task(db, worker_id, task_id)
        if news.number <= task.news:
            return
        log_bytes = task.log_bytes + len(news.log.encode())
        db.execute(_SET_TASK, {"task": task_id, "news": news.number, "log_bytes": log_bytes, "heard": time.time()})
        if news.log and task.log_bytes < LOG_BYTES:
            cut = f"\ndtf pool: The log of {task.worker_name} has reached 64 MiB, and the rest is left out.\n"
            logs.add(db, task.number, news.log + cut * (log_bytes >= LOG_BYTES))
        records = news.records if _is_keeper(caller, task) else []
        if task.is_elastic:  # Every island has every step, so one that dies leaves no gap.
            drafts = set(news.drafts)
            whole = [record for place, record in enumerate(news.records) if place not in drafts]
            records = metrics.unseen(db, task.number, whole)
        if records:
            _add_records(db, task, records)
    caller.room.bells.ring(task.id)


@router.put("/tasks/{task_id}/outputs")
async def set_outputs(caller: Member, worker_id: WorkerId, task_id: str, outputs: Outputs) -> OutputsReceipt:
    """The files that the job has written on this machine so far. The next attempt starts from the first machine's."""
    with caller.core.engine.begin() as db:
        task, size = find_task(db, worker_id, task_id), caller.room.blobs.describe(outputs.tree)[0]
        # An island that was the keeper until it left may have the newest checkpoint.
        is_main = outputs.covered > task.covered or (
            _is_keeper(caller, task) and (outputs.is_final or outputs.covered == task.covered)
        )
        if not is_main and (task.is_elastic or not 0 < task.node < len(task.outputs)):
            return OutputsReceipt()
        if is_main and task.island is not None and task.outputs[0] not in (None, outputs.after, outputs.tree):
            return OutputsReceipt(tree=task.outputs[0])
        place = 0 if is_main else task.node
        changes: dict[str, Any] = {
            "outputs": [outputs.tree if at == place else it for at, it in enumerate(task.outputs)]
        }
        if is_main:
            changes |= {
                "output_bytes": size,
                "covered": outputs.covered,
                **({"losses": 0} if outputs.is_progress else {}),
            }
        db.execute(_SET_JOB, {"job": task.number, **changes})
    if is_main and task.island is not None:
        caller.room.rounds[task.number].covered = outputs.covered
    return OutputsReceipt()


def _is_keeper(caller: Caller, task: Row[Any]) -> bool:
    return bool(task.node == (0 if task.island is None else caller.room.rounds[task.number].keeper))


def find_task(db: Connection, worker_id: str, task_id: str) -> Row[Any]:
    task = db.execute(_TASK, {"task": task_id}).first()
    if task is None or task.worker_id != worker_id:
        raise Refusal(404, "This worker has no task with that id.")
    if not task.is_open or task.stage == "ended":
        raise Refusal(410, "That task is over, and its job may be running elsewhere.")
    return task


def _add_records(db: Connection, task: Row[Any], records: list[Record]) -> None:
    if 0 < task.recorded < task.attempts:  # The run's own word of it may be in a step that is known already.
        records[0].values.setdefault(EVENT, "Restarted")
    metrics.add(db, task.number, records)
    runs = dict(task.runs)
    for run, its in groupby(records, lambda it: it.run):
        runs[run] = pace = vars(Pace(**runs.pop(run, {})).advance((it.step, it.values) for it in its))
    runs = dict([*runs.items()][-_MOST_RUNS:])
    db.execute(_SET_JOB, {"job": task.number, "pace": pace, "runs": runs, "recorded": task.attempts})

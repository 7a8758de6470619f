"""What a worker sends of a running job: its log, its metrics and its files."""

import math
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Row, bindparam, delete, func, insert, select, update

from dtf.pool.protocol import LOG_BYTES, Bequest, News, Outputs, Record
from dtf.pool.server.guard import Caller, Member, WorkerId, guarded
from dtf.pool.server.refusal import Refusal
from dtf.pool.server.tables import Job, Log, Metric, Task

_THROUGHPUT_S = 60
# News is most of what a server does, and building statements and objects would be most of that.
_TASK = (
    select(Task.worker_id, Task.worker_name, Task.is_open, Task.stage, Task.node, Task.news, Task.log_bytes)
    .add_columns(Job.number, Job.id, Job.outputs, Job.samples, Job.seconds, Task.island, Job.is_elastic, Job.covered)
    .join(Job)
    .where(Task.id == bindparam("task"))
)
_SET_TASK, _SET_JOB = (
    update(Task).where(Task.id == bindparam("task")),
    update(Job).where(Job.number == bindparam("job")),
)
_ADD_LOG, _ADD_METRICS = insert(Log), insert(Metric)
_DROP_METRICS = delete(Metric).where(
    Metric.job_number == bindparam("job"), Metric.run == bindparam("name"), Metric.step >= bindparam("first")
)
_LAST_STEP = select(func.max(Metric.step)).where(Metric.job_number == bindparam("job"), Metric.run == bindparam("name"))

router = guarded("lender")


@router.post("/tasks/{task_id}/news", status_code=204)
async def add_news(caller: Member, worker_id: WorkerId, task_id: str, news: News) -> None:
    """More of the job's log and metrics."""
    with caller.core.engine.begin() as db:
        task = find_task(db, worker_id, task_id)
        if news.number <= task.news:
            return
        log_bytes = task.log_bytes + len(news.log.encode())
        db.execute(_SET_TASK, {"task": task_id, "news": news.number, "log_bytes": log_bytes})
        if news.log and task.log_bytes < LOG_BYTES:
            cut = f"\ndtf pool: The log of {task.worker_name} has reached 64 MiB, and the rest is left out.\n"
            db.execute(_ADD_LOG, {"job_number": task.number, "text": news.log + cut * (log_bytes >= LOG_BYTES)})
        records = news.records if _is_keeper(caller, task) else []
        if task.is_elastic:  # Every island has every step, so one that dies leaves no gap.
            records = _unseen(db, task.number, news.records)
        if records:
            _add_records(db, task.number, records)
            db.execute(_SET_JOB, {"job": task.number, **_progress(task.samples, task.seconds, records)})
    caller.room.bells.ring(task.id)


@router.put("/tasks/{task_id}/outputs")
async def set_outputs(caller: Member, worker_id: WorkerId, task_id: str, outputs: Outputs) -> Bequest:
    """The files that the job has written on this machine so far. The next attempt starts from the first machine's."""
    with caller.core.engine.begin() as db:
        task, size = find_task(db, worker_id, task_id), caller.room.blobs.describe(outputs.tree)[0]
        # An island that was the keeper until it left may have the newest checkpoint.
        is_main = outputs.covered > task.covered or (
            _is_keeper(caller, task) and (outputs.is_final or outputs.covered == task.covered)
        )
        if not is_main and (task.is_elastic or not 0 < task.node < len(task.outputs)):
            return Bequest()
        if is_main and task.island is not None and task.outputs[0] not in (None, outputs.after, outputs.tree):
            return Bequest(tree=task.outputs[0])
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
    return Bequest()


def _is_keeper(caller: Caller, task: Row[Any]) -> bool:
    return bool(task.node == (0 if task.island is None else caller.room.rounds[task.number].keeper))


def _unseen(db: Connection, job_number: int, records: Sequence[Record]) -> list[Record]:
    last = {run: db.scalar(_LAST_STEP, {"job": job_number, "name": run}) for run in {it.run for it in records}}
    return [record for record in records if (step := last[record.run]) is None or record.step > step]


def find_task(db: Connection, worker_id: str, task_id: str) -> Row[Any]:
    task = db.execute(_TASK, {"task": task_id}).first()
    if task is None or task.worker_id != worker_id:
        raise Refusal(404, "This worker has no task with that id.")
    if not task.is_open or task.stage == "ended":
        raise Refusal(410, "That task is over, and its job may be running elsewhere.")
    return task


def _add_records(db: Connection, job_number: int, records: Sequence[Record]) -> None:
    rows: list[Record] = []
    lowest: dict[str, int] = {}
    for record in reversed(records):  # Backwards, to leave out those that a restart has replaced already.
        if record.step < lowest.get(record.run, math.inf):
            lowest[record.run] = record.step
            rows.append(record)
    for run, step in lowest.items():
        db.execute(_DROP_METRICS, {"job": job_number, "name": run, "first": step})
    db.execute(_ADD_METRICS, [{"job_number": job_number, **vars(record)} for record in reversed(rows)])


def _progress(samples: float, seconds: float, records: Sequence[Record]) -> dict[str, float]:
    progress: dict[str, float] = {"steps": records[-1].step + 1}
    for record in records:
        more_samples, more_s, loss = _number(record, "samples"), _number(record, "seconds"), _number(record, "loss")
        if more_samples and more_s and more_samples > 0 and more_s > 1e-9:
            fade = math.exp(-more_s / _THROUGHPUT_S)
            samples, seconds = samples * fade + more_samples, seconds * fade + more_s
        if loss is not None:
            progress["loss"] = loss
    return {**progress, "samples": samples, "seconds": seconds}


def _number(record: Record, name: str) -> float | None:
    value = record.values.get(name)
    return float(value) if isinstance(value, int | float) and abs(value) < 1e100 else None

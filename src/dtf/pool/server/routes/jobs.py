"""What submitters ask."""

import shlex
import time
from typing import Annotated, Any

from fastapi import Query
from sqlalchemy import func, or_, select
from sqlalchemy.orm import Session

from dtf.log import get_logger
from dtf.pool.dashboard.pace import Pace
from dtf.pool.protocol.base import ACTIVE, LONGEST_WAIT_S, Ordering
from dtf.pool.protocol.jobs import JobInfo, LogPage, MetricsPage, NewJob, Record
from dtf.pool.refusal import Refusal
from dtf.pool.server import accounts, logs
from dtf.pool.server.dispatch import LOOKED
from dtf.pool.server.guard import Caller, Member, guarded
from dtf.pool.server.tables import Job, Metric

#: Of one token, that have not ended.
MOST_JOBS = 1000
_PAGE_BYTES = 8 << 20
_PAGE_ROWS = 1000

Cursor = Annotated[int, Query(ge=0, le=1 << 53, description="The last page's cursor.")]
Wait = Annotated[float, Query(ge=0, le=LONGEST_WAIT_S, description="Seconds to wait for news.")]

router = guarded("submitter")
log = get_logger()


@router.post("/jobs")
async def submit(caller: Member, new: NewJob) -> JobInfo:
    """Queue a job whose trees have been uploaded."""
    room, token = caller.room, caller.token
    with caller.core.transaction() as db:
        if (job := db.scalar(select(Job).where(Job.token_id == token.id, Job.key == new.key))) is None:
            owners = db.scalars(select(Job.token_id).where(Job.room_id == room.id, Job.state.in_(ACTIVE))).all()
            if owners.count(token.id) >= MOST_JOBS:
                raise Refusal(409, f"This token has {MOST_JOBS} jobs that have not ended. Wait, or cancel some.")
            size, installs = room.blobs.describe(new.work.code)
            size += sum(room.blobs.describe(data.tree)[0] for data in new.work.data)
            job = Job(**new.model_dump(), id=accounts.new_id(db, Job), room_id=room.id, token_id=token.id)
            job.input_bytes, job.installs, job.outputs, job.submitted = size, installs, [], time.time()
            db.add(job)
            log.info("%s: %s submits job %s.", room.name, job.user, job.id)
    room.has_news = True
    return _describe(caller, job)


@router.get("/jobs")
async def list_jobs(
    caller: Member,
    active: Annotated[bool, Query(description="Only those that have not ended.")] = False,
    before: Annotated[str | None, Query(description="The id of the last page's last job.")] = None,
    limit: Annotated[int, Query(ge=1, le=200)] = 20,
    search: Annotated[str, Query(max_length=200, description="Words in its name, id, user or state.")] = "",
    sort: Ordering = "submitted",
    descending: bool = True,
    offset: Annotated[int, Query(ge=0, le=1 << 30)] = 0,
) -> list[JobInfo]:
    """The room's jobs, by default the newest first."""
    keys: dict[str, Any] = {
        "submitted": Job.number,
        "name": func.lower(Job.name),
        "user": func.lower(Job.user),
        "state": Job.state,
        "steps": Job.pace["steps"].as_integer(),
        "loss": Job.pace["loss"].as_float(),
        "duration": func.coalesce(Job.ended, time.time()) - Job.started,
    }
    with caller.core.transaction() as db:
        query = select(Job).where(Job.room_id == caller.room.id, *[Job.state.in_(ACTIVE)] * active)
        query = query.where(Job.number < find_job(caller, db, before).number) if before else query
        for word in search.split():
            query = query.where(
                or_(*(it.icontains(word, autoescape=True) for it in (Job.name, Job.id, Job.user, Job.state)))
            )
        query = query.order_by((keys[sort].desc() if descending else keys[sort]).nulls_last(), Job.number.desc())
        return [_describe(caller, job) for job in db.scalars(query.limit(limit).offset(offset))]


@router.get("/jobs/{job_id}")
async def get_job(caller: Member, job_id: str, wait: Wait = 0) -> JobInfo:
    with caller.core.transaction() as db:
        job = find_job(caller, db, job_id)
        command = shlex.join(job.work["launch"]["command"])[:1000]
    is_unseen = job.state == "queued" and job.id not in caller.room.reasons
    if job.state in ACTIVE and await caller.wait(LOOKED if is_unseen else job.id, time.monotonic() + wait):
        return await get_job(caller, job_id)
    return _describe(caller, job, command)


@router.post("/jobs/{job_id}/cancel")
async def cancel(caller: Member, job_id: str) -> JobInfo:
    """A running job saves first. Only the token that submitted it may."""
    with caller.core.transaction() as db:
        job = find_job(caller, db, job_id)
        if job.token_id != caller.token.id:
            raise Refusal(403, f"{job.user} submitted that job with another token, and only that one can cancel it.")
        caller.room.cancel(db, job, time.time())
    return _describe(caller, job)


@router.get("/jobs/{job_id}/logs")
async def get_logs(
    caller: Member,
    job_id: str,
    after: Cursor = 0,
    wait: Wait = 0,
    source: Annotated[str, Query(pattern=r"^(rank-[0-9]{1,6})?$", description="Only that rank's lines.")] = "",
    tail: Annotated[bool, Query(description="Only about the last 128 KiB.")] = False,
) -> LogPage:
    with caller.core.transaction() as db:
        job = find_job(caller, db, job_id)
        page = logs.read(db.connection(), job.number, after, source, tail=tail)
    if not page.text and job.state in ACTIVE and await caller.wait(job.id, time.monotonic() + wait):
        return await get_logs(caller, job_id, after, 0, source, tail)
    page.ended = job.state not in ACTIVE and not page.more
    return page


@router.get("/jobs/{job_id}/metrics")
async def get_metrics(caller: Member, job_id: str, after: Cursor = 0, wait: Wait = 0) -> MetricsPage:
    """In the order in which they came. A step that is taken again replaces itself and all that followed it."""
    with caller.core.transaction() as db:
        job = find_job(caller, db, job_id)
        query = select(Metric.id, Metric.run, Metric.step, Metric.values, func.length(Metric.values))
        query = query.where(Metric.job_number == job.number, Metric.id > after).order_by(Metric.id).limit(_PAGE_ROWS)
        rows, size = [], 0
        with db.execute(query.execution_options(yield_per=16)) as found:
            for row in found:
                rows.append(row)
                if (size := size + row[-1]) >= _PAGE_BYTES:
                    break
    if not rows and job.state in ACTIVE and await caller.wait(job.id, time.monotonic() + wait):
        return await get_metrics(caller, job_id, after)
    records = [Record.model_construct(run=run, step=step, values=values) for _, run, step, values, _ in rows]
    more, cursor = len(rows) == _PAGE_ROWS or size >= _PAGE_BYTES, rows[-1][0] if rows else after
    return MetricsPage(records=records, cursor=cursor, more=more, ended=job.state not in ACTIVE and not more)


def find_job(caller: Caller, db: Session, job_id: str) -> Job:
    job = db.scalar(select(Job).where(Job.id == job_id))
    if job is None or job.room_id != caller.room.id:
        raise Refusal(404, f"The room {caller.room.name} has no job with that id. `dtf jobs` lists those that it has.")
    return job


def _describe(caller: Caller, job: Job, command: str | None = None) -> JobInfo:
    derived: dict[str, Any] = {
        "reason": caller.room.reasons.get(job.id) if job.state in ACTIVE else None,
        "ranks": job.ranks or job.needs["ranks"],
        "islands": job.founders and len(job.founders),
        "command": command,
        "is_yours": job.token_id == caller.token.id,
        **Pace(**job.pace).describe(is_running=job.state == "running"),
    }
    return JobInfo(**{name: derived[name] if name in derived else getattr(job, name) for name in JobInfo.model_fields})

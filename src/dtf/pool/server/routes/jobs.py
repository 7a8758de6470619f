"""The routes with which submitters queue, list and cancel jobs, and read their logs, metrics and files."""

import time
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any

from anyio.to_thread import run_sync
from fastapi import Query
from sqlalchemy import case, func, or_, select
from sqlalchemy.orm import Session

from dtf.dashboard.curves import CurveQueryParams, Curves, RunProgress, read_curves
from dtf.dashboard.downloads import DownloadRequest, Downloads, Files, Listing, StoredFile, Ticket, list_files
from dtf.dashboard.protocol import LogPage, Ordering
from dtf.dashboard.settings import command_text
from dtf.log import get_logger
from dtf.pool.protocol.base import ACTIVE, LONGEST_WAIT_S
from dtf.pool.protocol.jobs import Cancellation, JobInfo, MetricsPage, NewJob, Record
from dtf.pool.server import accounts, logs, metrics
from dtf.pool.server.access import Caller, CurrentCaller, router_for
from dtf.pool.server.blobs import Blobs
from dtf.pool.server.dispatch import QUEUE_UPDATED
from dtf.pool.server.tables import Job, Metric
from dtf.pool.trees import Bundle, merge_trees
from dtf.rpc.http_server import ApiError

#: The limit on one token's jobs that have not ended.
MOST_JOBS = 1000
_PAGE_BYTES = 8 << 20
_PAGE_ROWS = 1000

Cursor = Annotated[int, Query(ge=0, le=1 << 53, description="The last page's cursor.")]
Wait = Annotated[float, Query(ge=0, le=LONGEST_WAIT_S, description="Seconds to wait for news.")]

router = router_for("submitter")
log = get_logger()


@router.post("/jobs")
async def submit(caller: CurrentCaller, new: NewJob) -> JobInfo:
    """Queue a job whose trees have been uploaded."""
    room, token = caller.room, caller.token
    with caller.server.transaction() as db:
        if (job := db.scalar(select(Job).where(Job.token_id == token.id, Job.key == new.key))) is None:
            if jobs_left(caller, db) < 1:
                raise ApiError(409, f"This token has {MOST_JOBS} jobs that have not ended. Wait, or cancel some.")
            size, installs = room.blobs.describe(new.work.code)
            size += sum(room.blobs.describe(data.tree)[0] for data in new.work.data)
            job = Job(**new.model_dump(), id=accounts.new_id(db, Job), room_id=room.id, token_id=token.id)
            job.user, job.login = accounts.member_name(token.name, new.user), new.user
            job.input_bytes, job.installs, job.outputs, job.submitted = size, installs, [], time.time()
            db.add(job)
            log.info("%s: %s submits job %s.", room.name, job.user, job.id)
    room.needs_update = True
    return _describe(caller, job)


@router.get("/jobs")
async def list_jobs(
    caller: CurrentCaller,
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
        "duration": Job.active_s + case((Job.state == "running", time.time() - Job.served), else_=0 * Job.started),
    }
    if sort not in keys:
        kind, _, name = sort.partition(":")
        values = func.json_each(Job.pace, "$.metrics") if kind == "metric" else func.json_each(Job.settings)
        entries = values.table_valued("key", "value")
        keys[sort] = select(entries.c.value).where(entries.c.key == name).correlate(Job).scalar_subquery()
    with caller.server.transaction() as db:
        query = select(Job).where(Job.room_id == caller.room.id)
        if active:
            query = query.where(Job.state.in_(ACTIVE))
        query = query.where(Job.number < _find_job(caller, db, before).number) if before else query
        searched = Job.name, Job.id, Job.user, Job.state
        for word in search.split():
            query = query.where(or_(*(column.icontains(word, autoescape=True) for column in searched)))
        query = query.order_by((keys[sort].desc() if descending else keys[sort]).nulls_last(), Job.number.desc())
        return [_describe(caller, job) for job in db.scalars(query.limit(limit).offset(offset))]


@router.get("/jobs/{job_id}")
async def get_job(caller: CurrentCaller, job_id: str, wait: Wait = 0) -> JobInfo:
    """One job. With `wait`, an unfinished job is described when something changes, or after that time."""
    with caller.server.transaction() as db:
        job = _find_job(caller, db, job_id)
        command = command_text(job.work["launch"]["command"])
    is_unseen = job.state == "queued" and job.id not in caller.room.reasons
    if job.state in ACTIVE and await caller.wait(QUEUE_UPDATED if is_unseen else job.id, time.monotonic() + wait):
        return await get_job(caller, job_id)
    return _describe(caller, job, command)


@router.post("/jobs/{job_id}/cancel")
async def cancel(caller: CurrentCaller, job_id: str, cancellation: Cancellation | None = None) -> JobInfo:
    """Cancel a job. A running job saves first. Only the token that submitted the job may cancel it."""
    cancellation = cancellation or Cancellation()
    by = accounts.member_name(caller.token.name, cancellation.user or "someone with the shared token")
    reason = " ".join((cancellation.reason or "").split()) or None
    with caller.server.transaction() as db:
        job = _find_job(caller, db, job_id)
        if job.token_id != caller.token.id:
            raise ApiError(403, f"{job.user} submitted that job with another token, and only that one can cancel it.")
        caller.room.cancel(db, job, by, reason, time.time())
    return _describe(caller, job)


@router.get("/jobs/{job_id}/logs")
async def get_logs(
    caller: CurrentCaller,
    job_id: str,
    after: Cursor = 0,
    wait: Wait = 0,
    source: Annotated[str, Query(pattern=r"^(rank-[0-9]{1,6})?$", description="Only that rank's lines.")] = "",
    tail: Annotated[bool, Query(description="Only about the last 128 KiB.")] = False,
) -> LogPage:
    """A page of the job's log."""
    with caller.server.transaction() as db:
        job = _find_job(caller, db, job_id)
        page = logs.read(db.connection(), job.number, after, source, tail=tail)
    if not page.text and job.state in ACTIVE and await caller.wait(job.id, time.monotonic() + wait):
        return await get_logs(caller, job_id, after, 0, source, tail)
    page.ended = job.state not in ACTIVE and not page.more
    return page


@router.get("/jobs/{job_id}/metrics")
async def get_metrics(caller: CurrentCaller, job_id: str, after: Cursor = 0, wait: Wait = 0) -> MetricsPage:
    """A page of the job's metrics, in the order they came. A repeated step replaces itself and all later ones."""
    with caller.server.transaction() as db:
        job = _find_job(caller, db, job_id)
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


@router.get("/jobs/{job_id}/curves")
async def get_curves(caller: CurrentCaller, job_id: str, query: CurveQueryParams) -> Curves:
    """The curves of a job's metrics, thinned so that every peak stays."""
    with caller.server.transaction() as db:
        job = _find_job(caller, db, job_id)
    run = query.run if query.run in job.runs or not job.runs else [*job.runs][-1]

    def read() -> Curves:
        with caller.server.engine.begin() as db:
            return read_curves(metrics.table(db, job.number, run), query, sorted(job.runs), run)

    return await run_sync(read)


@router.get("/jobs/{job_id}/files")
async def get_files(caller: CurrentCaller, job_id: str) -> Listing:
    """List the files that the job wrote, as they were last uploaded."""
    return list_files(await _files(caller, job_id))


@router.post("/jobs/{job_id}/downloads")
async def offer_download(caller: CurrentCaller, job_id: str, choice: DownloadRequest) -> Ticket:
    """Get a link that downloads one of the job's files, or all as a zip archive, and works once."""
    downloads: Downloads = caller.request.app.state.downloads
    return downloads.offer(f"job-{job_id}", await _files(caller, job_id), choice, caller.check_again)


def jobs_left(caller: Caller, db: Session) -> int:
    """How many more jobs the caller's token may queue now."""
    owners = db.scalars(select(Job.token_id).where(Job.room_id == caller.room.id, Job.state.in_(ACTIVE))).all()
    return MOST_JOBS - owners.count(caller.token.id)


def _find_job(caller: Caller, db: Session, job_id: str) -> Job:
    """The job with that id in the caller's room, or a 404."""
    job = db.scalar(select(Job).where(Job.id == job_id))
    if job is None or job.room_id != caller.room.id:
        raise ApiError(404, f"The room {caller.room.name} has no job with that id. `dtf jobs` lists those that it has.")
    return job


def _describe(caller: Caller, job: Job, command: str | None = None) -> JobInfo:
    attempt_s = time.time() - job.served if job.state == "running" and job.served else 0
    derived: dict[str, Any] = {
        "took_s": job.active_s + attempt_s if job.started else None,
        "reason": caller.room.reasons.get(job.id) if job.state in ACTIVE else None,
        "ranks": job.ranks or job.needs["ranks"],
        "islands": job.founders and len(job.founders),
        "command": command,
        "is_yours": job.token_id == caller.token.id,
        **RunProgress(**job.pace).describe(is_running=job.state == "running", started=job.served),
    }
    return JobInfo(**{name: derived[name] if name in derived else getattr(job, name) for name in JobInfo.model_fields})


async def _files(caller: Caller, job_id: str) -> Files:
    with caller.server.transaction() as db:
        outputs, blobs = _find_job(caller, db, job_id).outputs, caller.room.blobs
    if outputs is None:
        raise ApiError(410, "The job ended too long ago: the server has deleted its files.")

    def find() -> Files:
        files = {}
        for bundle, names in merge_trees(blobs.tree(name) if name else None for name in outputs):
            start = 0
            for path, size, _ in bundle.files:
                if path in names:
                    files[names[path]] = StoredFile(size, partial(_read, blobs, bundle, start, size))
                start += size
        return files

    return await run_sync(find)


def _read(blobs: Blobs, bundle: Bundle, start: int, size: int) -> Iterator[bytes]:
    """Read one file of a bundle. It is either a part of one chunk, or all of several."""
    for chunk in bundle.chunks:
        blobs.use(chunk)
        with blobs.path(chunk).open("rb") as file:
            file.seek(start)
            yield file.read(size)

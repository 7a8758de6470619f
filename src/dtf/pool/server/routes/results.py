"""What a page shows of a job: its curves and its files."""

from collections.abc import Iterator
from functools import partial

from anyio.to_thread import run_sync

from dtf.pool.dashboard.curves import Asked, Curves, trace
from dtf.pool.dashboard.downloads import Choice, Downloads, Files, Listing, Stored, Ticket, list_files
from dtf.pool.refusal import Refusal
from dtf.pool.server import metrics
from dtf.pool.server.blobs import Blobs
from dtf.pool.server.guard import Caller, Member, guarded
from dtf.pool.server.routes.jobs import find_job
from dtf.pool.trees import Bundle, gather

router = guarded("submitter")


@router.get("/jobs/{job_id}/curves")
async def get_curves(caller: Member, job_id: str, wanted: Asked) -> Curves:
    """Thinned so that every peak stays."""
    with caller.core.transaction() as db:
        job = find_job(caller, db, job_id)
    run = wanted.run if wanted.run in job.runs or not job.runs else [*job.runs][-1]

    def read() -> Curves:
        with caller.core.engine.begin() as db:
            return trace(metrics.table(db, job.number, run), wanted, sorted(job.runs), run)

    return await run_sync(read)


@router.get("/jobs/{job_id}/files")
async def get_files(caller: Member, job_id: str) -> Listing:
    """Those that the job wrote, as they were last uploaded."""
    return list_files(await _files(caller, job_id))


@router.post("/jobs/{job_id}/downloads")
async def offer_download(caller: Member, job_id: str, choice: Choice) -> Ticket:
    downloads: Downloads = caller.request.app.state.downloads
    return downloads.offer(f"job-{job_id}", await _files(caller, job_id), choice, caller.check_again)


async def _files(caller: Caller, job_id: str) -> Files:
    with caller.core.transaction() as db:
        outputs, blobs = find_job(caller, db, job_id).outputs, caller.room.blobs
    if outputs is None:
        raise Refusal(410, "The job ended too long ago: the server has deleted its files.")

    def find() -> Files:
        files = {}
        for bundle, names in gather(blobs.tree(name) if name else None for name in outputs):
            start = 0
            for path, size, _ in bundle.files:
                if path in names:
                    files[names[path]] = Stored(size, partial(_read, blobs, bundle, start, size))
                start += size
        return files

    return await run_sync(find)


def _read(blobs: Blobs, bundle: Bundle, start: int, size: int) -> Iterator[bytes]:
    """A file is a part of one chunk, or all of several."""
    for chunk in bundle.chunks:
        blobs.use(chunk)
        with blobs.path(chunk).open("rb") as file:
            file.seek(start)
            yield file.read(size)

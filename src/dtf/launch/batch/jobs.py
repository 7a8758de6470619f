"""The jobs that `dtf submit` has made: a JSON record of each, and what has become of it."""

import json
import os
import re
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from dtf.errors import DtfError, UsageError
from dtf.files import write_whole
from dtf.launch.batch.base import ACTIVE, FAREWELL, Scheduler, Status
from dtf.launch.batch.schedulers import find_scheduler
from dtf.log import get_logger

FORMAT = 1
#: Schedulers are shared, so questions come ever more slowly, down to one in this time.
SLOWEST_POLL_S = 15.0
#: How long a scheduler may fail to answer before waiting is given up.
_OUTAGE_S = 600.0

_NEW = Status("queued")

log = get_logger()


@dataclass(frozen=True)
class JobRecord:
    """What dtf stores about a submitted batch job."""

    id: str
    scheduler: str
    name: str
    nodes: int
    #: Seconds since 1970.
    submitted: float
    log: str
    run_dir: str | None
    cluster: str | None = None
    #: Kept once the job has ended.
    status: Status = _NEW
    #: Under PBS, the file that holds its environment until it has ended.
    environment: str | None = None

    @staticmethod
    def from_json(fields: Mapping[str, Any]) -> "JobRecord":
        """The record of which `asdict` has made `fields`."""
        return JobRecord(**{**fields, "status": Status(**fields["status"])})

    def save(self) -> None:
        """Write the record to `records_folder()`, or warn if that fails."""
        # Ids alone are not unique: clusters share home directories, and start counting again.
        path = records_folder() / f"{int(self.submitted)}-{self.id}.json"
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(path, lambda draft: draft.write_text(json.dumps({"format": FORMAT, **asdict(self)})))
        except OSError as error:
            log.warning("Cannot keep a record of job %s for `dtf jobs`: %s. Set XDG_STATE_HOME.", self.id, error)

    def remove_environment(self) -> None:
        """Delete the file of a job that will not start again. A job that ends by itself has done so."""
        if self.environment:
            with suppress(OSError):
                Path(self.environment).unlink()

    def client(self) -> Scheduler:
        """The scheduler that the job was submitted to."""
        scheduler = find_scheduler(self.scheduler, os.environ)
        assert scheduler is not None
        scheduler.cluster = self.cluster
        return scheduler


def records() -> list[JobRecord]:
    """Every stored record, oldest first."""
    found = []
    for path in records_folder().glob("*.json"):
        try:
            fields = json.loads(path.read_text())
            if fields.pop("format") != FORMAT:
                raise ValueError("it is from a newer dtf")
            found.append(JobRecord.from_json(fields))
        except (OSError, ValueError, KeyError, TypeError) as error:
            log.warning("Passing over %s: %s.", path, error)
    return sorted(found, key=lambda record: record.submitted)


def find(job_id: str) -> JobRecord:
    """The newest record with this job id."""
    for record in reversed(records()):
        if job_id in (record.id, record.id.partition(".")[0]):
            return record
    raise UsageError(f"`dtf submit` has made no job {job_id!r}. `dtf jobs` lists those that it has.")


def refresh(jobs: Sequence[JobRecord]) -> list[JobRecord]:
    """Ask the scheduler for the current status of `jobs`, which must share a scheduler and a cluster."""
    active = [job for job in jobs if job.status.state in (*ACTIVE, "unknown")]
    answers = active[0].client().statuses([job.id for job in active]) if active else {}
    fresh = {job: replace(job, status=_with_log(answers.get(job.id), job)) for job in active}
    for before, after in fresh.items():
        if after.status != before.status and after.status.state not in ACTIVE:
            after.save()
            if after.status.state != "unknown":
                after.remove_environment()
    return [fresh.get(job, job) for job in jobs]


def watch(job: JobRecord, *, follow: bool = False) -> Iterator[JobRecord | bytes]:
    """Yield the job whenever its status changes, until it ends. With `follow`, also yield its log in chunks."""
    pause_s, due, heard, offset, status = 0.25, 0.0, time.monotonic(), 0, None
    while True:
        if time.monotonic() >= due:
            try:
                (job,), heard = refresh([job]), time.monotonic()
            except DtfError:
                if status is None or time.monotonic() - heard > _OUTAGE_S:
                    raise
            due, pause_s = time.monotonic() + pause_s, min(pause_s * 1.2, SLOWEST_POLL_S)
        with suppress(FileNotFoundError), Path(job.log).open("rb") as file:
            file.seek(offset if follow else max(offset, os.fstat(file.fileno()).st_size - 200))
            while chunk := file.read(1 << 20):
                if FAREWELL.encode() in chunk:
                    due, pause_s = 0.0, 0.25
                if follow:
                    yield chunk
            offset = file.tell()
        if job.status != status:
            status = job.status
            yield job
        if status.state not in ACTIVE:
            return
        time.sleep(0.2)


def _with_log(status: Status | None, job: JobRecord) -> Status:
    """Complete the scheduler's answer with the exit code from the job's log."""
    if status is not None and status.state in ACTIVE:
        return _noting_disk(status, job) if status.state == "running" else status
    code = _exit_code_in(Path(job.log))
    if status is None:
        status = Status("unknown" if code is None else "failed" if code else "done")
    known = (code, status.exit_code, 0 if status.state == "done" else None)
    status = replace(status, exit_code=next((number for number in known if number is not None), None))
    return _noting_disk(status, job) if code is None and status.state == "failed" else status


def _noting_disk(status: Status, job: JobRecord) -> Status:
    """A job whose log cannot be written has no way to say so."""
    with suppress(OSError):
        if (disk := shutil.disk_usage(Path(job.log).parent)).total and not disk.free:
            return _because(status, "the disk that holds its log is full")
    if status.state == "failed" and not Path(job.log).exists():
        return _because(status, "it left no log, so its nodes may lack that folder, or room in it")
    return status


def _because(status: Status, reason: str) -> Status:
    return replace(status, reason=f"{status.reason}; {reason}".removeprefix("; "))


def _exit_code_in(job_log: Path) -> int | None:
    with suppress(OSError), job_log.open("rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - 4096))
        if codes := re.findall(rf"{FAREWELL} (\d+)$".encode(), file.read(), re.MULTILINE):
            return int(codes[-1])
    return None


def records_folder() -> Path:
    """Where the records are, and the environments of PBS jobs."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "dtf/jobs"

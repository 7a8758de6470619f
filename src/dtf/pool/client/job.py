"""A job in a pool, as its submitter sees it."""

import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from dtf import rundir
from dtf.dashboard.protocol import LogPage
from dtf.errors import DtfError, UsageError
from dtf.log import get_logger
from dtf.pool.client import fetching, functions
from dtf.pool.client.submission import user_name
from dtf.pool.connection import Connection
from dtf.pool.protocol.base import ACTIVE, LONGEST_WAIT_S, checked
from dtf.pool.protocol.jobs import Cancellation, JobInfo, MetricsPage

Page = TypeVar("Page", LogPage, MetricsPage)

log = get_logger()


def printable(text: str) -> str:
    """Remove control characters, so that what a lender has written cannot drive the submitter's terminal."""
    return re.sub(r"\x1b\[[0-9;]*[mK]|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]", "", text)


def describe(info: JobInfo) -> str:
    """A job's state in a few words, with its reason or its exit code."""
    detail = f"exit code {info.exit_code}" if info.state == "failed" else info.reason
    if info.state == "cancelled" and info.cancelled_by:
        detail = f"by {info.cancelled_by}: {info.cancel_reason}" if info.cancel_reason else f"by {info.cancelled_by}"
    return f"{info.state} ({printable(detail)})" if detail else info.state


class Job:
    """A job in a pool, as `Pool.submit` and `Pool.job` return it."""

    def __init__(self, connection: Connection, job_id: str) -> None:
        if not re.fullmatch(r"[0-9a-f]{8}", job_id):
            raise UsageError(f"{job_id!r} is not the id of a job in a pool. `dtf jobs` lists them.")
        #: The job's id, which `dtf logs` and the other commands take.
        self.id = job_id
        #: Where `fetch` puts the job's files by default.
        self.default_folder = rundir.RUNS / f"job-{job_id}"
        self._connection, self._path = connection, f"/jobs/{job_id}"

    def __repr__(self) -> str:
        return f"<dtf job {self.id} at {self._connection.server}>"

    def status(self, wait_s: float = 0) -> JobInfo:
        """The job's `state` and `reason`, its progress, `throughput` and `gpu_utilization`, and its `error`.

        With `wait_s`, the server answers about an unfinished job when something changes, or after that time.
        """
        return self._connection.ask(JobInfo, "GET", self._path, wait=min(wait_s, LONGEST_WAIT_S))

    def wait(self, timeout_s: float | None = None, *, follow: bool = False) -> JobInfo:
        """Wait until the job has ended, through any outage of the server. With `follow`, print its log meanwhile."""
        deadline, logged, cursor = time.monotonic() + (1e18 if timeout_s is None else timeout_s), None, 0
        connection = self._connection.patient()
        if timeout_s is not None:
            connection = connection.until(lambda _: time.monotonic() > deadline)
        wait_s = 0.0
        while True:
            if follow:
                page = connection.ask(LogPage, "GET", f"{self._path}/logs", after=cursor, wait=wait_s)
                sys.stdout.write(printable(page.text))
                sys.stdout.flush()
                cursor = page.cursor
            info = connection.ask(JobInfo, "GET", self._path, wait=0 if follow else wait_s)
            if info.state not in ACTIVE and (not follow or page.ended):
                return info
            if info.state in ACTIVE and logged != (logged := re.sub(r"\(\d.*", "", describe(info))) and info.reason:
                log.info("Job %s: %s.", self.id, describe(info))
            if (wait_s := min(LONGEST_WAIT_S, deadline - time.monotonic())) < 0:
                raise TimeoutError(f"Job {self.id} is still {describe(info)} after {timeout_s:g} s.")

    def logs(self, *, follow: bool = False) -> Iterator[str]:
        """Yield the job's output, in pieces. With `follow`, go on until the job ends."""
        for page in self._pages(LogPage, "logs", follow):
            if page.text:
                yield printable(page.text)

    def metrics(self, *, follow: bool = False) -> Iterator[dict[str, Any]]:
        """Yield each step's record, with its `run`.

        With `follow`, go on until the job ends; a repeated step repeats.
        """
        for page in self._pages(MetricsPage, "metrics", follow):
            yield from ({**record.values, "run": record.run} for record in page.records)

    def cancel(self, reason: str | None = None) -> JobInfo:
        """Cancel the job, for a `reason` that the room can read. A running job saves first, so it ends later."""
        cancellation = checked(Cancellation, user=user_name(), reason=reason)
        return self._connection.ask(JobInfo, "POST", f"{self._path}/cancel", cancellation)

    def fetch(self, directory: str | os.PathLike[str] | None = None, *, only: str | None = None) -> list[Path]:
        """Download the files that the job wrote, or those that match `only`. A running job gives its last upload."""
        if (outputs := self.status().outputs) is None:
            raise DtfError(f"Job {self.id} ended too long ago: the server has deleted its files.")
        folder = Path(directory).expanduser() if directory else self.default_folder
        return fetching.fetch(self._connection.patient(), outputs, folder, only)

    def result(self, timeout_s: float | None = None) -> Any:
        """Wait, and return what a submitted function returned on rank 0. It comes as safetensors and JSON."""
        from dtf.rpc import serialization

        if (info := self.wait(timeout_s)).state != "done":
            raise DtfError(f"Job {self.id}: {describe(info)}. {printable(info.error or '')}".strip())
        with tempfile.TemporaryDirectory() as folder:
            found = self.fetch(folder, only=f"{functions.FOLDER}/result")
            try:
                return serialization.unpack(found[0].read_bytes()) if found else None
            except Exception as error:
                raise DtfError(f"The result of job {self.id} cannot be read: {error}") from None

    def _pages(self, kind: type[Page], name: str, follow: bool) -> Iterator[Page]:
        connection, cursor = self._connection.patient() if follow else self._connection, 0
        wait_s = LONGEST_WAIT_S if follow else 0
        while True:
            page = connection.ask(kind, "GET", f"{self._path}/{name}", after=cursor, wait=wait_s)
            yield page
            if page.ended or not (page.more or follow):
                return
            cursor = page.cursor

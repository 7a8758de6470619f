"""Trials as jobs in a pool. A trial's files come home when its job ends, and travel again if it is promoted."""

import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from dtf import rundir
from dtf.log import get_logger
from dtf.pool.client.job import Job, describe, printable
from dtf.pool.client.pool import JobSeries
from dtf.pool.client.sources import Files, all_files
from dtf.pool.client.submission import Submission
from dtf.pool.connection import Refused
from dtf.pool.protocol.base import ACTIVE
from dtf.sweep.runners.base import Ending, JobHandle, Order, Runner
from dtf.sweep.runners.local import OUTPUT
from dtf.sweep.workdir import WORK, Project

#: In a job's directory, it stands for the sweep's.
_SWEEP = f"{rundir.RUNS}/dtf-sweep"
_NOT_FOUND = 404

#: From a trial's order and its run's directory in the job's, to the job.
MakeSubmission = Callable[[Order, str], Submission]


class PoolRunner(Runner):
    """Submits a job for each start of a trial. The pool itself moves a job whose lender is lost."""

    def __init__(self, project: Project, make_submission: MakeSubmission, pool: JobSeries, slots: int) -> None:
        self._project, self._make_submission, self._pool = project, make_submission, pool
        self.place, self.slots = pool.server, slots
        self._reasons: set[str] = set()

    def start(self, orders: Sequence[Order]) -> Iterator[dict[int, JobHandle]]:
        for order in orders:
            submission = self._make_submission(order, f"{_SWEEP}/{order.folder.name}")

            def is_left_out(name: str, order: Order = order) -> bool:
                is_the_sweeps = (self._project.root / name).is_relative_to(order.folder.parent)
                return is_the_sweeps or self._project.is_of_other_run(Path(name), order.command)

            submission.change_files(without=is_left_out, more=_own_files(order.folder))
            yield {order.trial.number: {"id": self._pool.submit_once(submission, order.key).id}}

    def poll(self, running: Sequence[Order]) -> dict[int, Ending]:
        endings, active = {}, {info.id: info for info in self._pool.jobs(1) if info.state in ACTIVE}
        for order in running:
            job = self._job(order)
            if job.id not in active:
                if ending := self._finish(job, order.folder):
                    endings[order.trial.number] = ending
            elif not any(info.state == "running" for info in active.values()):
                self._say_why_waiting(active[job.id].reason)
        return endings

    def leave(self, running: Sequence[Order]) -> bool:
        ids = " ".join(self._job(order).id for order in running)
        get_logger().info("The submitted trials go on. To end them: dtf cancel %s", ids)
        return False

    def _job(self, order: Order) -> Job:
        assert order.trial.job is not None
        return self._pool.job(order.trial.job["id"])

    def _say_why_waiting(self, reason: str | None) -> None:
        if reason and (kind := re.sub(r"\d", "", reason)) not in self._reasons:
            self._reasons.add(kind)
            get_logger().info("No trial is running: %s.", printable(reason))

    def _finish(self, job: Job, folder: Path) -> Ending | None:
        """Fetch the files and the log of a job that has ended."""
        try:
            info = job.status()
        except Refused as refusal:
            if refusal.status != _NOT_FOUND:
                raise
            return Ending("lost", reason="the server has deleted its job")
        if info.state in ACTIVE:
            return None
        if info.outputs is None:
            return Ending("lost", reason="the server has deleted its files")
        fetched = folder / ".fetched"
        folder.mkdir(exist_ok=True)
        for path in job.fetch(fetched):
            name = path.relative_to(fetched).as_posix()
            is_of_run = re.match(rf"{_SWEEP}/({folder.name}(\.\d+)?/.+)", name)
            target = folder.parent / is_of_run[1] if is_of_run else folder / WORK / name
            target.parent.mkdir(parents=True, exist_ok=True)
            path.replace(target)
        shutil.rmtree(fetched, ignore_errors=True)
        with (folder / OUTPUT).open("a", encoding="utf-8", errors="replace") as output:
            output.writelines(job.logs())
        if info.state == "cancelled":
            return Ending("cancelled", reason=f"its job was {describe(info)}")
        return Ending("exited", 0 if info.state == "done" else info.exit_code or 1, printable(info.error or ""))


def _own_files(folder: Path) -> Files:
    """What a trial has written so far, by its paths in the job's directory."""
    files: Files = {}
    for run in filter(Path.is_dir, (folder, *folder.parent.glob(f"{folder.name}.*"))):
        for name, path in all_files(run).items():
            if run == folder and name.startswith(f"{WORK}/"):
                files[name.removeprefix(f"{WORK}/")] = path
            elif name != OUTPUT and not name.startswith(".fetched/"):
                files[f"{_SWEEP}/{run.name}/{name}"] = path
    return files

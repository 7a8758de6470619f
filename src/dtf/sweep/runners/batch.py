"""Trials as job arrays under Slurm or PBS. The sweep's directory must be on a file system that the nodes share."""

import shlex
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path

from dtf.checkpoint.preemption import PendingSignal
from dtf.errors import DtfError
from dtf.launch.batch import environment
from dtf.launch.batch.base import ACTIVE, ArrayTask, BatchRequest, Scheduler, Status
from dtf.launch.batch.jobs import SLOWEST_POLL_S, JobRecord, records_folder, refresh
from dtf.log import get_logger
from dtf.sweep.runners.base import Ending, JobHandle, Order, Runner
from dtf.sweep.runners.local import LaunchWords
from dtf.sweep.workdir import Project

#: In the sweep's directory: the jobs' logs.
_LOGS = "jobs"
#: Slurm's default limit.
_LONGEST_ARRAY = 1000
_QUICKEST_POLL_S = 0.5
#: The reasons for which a job fails through no fault of its own.
_NODE_FAULTS = ("node_fail", "boot_fail", "preempted")

log = get_logger()


class BatchRunner(Runner):
    """Submits the trials that can start together as one array."""

    def __init__(
        self, project: Project, words: LaunchWords, scheduler: Scheduler, request: BatchRequest, slots: int
    ) -> None:
        """`request` says what each trial's job asks for."""
        self._project, self._words, self._scheduler, self._request = project, words, scheduler, request
        self.place, self.slots = scheduler.name, min(slots, _LONGEST_ARRAY)
        self._is_answering = True

    def start(self, orders: Sequence[Order]) -> Iterator[dict[int, JobHandle]]:
        scheduler, logs = self._scheduler, orders[0].folder.parent / _LOGS
        logs.mkdir(exist_ok=True)
        with ExitStack() as undo:
            tasks = []
            for order in orders:
                undo.callback(self._project.collect, order.folder)
                place = self._project.mirror(order.folder, order.command)
                tasks.append(ArrayTask(place, self._words(order.command, order.folder), order.variables))
            request = replace(self._request, directory=logs, tasks=tasks)
            if scheduler.needs_environment_file:
                file = environment.save(scheduler.env, records_folder() / "environments")
                undo.callback(file.unlink)
                request = replace(request, environment=file, keeps_environment=True)
            with _uninterrupted():
                array_id = scheduler.submit(scheduler.write_script(request))
                undo.pop_all()
                self.pause_s = _QUICKEST_POLL_S
                yield {order.trial.number: self._note(request, array_id, at, order) for at, order in enumerate(orders)}
        log.info("Submitted job %s, for %d trial(s).", array_id, len(orders))

    def _note(self, request: BatchRequest, array_id: str, index: int, order: Order) -> JobHandle:
        """Record one trial's job, for `dtf jobs`, `dtf logs` and `dtf cancel` too."""
        job_id = self._scheduler.task_id(array_id, index) if request.is_array else array_id
        name, job_log, cluster = f"{request.name}/{order.trial.name}", request.log(job_id), self._scheduler.cluster
        record = JobRecord(
            job_id, self.place, name, request.nodes, time.time(), str(job_log), str(order.folder), cluster
        )
        record.save()
        return {"record": asdict(record), "environment": request.environment and str(request.environment)}

    def poll(self, running: Sequence[Order]) -> dict[int, Ending]:
        self.pause_s = min(self.pause_s * 1.1, SLOWEST_POLL_S)
        jobs = {order.trial.number: order.trial.job or {} for order in running}
        try:
            records = refresh([JobRecord.from_json(job["record"]) for job in jobs.values()])
        except DtfError as error:
            if self._is_answering:
                log.warning("The scheduler does not answer, and the sweep waits for it. %s", error)
            self._is_answering = False
            return {}
        self._is_answering, endings = True, {}
        for order, record in zip(running, records, strict=True):
            if record.status.state not in ACTIVE:
                self._project.collect(order.folder)
                endings[order.trial.number] = _ending(record.status, f"dtf logs {shlex.quote(record.id)}")
        in_use = {job["environment"] for number, job in jobs.items() if number not in endings}
        for file in {jobs[number]["environment"] for number in endings} - in_use - {None}:
            Path(file).unlink(missing_ok=True)
        return endings

    def leave(self, running: Sequence[Order]) -> bool:
        ids = [order.trial.job["record"]["id"] for order in running if order.trial.job]
        log.info("The submitted trials go on. To end them: %s", shlex.join(["dtf", "cancel", *ids]))
        return False


def _ending(status: Status, advice: str) -> Ending:
    if status.state == "cancelled":
        return Ending("cancelled", reason="its job was cancelled")
    if status.state == "unknown" or status.reason.startswith(_NODE_FAULTS):
        return Ending("lost", reason=status.reason or "the scheduler has forgotten its job")
    if status.state == "timeout":  # With no checkpoint it would start from the beginning, and get no further.
        return Ending("lost", reason="its job reached the time limit")
    code = 0 if status.state == "done" else status.exit_code or 1
    return Ending.with_code(code, f"{status.reason or f'exit code {code}'}; {advice}")


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold back signals, so that no job is submitted and then left unrecorded."""
    pending = PendingSignal()
    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.default_int_handler:
                stack.callback(signal.signal, number, signal.signal(number, pending.receive))
        yield
    if pending.signal:
        raise KeyboardInterrupt

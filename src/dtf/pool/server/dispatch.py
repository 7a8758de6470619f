"""Carries out, for one room, what `attempts` and `scheduler` decide."""

import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session, sessionmaker

from dtf.log import get_logger
from dtf.pool.protocol.base import ACTIVE, MOST_ISLANDS
from dtf.pool.protocol.workers import Ending, ShareRequest
from dtf.pool.server import attempts, logs, scheduler
from dtf.pool.server.blobs import Blobs
from dtf.pool.server.islands import Islands
from dtf.pool.server.notifier import Notifier
from dtf.pool.server.placement import Placer, RunningTask, request_of, running_tasks
from dtf.pool.server.registry import WorkerRegistry
from dtf.pool.server.rounds import Rounds
from dtf.pool.server.tables import Job, Room, Round, Task, open_tasks

#: The topic that is notified after each update of the queue.
QUEUE_UPDATED = "queue updated"
_STORE_WORKERS_EVERY_S = 60

log = get_logger()


@dataclass
class OpenRequest:
    """The last `ShareRequest` of a job's attempt, and the ids of the tasks that have answered it."""

    request: ShareRequest
    answered: set[str] = field(default_factory=set)


class Dispatcher:
    """One room's live state. It starts the room's jobs, concludes their attempts, and wakes those who wait on them."""

    def __init__(
        self, room_id: int, name: str, blobs: Blobs, registry: WorkerRegistry, sessions: sessionmaker[Session]
    ) -> None:
        self.id, self.name, self.blobs, self.registry = room_id, name, blobs, registry
        #: Its topics are mostly the ids of jobs and workers.
        self.notifier = Notifier()
        #: By job id, why the job waits or what it is doing.
        self.reasons: dict[str, str] = {}
        self.needs_update = True
        self._listeners: object = None
        self._stored_workers: object = None
        self._placer = Placer(room_id, registry)
        self._sessions = sessions
        #: By job number, the rounds of each running job that has any.
        self.rounds: dict[int, Rounds] = {}
        #: By job number. They are not stored, as the first machine repeats its request until all have answered.
        self.share_requests: dict[int, OpenRequest] = {}

    @property
    def round_bytes(self) -> int:
        """The disk that the blobs of all rounds take."""
        return sum(rounds.held_bytes for rounds in self.rounds.values())

    def update(self) -> None:
        """Conclude the attempts that are over, and start what can start."""
        try:
            with self._sessions.begin() as db:
                self._update_queue(db, time.time())
        finally:
            self.sync_rounds()

    def sync_rounds(self) -> None:
        """Open, close and prune rounds to match the database."""
        root = self.blobs.folder / "rounds"
        with self._sessions.begin() as db:
            query = select(Job).where(Job.room_id == self.id, Job.state == "running", Job.founders.is_not(None))
            jobs = db.scalars(query).all()
            folders = {job.number: root / f"{job.id}-{job.attempts}" for job in jobs}
            for number in [number for number, rounds in self.rounds.items() if rounds.folder != folders.get(number)]:
                self.rounds.pop(number).end()
            for stale in {*root.glob("*")} - {*folders.values()}:
                shutil.rmtree(stale, ignore_errors=True)
            for job in jobs:
                if job.number not in self.rounds:
                    self.rounds[job.number] = Rounds(db, job, folders[job.number], self.notifier)
                self.rounds[job.number].update(self._islands(db, job))
        for rounds in self.rounds.values():
            rounds.close_if_due()
            rounds.prune(is_crowded=self.blobs.is_crowded_by(self.round_bytes))
            self.notifier.notify(rounds.topic)

    def _update_workers(self, db: Session, now: float) -> None:
        registry = self.registry
        for worker in registry.mark_lost(time.monotonic()):
            silence_s = now - worker.last_heard
            log.warning("%s: %s is lost. It was last heard %.0f s ago.", self.name, worker.report.name, silence_s)
        registry.forget_silent(time.monotonic())
        if self._listeners != registry.listeners:
            self._listeners = dict(registry.listeners)
            self.notifier.notify(*registry.listeners)
        summary = {
            worker.id: worker.is_lost or now // _STORE_WORKERS_EVERY_S  # A lost worker's row does not change.
            for worker in registry.listed
        }
        if self._stored_workers != summary:
            db.execute(update(Room).where(Room.id == self.id).values(workers=registry.to_json()))
            self._stored_workers = summary

    def _update_queue(self, db: Session, now: float) -> None:
        self.needs_update = False
        self._update_workers(db, now)
        running, waiting, reasons = running_tasks(db, self.id), {}, {}
        requests: dict[int, scheduler.JobRequest] = {}
        # These jobs cannot start yet. They are planned for, so that no later job takes the devices that they will need.
        stopping: dict[int, scheduler.JobRequest] = {}
        # Most jobs just train, and rows are ten times cheaper to read than objects.
        connected = {worker.id for worker in self.registry.connected}
        eventful = {task.job_number for task in running if task.stage == "ended" or task.worker_id not in connected}
        eventful |= self.rounds.keys() & {task.job_number for task in running}
        for number in sorted(eventful):
            job = db.get_one(Job, number)
            decision = self._review(db, job, tasks := open_tasks(db, job), now)
            if job.founders and decision.state == "running" and (request := self._request_to_grow(db, job, now)):
                requests[number] = request
            elif decision.state == "running" and self._is_breaking_off(job, tasks):
                stopping[number] = request_of(job, now)
            if decision.state == "stranded":
                waiting[job.number] = job, tasks, decision
            elif decision.state == "running" and decision.why:
                reasons[job.id] = decision.why
        for job in db.scalars(select(Job).where(Job.room_id == self.id, Job.state == "queued")):
            waiting[job.number] = job, [], attempts.Decision("queued")
        running = [task for task in (running_tasks(db, self.id) if eventful else running) if task.stage != "ended"]
        reasons = {task.job_id: reason for task in running if (reason := self._activity(task))} | reasons
        if waiting or requests:
            everything = {number: request_of(job, now) for number, (job, _, _) in waiting.items()} | requests | stopping
            plan = self._placer.plan(db, [everything[number] for number in sorted(everything)], running, now)
            for number, request in requests.items():
                if request.id in plan.starts:
                    self._start(db, db.get_one(Job, number), plan, now)
            have_all_reported = self.registry.have_all_reported(time.monotonic())
            for job, stranded, decision in waiting.values():
                if job.id in plan.starts and stranded:
                    self.conclude(db, job, stranded, attempts.after_loss(str(decision.why), job.losses), now)
                if job.id in plan.starts and job.state == "queued":
                    self._start(db, job, plan, now)
                elif job.state == "running":
                    reasons[job.id] = f"{decision.why}; it moves once it can start elsewhere"
                elif job.id in plan.hopeless and (faults := attempts.paused(job.avoids, now)):
                    reasons[job.id] = f"{'; '.join(why.rstrip('.') for why in faults.values())}; it will be tried again"
                # A job that has run before can wait for another worker as large as the one that it had.
                elif job.id in plan.hopeless and have_all_reported and not _has_run_elsewhere(db, job):
                    error = " ".join(attempts.given_up(job.avoids).values()) + " No other worker can run the job."
                    self.conclude(db, job, [], attempts.Decision("failed", error, 1), now)
                elif job.state == "queued":
                    reasons[job.id] = plan.reasons[job.id]
        self.notifier.notify(QUEUE_UPDATED, *(job_id for job_id, _ in reasons.items() ^ self.reasons.items()))
        self.reasons = reasons

    def statuses(self, tasks: Sequence[Task]) -> list[attempts.TaskStatus]:
        """The state of each task, with whether its worker has fallen silent."""
        found, now = [], time.monotonic()
        for task in tasks:
            ending = Ending(**task.ending) if task.ending else None
            is_silent = self.registry.is_silent(task.worker_id, now)
            found.append(attempts.TaskStatus(task.worker_name, task.stage, ending, is_silent))
        return found

    def _islands(self, db: Session, job: Job) -> Islands:
        tasks = open_tasks(db, job)
        return Islands(tasks, self.statuses(tasks), self.rounds[job.number].open_round)

    def _is_breaking_off(self, job: Job, tasks: Sequence[Task]) -> bool:
        """Whether the job is about to go back to the queue, unless a worker that was lost just now returns."""
        statuses = self.statuses(tasks)
        for index, (task, status) in enumerate(zip(tasks, statuses, strict=True)):
            worker = self.registry.find(task.worker_id)
            if worker and worker.is_lost and not status.is_silent and not status.ending:
                statuses[index] = replace(status, ending=Ending(how="lost"))
        if not job.founders:
            return attempts.is_breaking_off(statuses, job.is_cancelled)
        islands = Islands(tasks, statuses, self.rounds[job.number].open_round)
        return not islands.goes_on and attempts.is_breaking_off(islands.statuses, job.is_cancelled)

    def drop_worker(self, db: Session, worker_id: str, ending: Ending, now: float) -> None:
        """Take a worker off the list, and end its tasks."""
        self.registry.forget(worker_id)
        self.needs_update = True
        for task in db.scalars(select(Task).where(Task.worker_id == worker_id, Task.is_open)).all():
            if task.stage != "ended":
                self.end(db, task, ending, now)

    def end(self, db: Session, task: Task, ending: Ending, now: float) -> None:
        """Record that a task has ended. If its worker was at fault, the job avoids that worker."""
        task.stage, task.ending, task.ended = "ended", ending.model_dump(), now
        if ending.how == "unfit" or ending.is_transient:
            job, why = task.job, f"{task.worker_name}: {ending.text}"
            before, has_saved = job.avoids.get(task.worker_id), job.output_bytes > 0
            entry = attempts.avoidance(before, why, ending, has_saved=has_saved, now=now)
            job.avoids = {**job.avoids, task.worker_id: entry}
        self.wake(db, task.job)

    def cancel(self, db: Session, job: Job, by: str, reason: str | None, now: float) -> None:
        """Cancel a queued job at once, or tell a running job to save and stop. The first request is on record."""
        if job.state not in ACTIVE or job.is_cancelled:
            return
        job.is_cancelled, job.cancelled_by, job.cancel_reason = True, by, reason
        self._note(db, job, f"Cancelled by {by}: {reason.rstrip('.')}." if reason else f"Cancelled by {by}.")
        if job.state == "queued":
            self.conclude(db, job, [], attempts.Decision("cancelled"), now)
        self.wake(db, job)

    def wake(self, db: Session, job: Job) -> None:
        """Schedule an update, and wake the long polls of the job's workers, whose orders may have changed."""
        self.needs_update = True
        self.notifier.notify(*(task.worker_id for task in open_tasks(db, job)))

    def conclude(self, db: Session, job: Job, tasks: Sequence[Task], decision: attempts.Decision, now: float) -> None:
        """Close the attempt's tasks, and either end the job or put it back in the queue."""
        assert decision.state != "stranded"
        if tasks:  # A lost worker's task stays open until the job can move, which may take days.
            is_lost = all(task.ending is None or task.ending["how"] == "lost" for task in tasks)
            until = max(task.heard or task.started for task in tasks) if is_lost else now
            job.active_s += until - (job.served or until)
        for task in tasks:
            task.is_open, task.ended = False, task.ended or now
        self.share_requests.pop(job.number, None)
        if job.founders:
            db.execute(delete(Round).where(Round.job_number == job.number))
        job.state, job.exit_code = decision.state, decision.exit_code
        if decision.is_loss:
            job.losses += 1
        if decision.state == "queued":
            job.add_restart(now, str(decision.why))
            self._note(db, job, f"The job goes back to the queue ({str(decision.why).rstrip('.')}).")
        else:
            job.ended, job.error = now, decision.why
            if decision.state != "cancelled":  # It finished before it could be stopped.
                job.cancelled_by = job.cancel_reason = None
            log.info("%s: job %s has ended: %s.", self.name, job.id, job.state)
        self.notifier.notify(job.id, *(task.worker_id for task in tasks))

    def _review(self, db: Session, job: Job, tasks: Sequence[Task], now: float) -> attempts.Decision:
        statuses = self.statuses(tasks)
        islands = Islands(tasks, statuses, self.rounds[job.number].open_round) if job.founders else None
        goes_on = islands is not None and islands.goes_on
        for task, status in zip(tasks, statuses, strict=True):
            # Where other islands train on, it is not the server that has been cut off.
            if attempts.blocks_the_others(status, statuses) or (goes_on and status.is_silent and not status.ending):
                self.end(db, task, Ending(how="lost"), now)
        if islands:
            decision = islands.decide(job.is_cancelled, job.losses)
        else:
            decision = attempts.decide(statuses, job.is_cancelled, job.losses)
        if decision.state not in ("running", "stranded"):
            self.conclude(db, job, tasks, decision, now)
        return decision

    def _request_to_grow(self, db: Session, job: Job, now: float) -> scheduler.JobRequest | None:
        """A request for the devices that a running elastic job could still add. Also updates its ranks."""
        islands = self._islands(db, job)
        present = [island for island in islands.all.values() if island.trouble is None]
        if islands.is_elastic and (training := [island for island in islands.members if island.trouble is None]):
            job.ranks = sum(island.seat.ranks for island in training)
            job.workers = [task.worker_name for island in training for task in island.tasks]
        ranks = islands.vacancies(job.needs["ranks"] or sum(ranks for _, _, ranks in job.founders or ()))
        if ranks < 1 or job.is_cancelled or len(present) >= MOST_ISLANDS:
            return None
        request = request_of(job, now)
        memory = request.needs.memory if request.needs.ranks else 0
        needs = request.needs.model_copy(update={"ranks": ranks, "fewest": 1, "memory": memory})
        avoids = request.avoids | islands.barred_workers(job.covered)
        return replace(request, needs=needs, avoids=avoids, was_interrupted=False)

    def _activity(self, task: RunningTask) -> str | None:
        worker = self.registry.find(task.worker_id)
        if worker and worker.is_lost:
            return f"no word from {worker.report.name}"
        if worker and (doing := next((report.doing for report in worker.report.tasks if report.id == task.id), None)):
            return f"{worker.report.name} is {doing}"
        return "it is saving, to be cancelled" if task.is_cancelled else None

    def _start(self, db: Session, job: Job, plan: scheduler.Plan, now: float) -> None:
        if job.state == "running":
            for tasks in self._placer.make_tasks(db, job, plan, len(open_tasks(db, job)), now):
                self._note(db, job, f"{tasks[0].worker_name} starts from the last checkpoint, to join.")
        else:
            self._note(db, job, self._placer.start(db, job, plan, now))
        self.notifier.notify(job.id, *plan.starts[job.id])

    def _note(self, db: Session, job: Job, text: str) -> None:
        logs.note(db.connection(), job.number, text)
        log.info("%s: job %s: %s", self.name, job.id, repr(text)[1:-1][:300])


def _has_run_elsewhere(db: Session, job: Job) -> bool:
    """Whether some attempt had none of the workers that have given the job up. An attempt's tasks start together."""
    tasks = db.execute(select(Task.started, Task.worker_id).where(Task.job_number == job.number)).all()
    unfit = attempts.given_up(job.avoids)
    return bool({started for started, _ in tasks} - {started for started, worker in tasks if worker in unfit})

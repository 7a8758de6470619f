"""One room at work: it carries out what `attempts` and `queue` decide."""

import secrets
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from dtf.log import get_logger
from dtf.pool.protocol import Ending, Needs
from dtf.pool.server import attempts, queue
from dtf.pool.server.bells import Bells
from dtf.pool.server.blobs import Blobs
from dtf.pool.server.presence import Presence
from dtf.pool.server.tables import Job, Log, Task

ACTIVE = ("queued", "running")
#: The bell that rings when the queue has been looked at.
LOOKED = "looked"

log = get_logger()
_needs = lru_cache(1024)(lambda items: Needs(**dict(items)))


class Dispatcher:
    def __init__(self, room_id: int, name: str, blobs: Blobs, presence: Presence) -> None:
        self.id, self.name, self.blobs, self.presence = room_id, name, blobs, presence
        #: By the id of a job or a worker.
        self.bells = Bells()
        self.reasons: dict[str, str] = {}
        self.has_news = True
        self._first: str | None = None
        self._listeners: object = None

    def look(self, db: Session, clock_s: float, now: float) -> None:
        """Conclude the attempts that are over, and start what can start."""
        self.has_news = False
        self.presence.forget_the_silent(clock_s)
        if self._listeners != self.presence.listeners:
            self._listeners = dict(self.presence.listeners)
            self.bells.ring(*self.presence.listeners)
        jobs = db.scalars(select(Job).where(Job.room_id == self.id, Job.state.in_(ACTIVE))).all()
        by_job: dict[int, list[Task]] = {}
        for task in db.scalars(select(Task).where(Task.is_open).join(Job).where(Job.room_id == self.id)):
            by_job.setdefault(task.job_number, []).append(task)
        reasons, waiting = {}, {}
        for job in sorted(jobs, key=lambda it: it.number):
            tasks = sorted(by_job.get(job.number, ()), key=lambda it: it.node)
            verdict = self._review(db, job, tasks, clock_s, now) if tasks else attempts.Verdict("queued")
            if verdict.state in ("queued", "stranded"):
                waiting[job.id] = job, tasks * (verdict.state == "stranded"), verdict
            elif verdict.state == "running" and (reason := verdict.why or self._doing(job, tasks)):
                reasons[job.id] = reason
        if waiting:
            running = [task for tasks in by_job.values() for task in tasks if task.is_open and not task.ending]
            plan = self._plan(db, [job for job, _, _ in waiting.values()], running, now)
            have_all_reported = self.presence.have_all_reported(clock_s)
            for job, stranded, verdict in waiting.values():
                if job.id in plan.starts and stranded:
                    self.conclude(db, job, stranded, attempts.after_loss(str(verdict.why), job.losses), now)
                if job.id in plan.starts and job.state == "queued":
                    self._start(db, job, plan.starts[job.id], now)
                elif job.state == "running":
                    reasons[job.id] = f"{verdict.why}; it moves once it can start elsewhere"
                # One that has run before can wait for a worker as large as that one.
                elif job.id in plan.hopeless and job.attempts <= len(job.avoids) and have_all_reported:
                    error = " ".join(job.avoids.values()) + " No other worker can run the job."
                    self.conclude(db, job, [], attempts.Verdict("failed", error, 1), now)
                elif job.state == "queued":
                    reasons[job.id] = plan.reasons[job.id]
        self.bells.ring(LOOKED, *(job.id for job in jobs if reasons.get(job.id) != self.reasons.get(job.id)))
        self.reasons = reasons

    def parts(self, tasks: Sequence[Task], clock_s: float) -> list[attempts.Part]:
        return [
            attempts.Part(
                task.worker_name,
                task.stage,
                Ending(**task.ending) if task.ending else None,
                self.presence.is_silent(task.worker_id, clock_s),
            )
            for task in tasks
        ]

    def end(self, db: Session, task: Task, ending: Ending, now: float) -> None:
        task.stage, task.ending, task.ended = "ended", ending.model_dump(), now
        if ending.how == "unfit":
            task.job.avoids = {**task.job.avoids, task.worker_id: f"{task.worker_name}: {ending.text}"}
        self.wake(db, task.job)

    def cancel(self, db: Session, job: Job, now: float) -> None:
        if job.state == "queued":
            self.conclude(db, job, [], attempts.Verdict("cancelled"), now)
        elif job.state == "running":
            job.is_cancelled = True
        self.wake(db, job)

    def wake(self, db: Session, job: Job) -> None:
        """The job's workers may have new orders."""
        self.has_news = True
        self.bells.ring(*(task.worker_id for task in open_tasks(db, job)))

    def conclude(self, db: Session, job: Job, tasks: Sequence[Task], verdict: attempts.Verdict, now: float) -> None:
        assert verdict.state != "stranded"
        for task in tasks:
            task.is_open, task.ended = False, task.ended or now
        job.state, job.exit_code, job.losses = verdict.state, verdict.exit_code, job.losses + verdict.is_loss
        if verdict.state == "queued":
            self._note(db, job, f"The job goes back to the queue ({str(verdict.why).rstrip('.')}).")
        else:
            job.ended, job.error = now, verdict.why
            log.info("%s: job %s is %s.", self.name, job.id, job.state)
        self.bells.ring(job.id, *(task.worker_id for task in tasks))

    def _review(self, db: Session, job: Job, tasks: Sequence[Task], clock_s: float, now: float) -> attempts.Verdict:
        parts = self.parts(tasks, clock_s)
        for task, part in zip(tasks, parts, strict=True):
            if attempts.blocks_the_others(part, parts):
                self.end(db, task, Ending(how="lost"), now)
        verdict = attempts.judge(parts, job.is_cancelled, job.losses)
        if verdict.state not in ("running", "stranded"):
            self.conclude(db, job, tasks, verdict, now)
        return verdict

    def _doing(self, job: Job, tasks: Sequence[Task]) -> str | None:
        for task in tasks:
            worker = self.presence.workers.get(task.worker_id)
            for said in worker.report.tasks if worker and not task.ending else ():
                if said.id == task.id and said.doing:
                    return f"{task.worker_name} is {said.doing}"
        return "it is saving, to be cancelled" if job.is_cancelled else None

    def _plan(self, db: Session, jobs: Sequence[Job], running: Sequence[Task], now: float) -> queue.Plan:
        held: dict[str, frozenset[str]] = {}
        turns = queue.Turns(Counter(), first=self._first)
        for task in running:
            held[task.worker_id] = held.get(task.worker_id, frozenset()).union(task.devices)
            turns.held[task.job.token_id, task.job.user] += len(task.devices)
        machines = [
            queue.Machine(
                it.id,
                it.report.kind,
                it.report.build,
                it.report.devices,
                held.get(it.id, frozenset()),
                self.presence.neighbours(it),
                it.report.disk,
                it.report.installs,
            )
            for it in self.presence.workers.values()
            if not it.report.leaving
        ]
        wishes = [
            queue.Wish(
                job.id,
                (job.token_id, job.user),
                _needs(tuple(job.needs.items())),
                job.input_bytes + job.output_bytes,
                job.installs,
                frozenset(job.avoids),
            )
            for job in jobs
        ]
        if len({wish.submitter for wish in wishes}) > 1:
            last = select(Job.token_id, Job.user, func.max(Job.served)).group_by(Job.token_id, Job.user)
            rows = db.execute(last.where(Job.token_id.in_({job.token_id for job in jobs})))
            turns.served = {(token, user): served or 0.0 for token, user, served in rows}
        plan = queue.plan(machines, wishes, turns, now)
        self._first = plan.first
        return plan

    def _start(self, db: Session, job: Job, seats: queue.Seats, now: float) -> None:
        restore, secret = job.outputs[0] if job.outputs else None, secrets.token_hex(16)
        workers = [self.presence.workers[worker_id] for worker_id in seats]
        for node, worker in enumerate(workers):
            task = Task(id=secrets.token_hex(8), job=job, node=node, restore=restore, secret=secret, started=now)
            task.worker_id, task.worker_name, task.token_id = worker.id, worker.report.name, worker.token_id
            task.devices, task.host = seats[worker.id], str(it.host) if (it := worker.report.address) else None
            db.add(task)
        job.state, job.attempts, job.started, job.served = "running", job.attempts + 1, job.started or now, now
        job.ranks, job.workers = sum(map(len, seats.values())), [worker.report.name for worker in workers]
        job.outputs = [restore, *[None] * (len(workers) - 1)]
        kind = workers[0].report.kind.upper()
        self._note(db, job, f"Starting {job.ranks} {kind} rank(s) on {', '.join(job.workers)}.")
        self.bells.ring(job.id, *seats)

    def _note(self, db: Session, job: Job, text: str) -> None:
        db.add(Log(job_number=job.number, text=f"dtf pool: {text}\n"))
        log.info("%s: job %s: %s", self.name, job.id, text.encode("unicode_escape").decode()[:300])


def open_tasks(db: Session, job: Job) -> list[Task]:
    tasks = db.scalars(select(Task).where(Task.job_number == job.number))
    return sorted((task for task in tasks if task.is_open), key=lambda task: task.node)

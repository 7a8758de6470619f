"""One room at work: it carries out what `attempts` and `queue` decide."""

import secrets
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from sqlalchemy import bindparam, delete, func, select
from sqlalchemy.orm import Session, sessionmaker

from dtf.log import get_logger
from dtf.pool.protocol.base import MOST_ISLANDS
from dtf.pool.protocol.jobs import Needs
from dtf.pool.protocol.workers import Ending
from dtf.pool.server import attempts, logs, queue
from dtf.pool.server.bells import Bells
from dtf.pool.server.blobs import Blobs
from dtf.pool.server.islands import Islands, seat_of
from dtf.pool.server.presence import Presence
from dtf.pool.server.room_rounds import RoomRounds
from dtf.pool.server.tables import Job, Round, Task

#: The bell that rings when the queue has been looked at.
LOOKED = "looked"
_TASKS_OF = select(Task).where(Task.job_number == bindparam("job"))

log = get_logger()
_needs = lru_cache(1024)(lambda items: Needs(**dict(items)))


class _Running(NamedTuple):
    """An open task, and its job."""

    id: str
    stage: str
    worker_id: str
    devices: list[str]
    job_number: int
    job_id: str
    token_id: str
    user: str
    is_cancelled: bool


class Dispatcher:
    def __init__(
        self, room_id: int, name: str, blobs: Blobs, presence: Presence, sessions: sessionmaker[Session]
    ) -> None:
        self.id, self.name, self.blobs, self.presence = room_id, name, blobs, presence
        #: By the id of a job or a worker.
        self.bells = Bells()
        self.reasons: dict[str, str] = {}
        self.has_news = True
        self._first: str | None = None
        self._served: dict[queue.Submitter, float] | None = None
        self._listeners: object = None
        self.rounds = RoomRounds(room_id, blobs, self.bells, sessions)

    def look(self, db: Session, clock_s: float, now: float) -> None:
        """Conclude the attempts that are over, and start what can start."""
        self.has_news = False
        self.presence.forget_the_silent(clock_s)
        if self._listeners != self.presence.listeners:
            self._listeners = dict(self.presence.listeners)
            self.bells.ring(*self.presence.listeners)
        running, waiting, reasons = self._running(db), {}, {}
        wishes: dict[int, queue.Wish] = {}
        # Most jobs just train, and rows are ten times cheaper to read than objects.
        eventful = {it.job_number for it in running if it.stage == "ended" or it.worker_id not in self.presence.workers}
        eventful |= self.rounds.keys() & {it.job_number for it in running}
        for number in sorted(eventful):
            job = db.get_one(Job, number)
            verdict = self._review(db, job, tasks := open_tasks(db, job), clock_s, now)
            if job.founders and verdict.state == "running" and (wish := self._wish_for_more(db, job)):
                wishes[number] = wish
            if verdict.state == "stranded":
                waiting[job.number] = job, tasks, verdict
            elif verdict.state == "running" and verdict.why:
                reasons[job.id] = verdict.why
        for job in db.scalars(select(Job).where(Job.room_id == self.id, Job.state == "queued")):
            waiting[job.number] = job, [], attempts.Verdict("queued")
        running = [it for it in (self._running(db) if eventful else running) if it.stage != "ended"]
        reasons = {it.job_id: reason for it in running if (reason := self._doing(it))} | reasons
        if waiting or wishes:
            everything = wishes | {number: _wish(job) for number, (job, _, _) in waiting.items()}
            plan = self._plan(db, [everything[number] for number in sorted(everything)], running, now)
            for number, wish in wishes.items():
                if wish.id in plan.starts:
                    self._add(db, db.get_one(Job, number), plan, now)
            have_all_reported = self.presence.have_all_reported(clock_s)
            for job, stranded, verdict in waiting.values():
                if job.id in plan.starts and stranded:
                    self.conclude(db, job, stranded, attempts.after_loss(str(verdict.why), job.losses), now)
                if job.id in plan.starts and job.state == "queued":
                    self._start(db, job, plan, now)
                elif job.state == "running":
                    reasons[job.id] = f"{verdict.why}; it moves once it can start elsewhere"
                # One that has run before can wait for a worker as large as that one.
                elif job.id in plan.hopeless and job.attempts <= len(job.avoids) and have_all_reported:
                    error = " ".join(job.avoids.values()) + " No other worker can run the job."
                    self.conclude(db, job, [], attempts.Verdict("failed", error, 1), now)
                elif job.state == "queued":
                    reasons[job.id] = plan.reasons[job.id]
        self.bells.ring(LOOKED, *(job_id for job_id, _ in reasons.items() ^ self.reasons.items()))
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

    def islands(self, db: Session, job: Job) -> Islands:
        tasks = open_tasks(db, job)
        return Islands(tasks, self.parts(tasks, time.monotonic()), self.rounds[job.number].ledger)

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
        if job.founders:
            db.execute(delete(Round).where(Round.job_number == job.number))
        job.state, job.exit_code, job.losses = verdict.state, verdict.exit_code, job.losses + verdict.is_loss
        if verdict.state == "queued":
            self._note(db, job, f"The job goes back to the queue ({str(verdict.why).rstrip('.')}).")
        else:
            job.ended, job.error = now, verdict.why
            log.info("%s: job %s is %s.", self.name, job.id, job.state)
        self.bells.ring(job.id, *(task.worker_id for task in tasks))

    def _review(self, db: Session, job: Job, tasks: Sequence[Task], clock_s: float, now: float) -> attempts.Verdict:
        parts = self.parts(tasks, clock_s)
        islands = Islands(tasks, parts, self.rounds[job.number].ledger) if job.founders else None
        goes_on = islands is not None and islands.goes_on
        for task, part in zip(tasks, parts, strict=True):
            # Where other islands train on, it is not the server that has been cut off.
            if attempts.blocks_the_others(part, parts) or (goes_on and part.is_silent and not part.ending):
                self.end(db, task, Ending(how="lost"), now)
        verdict = (
            islands.judge(job.is_cancelled, job.losses)
            if islands
            else attempts.judge(parts, job.is_cancelled, job.losses)
        )
        if verdict.state not in ("running", "stranded"):
            self.conclude(db, job, tasks, verdict, now)
        return verdict

    def _wish_for_more(self, db: Session, job: Job) -> queue.Wish | None:
        islands = self.islands(db, job)
        present = [island for island in islands.all.values() if island.trouble is None]
        if islands.is_elastic and (training := [island for island in islands.members if island.trouble is None]):
            job.ranks = sum(island.seat.ranks for island in training)
            job.workers = [task.worker_name for island in training for task in island.tasks]
        ranks = islands.vacancies(job.needs["ranks"] or sum(ranks for _, _, ranks in job.founders or ()))
        if ranks < 1 or job.is_cancelled or len(present) >= MOST_ISLANDS:
            return None
        wish = _wish(job)
        needs = wish.needs.model_copy(
            update={"ranks": ranks, "fewest": 1} | ({} if wish.needs.ranks else {"memory": 0})
        )
        return replace(wish, needs=needs, avoids=wish.avoids | islands.shunned(job.covered))

    def _running(self, db: Session) -> list[_Running]:
        columns = Task.id, Task.stage, Task.worker_id, Task.devices, Task.job_number
        query = select(*columns, Job.id, Job.token_id, Job.user, Job.is_cancelled).join(Job)
        rows = db.execute(query.where(Job.room_id == self.id, Job.state == "running", Task.is_open))
        return [_Running(*row) for row in rows]

    def _doing(self, task: _Running) -> str | None:
        worker = self.presence.workers.get(task.worker_id)
        if worker and (doing := next((it.doing for it in worker.report.tasks if it.id == task.id), None)):
            return f"{worker.report.name} is {doing}"
        return "it is saving, to be cancelled" if task.is_cancelled else None

    def _plan(self, db: Session, wishes: Sequence[queue.Wish], running: Sequence[_Running], now: float) -> queue.Plan:
        held: dict[str, frozenset[str]] = {}
        turns = queue.Turns(Counter(), first=self._first)
        for task in running:
            held[task.worker_id] = held.get(task.worker_id, frozenset()).union(task.devices)
            turns.held[task.token_id, task.user] += len(task.devices)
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
        if self._served is None:
            last = select(Job.token_id, Job.user, func.max(Job.served)).where(Job.room_id == self.id)
            rows = db.execute(last.group_by(Job.token_id, Job.user))
            self._served = {(token, user): served or 0.0 for token, user, served in rows}
        turns.served = self._served
        plan = queue.plan(machines, wishes, turns, now)
        self._first = plan.first
        return plan

    def _start(self, db: Session, job: Job, plan: queue.Plan, now: float) -> None:
        job.state, job.attempts, job.started, job.served = "running", job.attempts + 1, job.started or now, now
        job.covered, restore = 0, job.outputs[0] if job.outputs else None
        islands = self._make_tasks(db, job, plan, 0, now)
        tasks = [task for island in islands for task in island]
        job.founders = [list(seat_of(island)) for island in islands] if job.id in plan.islands else None
        job.ranks, job.workers = sum(len(task.devices) for task in tasks), [task.worker_name for task in tasks]
        job.outputs = [restore, *[None] * (len(tasks) - 1)]
        kinds = sorted({self.presence.workers[task.worker_id].report.kind for task in tasks}, reverse=True)
        if kinds == ["gpu"]:  # Or it would crawl on, unnoticed, once the last GPU has left.
            job.needs = {**job.needs, "device": "gpu"}
        how = f", in {len(islands)} island(s) that rounds join" * bool(job.founders)
        what = " and ".join(kind.upper() for kind in kinds)
        self._note(db, job, f"Starting {job.ranks} {what} rank(s) on {', '.join(job.workers)}{how}.")

    def _add(self, db: Session, job: Job, plan: queue.Plan, now: float) -> None:
        for tasks in self._make_tasks(db, job, plan, len(open_tasks(db, job)), now):
            self._note(db, job, f"{tasks[0].worker_name} starts from the last checkpoint, to join.")

    def _make_tasks(self, db: Session, job: Job, plan: queue.Plan, node: int, now: float) -> list[list[Task]]:
        seats, made = plan.starts[job.id], list[list[Task]]()
        for workers in plan.islands.get(job.id, [list(seats)]):
            island, secret = node if job.id in plan.islands else None, secrets.token_hex(16)
            made.append([])
            for worker in map(self.presence.workers.__getitem__, workers):
                task = Task(id=secrets.token_hex(8), job=job, node=node, island=island, secret=secret, started=now)
                task.restore, task.covered = job.outputs[0] if job.outputs else None, job.covered
                task.worker_id, task.worker_name, task.token_id = worker.id, worker.report.name, worker.token_id
                task.devices, task.host = seats[worker.id], str(it.host) if (it := worker.report.address) else None
                task.device_kind = worker.report.kind
                db.add(task)
                made[-1].append(task)
                node += 1
        self.bells.ring(job.id, *seats)
        return made

    def _note(self, db: Session, job: Job, text: str) -> None:
        logs.note(db, job.number, text)
        log.info("%s: job %s: %s", self.name, job.id, repr(text)[1:-1][:300])


def open_tasks(db: Session, job: Job) -> list[Task]:
    tasks = db.scalars(_TASKS_OF, {"job": job.number})
    return sorted((task for task in tasks if task.is_open), key=lambda task: task.node)


def _wish(job: Job) -> queue.Wish:
    needs = job.needs | {"fewest": 1} if job.is_elastic and job.needs["ranks"] else job.needs
    size = job.input_bytes + job.output_bytes
    return queue.Wish(
        job.id, (job.token_id, job.user), _needs(tuple(needs.items())), size, job.installs, frozenset(job.avoids)
    )

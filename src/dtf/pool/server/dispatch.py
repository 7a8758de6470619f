"""One room at work: it carries out what `attempts` and `queue` decide."""

import time
from collections.abc import Sequence
from dataclasses import replace

from sqlalchemy import delete, select
from sqlalchemy.orm import Session, sessionmaker

from dtf.log import get_logger
from dtf.pool.protocol.base import MOST_ISLANDS
from dtf.pool.protocol.workers import Ending
from dtf.pool.server import attempts, logs, queue
from dtf.pool.server.bells import Bells
from dtf.pool.server.blobs import Blobs
from dtf.pool.server.islands import Islands
from dtf.pool.server.presence import Presence
from dtf.pool.server.room_rounds import RoomRounds
from dtf.pool.server.seating import Running, Seating, running_tasks, wish_of
from dtf.pool.server.tables import Job, Round, Task, open_tasks

#: The bell that rings when the queue has been looked at.
LOOKED = "looked"

log = get_logger()


class Dispatcher:
    def __init__(
        self, room_id: int, name: str, blobs: Blobs, presence: Presence, sessions: sessionmaker[Session]
    ) -> None:
        self.id, self.name, self.blobs, self.presence = room_id, name, blobs, presence
        #: By the id of a job or a worker.
        self.bells = Bells()
        self.reasons: dict[str, str] = {}
        self.has_news = True
        self._listeners: object = None
        self._seating = Seating(room_id, presence)
        self.rounds = RoomRounds(room_id, blobs, self.bells, sessions)

    def look(self, db: Session, clock_s: float, now: float) -> None:
        """Conclude the attempts that are over, and start what can start."""
        self.has_news = False
        self.presence.forget_the_silent(clock_s)
        if self._listeners != self.presence.listeners:
            self._listeners = dict(self.presence.listeners)
            self.bells.ring(*self.presence.listeners)
        running, waiting, reasons = running_tasks(db, self.id), {}, {}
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
        running = [it for it in (running_tasks(db, self.id) if eventful else running) if it.stage != "ended"]
        reasons = {it.job_id: reason for it in running if (reason := self._doing(it))} | reasons
        if waiting or wishes:
            everything = wishes | {number: wish_of(job) for number, (job, _, _) in waiting.items()}
            plan = self._seating.plan(db, [everything[number] for number in sorted(everything)], running, now)
            for number, wish in wishes.items():
                if wish.id in plan.starts:
                    self._start(db, db.get_one(Job, number), plan, now)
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
            log.info("%s: job %s has ended: %s.", self.name, job.id, job.state)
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
        wish = wish_of(job)
        needs = wish.needs.model_copy(
            update={"ranks": ranks, "fewest": 1} | ({} if wish.needs.ranks else {"memory": 0})
        )
        return replace(wish, needs=needs, avoids=wish.avoids | islands.shunned(job.covered))

    def _doing(self, task: Running) -> str | None:
        worker = self.presence.workers.get(task.worker_id)
        if worker and (doing := next((it.doing for it in worker.report.tasks if it.id == task.id), None)):
            return f"{worker.report.name} is {doing}"
        return "it is saving, to be cancelled" if task.is_cancelled else None

    def _start(self, db: Session, job: Job, plan: queue.Plan, now: float) -> None:
        start = self._seating.add_islands if job.state == "running" else self._seating.start
        for text in start(db, job, plan, now):
            self._note(db, job, text)
        self.bells.ring(job.id, *plan.starts[job.id])

    def _note(self, db: Session, job: Job, text: str) -> None:
        logs.note(db, job.number, text)
        log.info("%s: job %s: %s", self.name, job.id, repr(text)[1:-1][:300])

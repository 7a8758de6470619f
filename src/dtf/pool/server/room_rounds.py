"""The rounds of a room's jobs, kept in step with what the database says of their tasks."""

import shutil
from collections.abc import Callable
from functools import partial

from sqlalchemy import select
from sqlalchemy.orm import Session, sessionmaker

from dtf.pool.server import logs
from dtf.pool.server.bells import Bells
from dtf.pool.server.blobs import Blobs
from dtf.pool.server.islands import Islands
from dtf.pool.server.rounds import Reader, Rounds
from dtf.pool.server.tables import Job


class RoomRounds(dict[int, Rounds]):
    """By the number of each running job that has any."""

    def __init__(self, room_id: int, blobs: Blobs, bells: Bells, sessions: sessionmaker[Session]) -> None:
        self._room_id, self._blobs, self._bells, self._sessions = room_id, blobs, bells, sessions
        self._folder = blobs.folder / "rounds"
        self._has_looked = False

    @property
    def held_bytes(self) -> int:
        return sum(rounds.held_bytes for rounds in self.values())

    def look(self, islands_of: Callable[[Session, Job], Islands]) -> None:
        """After every change to the room's tasks has been stored."""
        with self._sessions.begin() as db:
            query = select(Job).where(Job.room_id == self._room_id, Job.state == "running", Job.founders.is_not(None))
            jobs = {job.number: job for job in db.scalars(query)}
            folders = {number: self._folder / f"{job.id}-{job.attempts}" for number, job in jobs.items()}
            for number in [number for number, it in self.items() if it.folder != folders.get(number)]:
                self.pop(number).discard()
            for left in () if self._has_looked else {*self._folder.glob("*")} - {*folders.values()}:
                shutil.rmtree(left, ignore_errors=True)
            self._has_looked = True
            for number, job in jobs.items():
                if number not in self:
                    self[number] = Rounds(db, job, folders[number], self._bells, partial(self._tell, number, job.id))
                _learn(self[number], islands_of(db, job))
        for rounds in self.values():
            rounds.close_if_due()
            rounds.prune(is_crowded=self._blobs.is_crowded_by(self.held_bytes))
            self._bells.ring(rounds.bell)

    def _tell(self, job_number: int, job_id: str, text: str) -> None:
        with self._sessions.begin() as db:
            logs.note(db, job_number, text)
        self._bells.ring(job_id)


def _learn(rounds: Rounds, islands: Islands) -> None:
    rounds.may_be_empty = not (islands.has_failed or islands.has_finished)
    rounds.lost = {number: island.trouble for number, island in islands.all.items() if island.is_lost}
    rounds.readers = {
        number: rounds.readers.get(number) or Reader(island.seat, island.tasks[0].worker_id, island.tasks[0].covered)
        for number, island in islands.all.items()
        if not island.is_lost
    }

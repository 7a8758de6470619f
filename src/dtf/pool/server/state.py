"""The server's state, and the work that it does between requests.

Every change to the database is made on the event loop's thread, in a transaction that awaits nothing. So there are no
locks, and a request is answered only once its change is on disk.
"""

import asyncio
import time
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import select
from sqlalchemy.orm import Session, sessionmaker

from dtf.log import get_logger
from dtf.pool.server.blobs import Blobs
from dtf.pool.server.dispatch import Dispatcher
from dtf.pool.server.presence import Presence
from dtf.pool.server.tables import Room, Token, open_database

_LOOK_EVERY_S = 2.0
#: A room that takes long to look at is looked at more rarely, so that requests get the rest of the time.
_LOOKING_SHARE = 0.1

log = get_logger()


@dataclass(frozen=True)
class Settings:
    home: Path
    #: The address for invitations, and the fingerprint for tokens.
    url: str
    fingerprint: str
    keep_days: float
    room_quota_bytes: int
    worker_timeout_s: float


class Core:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.engine = open_database(settings.home)
        self._sessions = sessionmaker(self.engine, expire_on_commit=False)
        self.rooms: dict[int, Dispatcher] = {}
        #: Those that have been used since the last change to any, by hash.
        self.tokens: dict[str, Token] = {}
        self.is_closing = False
        with self.transaction() as db:
            for room in db.scalars(select(Room)):
                self._open(room)
        for opened in self.rooms.values():
            opened.rounds.look(opened.islands)

    def transaction(self) -> AbstractContextManager[Session]:
        return self._sessions.begin()

    def add_room(self, db: Session, name: str) -> Room:
        db.add(room := Room(name=name, created_at=time.time()))
        db.flush()
        self._open(room)
        return room

    def _open(self, room: Room) -> None:
        blobs = Blobs(self.settings.home / "rooms" / str(room.id), self.settings.room_quota_bytes)
        presence = Presence(self.settings.worker_timeout_s, time.monotonic())
        self.rooms[room.id] = Dispatcher(room.id, room.name, blobs, presence, self._sessions)

    def look_again(self) -> None:
        """After a change to a token, and when the server is closing. Each long poll checks both."""
        self.tokens.clear()
        for room in self.rooms.values():
            room.bells.ring_all()

    async def dispatch(self) -> None:
        looked_at: dict[int, float] = {}
        while True:
            busy_s = 0.0
            for room in list(self.rooms.values()):
                began = time.monotonic()
                if room.has_news or began - looked_at[room.id] > _LOOK_EVERY_S:
                    try:
                        with ExitStack() as stack:
                            stack.callback(room.rounds.look, room.islands)
                            room.look(stack.enter_context(self.transaction()), began, time.time())
                    except Exception:  # As on a full disk. Nothing has changed, and the next look tries again.
                        log.exception("The queue of %s could not be brought up to date.", room.name)
                    looked_at[room.id] = time.monotonic()
                    busy_s += looked_at[room.id] - began
                    await asyncio.sleep(0)
            await asyncio.sleep(max(0.02, min(busy_s / _LOOKING_SHARE, _LOOK_EVERY_S)))

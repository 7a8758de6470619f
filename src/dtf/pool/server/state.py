"""The server's state, and the work that it does between requests.

Every change to the database is made on the event loop's thread, in a transaction that awaits nothing. So there are no
locks, and a request is answered only once its change is on disk.
"""

import asyncio
import secrets
import time
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import select
from sqlalchemy.orm import Session, sessionmaker

from dtf.log import get_logger
from dtf.pool.server.blobs import Blobs
from dtf.pool.server.dispatch import Dispatcher
from dtf.pool.server.registry import WorkerRegistry
from dtf.pool.server.tables import Room, Token, open_database

_UPDATE_EVERY_S = 2.0
#: Scheduling takes about this share of the time at most, so that requests get the rest.
_SCHEDULING_SHARE = 0.1

log = get_logger()


@dataclass(frozen=True)
class Settings:
    """The server's data directory and limits."""

    data_dir: Path
    #: The address for invitations, and the fingerprint for tokens.
    url: str
    fingerprint: str
    keep_days: float
    room_quota_bytes: int
    worker_timeout_s: float


class ServerState:
    """The server's database and its rooms."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.engine = open_database(settings.data_dir)
        self._sessions = sessionmaker(self.engine, expire_on_commit=False)
        #: Opens a session that commits when its block ends. Nothing may be awaited inside that block.
        self.transaction = self._sessions.begin
        self.rooms: dict[int, Dispatcher] = {}
        #: A cache of tokens by hash, which any change to a token clears.
        self.tokens: dict[str, Token] = {}
        self.is_closing = False
        with self.transaction() as db:
            for room in db.scalars(select(Room)):
                self._open(room)
        for opened in self.rooms.values():
            opened.sync_rounds()

    def add_room(self, db: Session, name: str) -> Room:
        """Make a room in the database, and start scheduling it."""
        # SQLite would reuse a deleted room's id, and the new room would get what a backup has in that room's folder.
        db.add(room := Room(id=secrets.randbits(48), name=name, created_at=time.time()))
        db.flush()
        self._open(room)
        return room

    def _open(self, room: Room) -> None:
        blobs = Blobs(self.settings.data_dir / "rooms" / str(room.id), self.settings.room_quota_bytes)
        registry = WorkerRegistry(self.settings.worker_timeout_s, time.monotonic())
        registry.restore(room.workers, time.monotonic())
        self.rooms[room.id] = Dispatcher(room.id, room.name, blobs, registry, self._sessions)

    def wake_long_polls(self) -> None:
        """Wake every long poll, to check its token again and whether the server is closing."""
        self.tokens.clear()
        for room in self.rooms.values():
            room.notifier.notify_all()

    async def dispatch(self) -> None:
        """The scheduling loop: update each room when something has changed in it, and every two seconds anyway."""
        updated_at: dict[int, float] = {}
        while True:
            busy_s = 0.0
            for room in list(self.rooms.values()):
                began = time.monotonic()
                if room.needs_update or began - updated_at[room.id] > _UPDATE_EVERY_S:
                    try:
                        room.update()
                    except Exception:  # As on a full disk. Nothing has changed, and the next update tries again.
                        log.exception("The queue of %s could not be brought up to date.", room.name)
                    updated_at[room.id] = time.monotonic()
                    busy_s += updated_at[room.id] - began
                    await asyncio.sleep(0)
            await asyncio.sleep(max(0.02, min(busy_s / _SCHEDULING_SHARE, _UPDATE_EVERY_S)))

"""Garbage collection of old files, and backups."""

import asyncio
import fcntl
import os
import shutil
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from anyio.to_thread import run_sync
from sqlalchemy import delete, or_, select, update

from dtf.errors import DtfError, UsageError
from dtf.files import write_whole
from dtf.log import get_logger
from dtf.pool.data_dir import ADMIN_TOKEN, make_data_dir, write_secret
from dtf.pool.server import tables, tls
from dtf.pool.server.state import ServerState
from dtf.pool.server.tables import Job, Log
from dtf.units import format_size

_EVERY_S = 900
#: In the data directory: the folders of deleted rooms, until their files are gone.
_DELETED = "deleted"

log = get_logger()


async def keep_collecting(server: ServerState) -> None:
    """Run `collect` every 15 minutes, for ever."""
    while True:
        try:
            await collect(server, time.time())
        except BlockingIOError:
            log.info("A backup is being made, so nothing is collected now.")
        except Exception:
            log.exception("Old files could not be collected.")
        await asyncio.sleep(_EVERY_S)


async def collect(server: ServerState, now: float) -> None:
    """Delete the files and logs of jobs that ended long ago, and unused blobs. The jobs' rows and metrics stay."""
    with _maintenance_lock(server.settings.data_dir, fcntl.LOCK_NB):
        with server.transaction() as db:
            is_old = Job.ended < now - server.settings.keep_days * 86400
            old = db.scalars(select(Job.number).where(is_old, Job.outputs.is_not(None))).all()
        for number in old:
            with server.transaction() as db:
                db.execute(update(Job).where(Job.number == number).values(outputs=None))
                db.execute(delete(Log).where(Log.job_number == number))
            await asyncio.sleep(0)
        for room in list(server.rooms.values()):
            wanted = await run_sync(_wanted_trees, server, room.id)
            if freed := await run_sync(room.blobs.collect, wanted, now):
                log.info("%s: collected %s.", room.name, format_size(freed))
    await run_sync(remove_deleted, server)


def delete_room(server: ServerState, room_id: int) -> None:
    """Delete a room, and leave its files to `remove_deleted`. Raises BlockingIOError during a backup or collection."""
    deleted = server.settings.data_dir / _DELETED
    with _maintenance_lock(server.settings.data_dir, fcntl.LOCK_NB):
        with server.transaction() as db:
            tables.delete_room(db, room_id)
        server.wake_long_polls()
        room = server.rooms.pop(room_id)
        for rounds in room.rounds.values():
            rounds.end()
        deleted.mkdir(exist_ok=True)
        room.blobs.folder.rename(deleted / str(room_id))


def remove_deleted(server: ServerState) -> None:
    """Remove the files of deleted rooms."""
    for folder in server.settings.data_dir.glob(f"{_DELETED}/*"):
        shutil.rmtree(folder, ignore_errors=True)


def _wanted_trees(server: ServerState, room_id: int) -> set[str]:
    trees: set[str] = set()
    with server.transaction() as db:
        is_kept = Job.room_id == room_id, or_(Job.ended.is_(None), Job.outputs.is_not(None))
        for work, outputs in db.execute(select(Job.work, Job.outputs).where(*is_kept)).yield_per(200):
            trees.update([work["code"]], (data["tree"] for data in work["data"]), filter(None, outputs or ()))
        trees.update(filter(None, db.scalars(select(tables.Task.restore).where(tables.Task.is_open))))
    return trees


def back_up(data_dir: Path, target: Path) -> None:
    """Make `target` a data directory as of one moment, while the server runs or not. Blobs that it has are kept."""
    if not (data_dir / tables.NAME).exists():
        raise UsageError(f"{data_dir} holds no pool. Name the server's folder with --data.")
    if target.resolve().is_relative_to(data_dir.resolve()):
        raise UsageError(f"{target} is inside the server's own folder. Name one on another disk.")
    try:
        make_data_dir(target, "server")
        with _maintenance_lock(data_dir), (target / "server.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            write_whole(target / tables.NAME, lambda database: _copy(data_dir, target, database))
    except BlockingIOError:
        raise UsageError(f"A server is using {target}. Back up to another folder.") from None
    except (OSError, sqlite3.Error) as error:
        raise DtfError(f"The backup failed: {error}. An earlier one in {target} is still whole.") from None


def _copy(data_dir: Path, target: Path, database: Path) -> None:
    # The database first, so that every blob that it names is there to copy. It takes its place last.
    with closing(sqlite3.connect(data_dir / tables.NAME)) as source, closing(sqlite3.connect(database)) as copy:
        source.backup(copy)
    for pattern in ("rooms/*/blobs/*/*", "rooms/*/trees/*"):
        for path in data_dir.glob(pattern):
            if not (copied := target / path.relative_to(data_dir)).exists():
                copied.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, partial := target / "partial")
                partial.replace(copied)
    for name in (ADMIN_TOKEN, tls.NAME):
        with suppress(FileNotFoundError):
            write_secret(target / name, (data_dir / name).read_bytes())
    os.sync()
    for suffix in ("-wal", "-shm"):  # Of a server that once ran there.
        (target / f"{tables.NAME}{suffix}").unlink(missing_ok=True)


@contextmanager
def _maintenance_lock(data_dir: Path, flags: int = 0) -> Iterator[None]:
    """Hold the lock that keeps a collection and a backup from running together."""
    with (data_dir / "upkeep.lock").open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX | flags)
        yield

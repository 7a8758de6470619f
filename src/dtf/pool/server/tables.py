"""What the server stores. A change here needs a step in migrations/."""

import sqlite3
from pathlib import Path
from typing import Any, ClassVar

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from pydantic_core import from_json, to_json
from sqlalchemy import (
    JSON,
    URL,
    Connection,
    Double,
    Engine,
    ForeignKey,
    Index,
    String,
    create_engine,
    delete,
    event,
    select,
)
from sqlalchemy.exc import DatabaseError
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, relationship

from dtf.dashboard.protocol import Role
from dtf.errors import DtfError
from dtf.pool.protocol.base import JobState, Stage
from dtf.pool.protocol.base import Kind as DeviceKind
from dtf.wan.protocol import Kind

NAME = "pool.sqlite"
_JSON = JSON(none_as_null=True)


class Base(DeclarativeBase):
    """The base of all tables, with the column type for each Python type."""

    type_annotation_map: ClassVar[dict[Any, Any]] = {
        float: Double,  # SQLAlchemy 2.0 would take Float.
        dict[str, Any]: _JSON,
        list[str]: _JSON,
        list[str | None]: _JSON,
        list[Any]: _JSON,
        Kind: String,
        DeviceKind: String,
        Role: String,
        JobState: String,
        Stage: String,
    }


class Room(Base):
    """A group of lenders and submitters, with its own queue and files."""

    __tablename__ = "rooms"

    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(unique=True)
    created_at: Mapped[float]
    #: From `WorkerRegistry.to_json`, so that a lost worker is still listed after a restart.
    workers: Mapped[list[Any]] = mapped_column(default=list)


class Token(Base):
    """A member's token. Only the hash of its secret is stored."""

    __tablename__ = "tokens"

    id: Mapped[str] = mapped_column(primary_key=True)
    hash: Mapped[str] = mapped_column(unique=True)
    role: Mapped[Role]
    room_id: Mapped[int | None] = mapped_column(ForeignKey("rooms.id"))
    name: Mapped[str]
    created_at: Mapped[float]
    expires_at: Mapped[float | None]
    revoked_at: Mapped[float | None]


class Job(Base):
    """A submitted job. `number` is its key in the database, and `id` is what users see."""

    __tablename__ = "jobs"
    __table_args__ = (
        Index("jobs_by_room", "room_id", "number"),
        Index("jobs_by_state", "room_id", "state"),
        Index("jobs_by_key", "token_id", "key", unique=True),
    )

    number: Mapped[int] = mapped_column(primary_key=True)
    id: Mapped[str] = mapped_column(unique=True)
    room_id: Mapped[int] = mapped_column(ForeignKey("rooms.id"))
    token_id: Mapped[str] = mapped_column(ForeignKey("tokens.id"))
    key: Mapped[str]
    name: Mapped[str]
    #: The name that members see, and the one that the submitter's machine gave. Users of one token take turns by that.
    user: Mapped[str]
    login: Mapped[str]
    needs: Mapped[dict[str, Any]]
    work: Mapped[dict[str, Any]] = mapped_column(deferred=True)
    #: Whether it has a requirements.txt.
    installs: Mapped[bool]
    input_bytes: Mapped[int]
    output_bytes: Mapped[int] = mapped_column(default=0)
    outputs: Mapped[list[str | None] | None]

    state: Mapped[JobState] = mapped_column(default="queued")
    is_cancelled: Mapped[bool] = mapped_column(default=False)
    cancelled_by: Mapped[str | None]
    cancel_reason: Mapped[str | None]
    attempts: Mapped[int] = mapped_column(default=0)
    #: Attempts in a row that were lost with nothing saved.
    losses: Mapped[int] = mapped_column(default=0)
    #: By worker, why it cannot run the job: a text, or after a transient fault `why`, `faults` and `until`.
    avoids: Mapped[dict[str, Any]] = mapped_column(default=dict)
    exit_code: Mapped[int | None]
    error: Mapped[str | None]

    submitted: Mapped[float]
    #: The starts of its first attempt and of its last.
    started: Mapped[float | None]
    served: Mapped[float | None]
    ended: Mapped[float | None]

    ranks: Mapped[int | None]
    workers: Mapped[list[str]] = mapped_column(default=list)
    #: The `RunProgress` of its latest run, to sort by, and that of each run by directory, the latest last.
    pace: Mapped[dict[str, Any]] = mapped_column(default=dict)
    runs: Mapped[dict[str, Any]] = mapped_column(default=dict)
    #: The settings of its latest run, its last restarts, and the seconds that its ended attempts took.
    settings: Mapped[dict[str, Any]] = mapped_column(default=dict)
    restarts: Mapped[list[Any]] = mapped_column(default=list)
    active_s: Mapped[float] = mapped_column(default=0.0)
    #: The last attempt that it has metrics of.
    recorded: Mapped[int] = mapped_column(default=0)
    gpu_utilization: Mapped[float | None]

    #: The members of round 0, if its last attempt has rounds, and the first round that `outputs` does not cover.
    founders: Mapped[list[Any] | None]
    covered: Mapped[int] = mapped_column(default=0)
    #: Whether it has had an elastic round, and so can go on with any number of ranks.
    is_elastic: Mapped[bool] = mapped_column(default=False)

    def add_restart(self, time: float, cause: str) -> None:
        """Record that its ranks start again. Only the last hundred restarts are kept."""
        self.restarts = [*self.restarts, {"time": time, "cause": cause[:1000]}][-100:]


class Task(Base):
    """One worker's part of one attempt at a job."""

    __tablename__ = "tasks"
    __table_args__ = (Index("tasks_by_worker", "worker_id", "is_open"),)

    id: Mapped[str] = mapped_column(primary_key=True)
    job_number: Mapped[int] = mapped_column(ForeignKey("jobs.number"), index=True)
    job: Mapped[Job] = relationship()
    #: Whether its attempt is the job's present one.
    is_open: Mapped[bool] = mapped_column(default=True, index=True)
    node: Mapped[int]
    #: In a job that has rounds: the `node` of its island's first machine, and the `covered` that goes with `restore`.
    island: Mapped[int | None]
    covered: Mapped[int] = mapped_column(default=0)
    worker_id: Mapped[str]
    worker_name: Mapped[str]
    token_id: Mapped[str] = mapped_column(ForeignKey("tokens.id"))
    devices: Mapped[list[str]]
    device_kind: Mapped[DeviceKind]
    restore: Mapped[str | None]
    #: The address of the job's rendezvous, if this is the first machine.
    host: Mapped[str | None]
    port: Mapped[int | None]
    secret: Mapped[str]

    stage: Mapped[Stage] = mapped_column(default="preparing")
    ending: Mapped[dict[str, Any] | None]
    gpu_utilization: Mapped[float | None]
    news: Mapped[int] = mapped_column(default=0)
    log_bytes: Mapped[int] = mapped_column(default=0)
    started: Mapped[float]
    #: When its last news came.
    heard: Mapped[float | None]
    ended: Mapped[float | None]


class Round(Base):
    """A closed round of a job's present attempt."""

    __tablename__ = "rounds"

    job_number: Mapped[int] = mapped_column(ForeignKey("jobs.number"), primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    kind: Mapped[Kind]
    outcome: Mapped[dict[str, Any]]
    closed: Mapped[float]


class Log(Base):
    """Some lines of a job's log."""

    __tablename__ = "logs"
    __table_args__ = ({"sqlite_autoincrement": True},)  # Ids are cursors, so none may be used again.

    id: Mapped[int] = mapped_column(primary_key=True)
    job_number: Mapped[int] = mapped_column(ForeignKey("jobs.number"), index=True)
    #: The ranks that have lines in it, as in ` 0 3 `.
    ranks: Mapped[str] = mapped_column(default="")
    text: Mapped[str]


class Metric(Base):
    """The metrics of one step of one of a job's runs."""

    __tablename__ = "metrics"
    __table_args__ = (Index("metrics_by_step", "job_number", "run", "step"), {"sqlite_autoincrement": True})

    id: Mapped[int] = mapped_column(primary_key=True)
    job_number: Mapped[int] = mapped_column(ForeignKey("jobs.number"), index=True)
    run: Mapped[str]
    step: Mapped[int]
    values: Mapped[dict[str, Any]]


class Column(Base):
    """The values of one metric in one block of `Metric` rows, stored again so that curves are quick to read."""

    __tablename__ = "columns"
    __table_args__ = (Index("columns_by_name", "job_number", "run", "name", "last_step", unique=True),)

    id: Mapped[int] = mapped_column(primary_key=True)
    job_number: Mapped[int] = mapped_column(ForeignKey("jobs.number"))
    run: Mapped[str]
    name: Mapped[str]
    last_step: Mapped[int]
    data: Mapped[bytes]


def open_tasks(db: Session, job: Job) -> list[Task]:
    """The tasks of the job's present attempt, in the order of their machines."""
    tasks = db.scalars(select(Task).where(Task.job_number == job.number))
    return sorted((task for task in tasks if task.is_open), key=lambda task: task.node)


def delete_room(db: Session, room_id: int) -> None:
    """Delete a room's rows from every table."""
    jobs = select(Job.number).where(Job.room_id == room_id)
    for of_job in (Column, Metric, Log, Round, Task):
        db.connection().execute(delete(of_job).where(of_job.job_number.in_(jobs)))
    for of_room in (Job, Token):
        db.connection().execute(delete(of_room).where(of_room.room_id == room_id))
    db.connection().execute(delete(Room).where(Room.id == room_id))


def open_database(data_dir: Path) -> Engine:
    """Open the database, and migrate it to this version's tables in one transaction."""
    engine = create_engine(
        URL.create("sqlite", database=str(data_dir / NAME)),
        max_overflow=-1,
        json_serializer=lambda value: to_json(value).decode(),
        json_deserializer=from_json,
        hide_parameters=True,
    )

    @event.listens_for(engine, "connect")
    def set_up(connection: sqlite3.Connection, _: object) -> None:
        connection.isolation_level = None  # Left to itself, sqlite3 keeps changes of tables out of transactions.
        for pragma in ("journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON"):
            connection.execute(f"PRAGMA {pragma}")

    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        connection.connection.execute("BEGIN")

    config = Config()
    config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
    try:
        with engine.begin() as connection:
            config.attributes["connection"] = connection
            command.upgrade(config, "head")
    except CommandError:
        raise DtfError(f"A later dtf wrote {data_dir / NAME}. Upgrade dtf to open it.") from None
    except (DatabaseError, sqlite3.DatabaseError) as error:
        cause = getattr(error, "orig", error)
        raise DtfError(f"{data_dir / NAME} cannot be opened: {cause}. Restore a backup.") from None
    return engine

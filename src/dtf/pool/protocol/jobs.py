"""Messages between a submitter and the server."""

from typing import Annotated, Any

from pydantic import AfterValidator, ConfigDict, Field, StringConstraints
from pydantic_core import from_json, to_json

from dtf.dashboard.protocol import RunDetails
from dtf.pool.protocol.base import (
    MOST_DATA,
    MOST_FOLDERS,
    RECORD_BYTES,
    Id,
    JobState,
    Kind,
    Name,
    TrimmedName,
    Variable,
    Word,
)
from dtf.pool.trees import Hash, RelativePath
from dtf.rpc.http_messages import Count, Message


class Data(Message):
    """A file or folder that was sent with `--data`."""

    tree: Hash
    #: Its path in the job's directory.
    path: RelativePath
    #: Where else the job finds it, less the first slash, so that `/data`, `../data` and `~/data` work as at home.
    aliases: Annotated[list[RelativePath], Field(max_length=4)] = []


class Launch(Message):
    """The arguments of `dtf launch` with which a worker runs the job."""

    command: Annotated[list[Word], Field(min_length=1, max_length=10_000)]
    run_dir: RelativePath
    env: Annotated[dict[Variable, Word], Field(max_length=100)] = {}
    max_restarts: Annotated[int, Field(ge=0, le=10_000)] | None = None
    hang_timeout_s: Annotated[int, Field(ge=0, le=10**6)] = 30
    shutdown_timeout_s: Annotated[int, Field(ge=1, le=600)] = 30
    warm: bool = True


class Work(Message):
    """What a job runs: its command, the tree of its code, and its data."""

    launch: Launch
    code: Hash
    #: Folders with no file in `code`, which a script may still expect.
    folders: Annotated[list[RelativePath], Field(max_length=MOST_FOLDERS)] = []
    data: Annotated[list[Data], Field(max_length=MOST_DATA)] = []


class Needs(Message):
    """The devices that a job asks for."""

    model_config = ConfigDict(frozen=True)

    #: None takes every free device of one island or, if none has enough memory, of the room.
    ranks: Annotated[int, Field(ge=1, le=4096)] | None = 1
    #: It may start with this many, and take the rest as they come.
    fewest: Annotated[int, Field(ge=1, le=4096)] | None = None
    #: In bytes: on each device, or with no number of ranks on all together.
    memory: Count = 0
    device: Kind | None = None
    #: Whether all its devices must reach each other directly, because it cannot train in rounds.
    one_island: bool = False
    #: Such as "3.12", for a job that is a pickled function.
    python: Name | None = None


class NewJob(Message):
    """A request to queue a job."""

    #: A request that is repeated with the same key makes no second job.
    key: Id
    name: TrimmedName
    #: The submitter's login. It is shown only if the token is a shared one.
    user: TrimmedName
    needs: Needs = Needs()
    work: Work


class Cancellation(Message):
    """A request to cancel a job."""

    #: As in `NewJob`.
    user: TrimmedName | None = None
    reason: Annotated[str, StringConstraints(max_length=1000)] | None = None


class JobInfo(RunDetails):
    """A job's state and progress."""

    id: str
    name: str
    user: str
    state: JobState
    #: Why it waits, or what it is waiting for.
    reason: str | None
    exit_code: int | None
    error: str | None
    #: Who cancelled it, and why, if they said. Both are set as soon as it is told to stop.
    cancelled_by: str | None = None
    cancel_reason: str | None = None
    ranks: int | None
    workers: list[str]
    #: The number of islands that it began with, if rounds join them.
    islands: int | None = None
    attempts: int
    submitted: float
    started: float | None
    ended: float | None
    #: The steps that it has finished, and the last one's loss.
    steps: int | None
    loss: float | None
    #: Whether that loss was NaN or infinite.
    has_diverged: bool = False
    #: The start of its command. Set only when a single job is asked for.
    command: str | None = None
    total_steps: int | None = None
    time_left_s: float | None = None
    #: Whether the caller's token submitted it, and so may cancel it.
    is_yours: bool = False
    #: Samples a second, over about the last minute.
    throughput: float | None
    #: In percent: the mean over its GPUs and its last attempt.
    gpu_utilization: float | None
    #: For each machine, the tree of the files that it wrote. None once they have been collected.
    outputs: list[Hash | None] | None


def _plain_json(values: dict[str, Any]) -> dict[str, Any]:
    """Limit `values` to what any reader can parse, even nested inside a message. NaN becomes null."""
    if len(text := to_json([[[[values]]]], inf_nan_mode="null")) > RECORD_BYTES:
        raise ValueError(f"a step's metrics may take {RECORD_BYTES >> 10} KiB")
    return dict(from_json(text)[0][0][0][0])


class Record(Message):
    """The metrics of one step."""

    #: The run's directory. A script may have several runs.
    run: Annotated[str, StringConstraints(max_length=1000)]
    step: Count
    values: Annotated[dict[str, Any], AfterValidator(_plain_json)]


class MetricsPage(Message):
    """A page of a job's metrics. `more` says that more are stored already, and `ended` that none will come."""

    records: list[Record]
    cursor: int
    more: bool
    ended: bool


class Missing(Message):
    """The chunks of a tree that the server still needs."""

    blobs: list[Hash]

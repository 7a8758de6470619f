"""Messages between a worker and the server."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field, IPvAnyAddress, StringConstraints

from dtf.link import rounds
from dtf.pool.protocol.base import (
    MESSAGE_BYTES,
    MOST_DEVICES,
    MOST_ISLANDS,
    MOST_NEIGHBOURS,
    Count,
    Id,
    Kind,
    Message,
    Name,
    Percent,
    Port,
    Stage,
    Text,
    WorkerState,
)
from dtf.pool.protocol.jobs import (
    Record,
    Work,
)
from dtf.pool.trees import Hash


class Device(Message):
    id: Name
    model: Name
    memory: Count
    free_memory: Count
    utilization: Percent | None = None
    #: Whether its owner is using it.
    withheld: bool = False


class Build(Message):
    """What jobs find in a worker's sandbox. Only workers with the same build train together."""

    model_config = ConfigDict(frozen=True)

    python: Name
    torch: Name | None
    dtf: Name


class Address(Message):
    host: IPvAnyAddress
    port: Port
    secret: Id


class Link(Message):
    """To the server and back, in bytes a second."""

    up: Count
    down: Count


class Ending(Message):
    #: left: the lender took it back. broken: it was stopped, or lost the others. unfit: this worker cannot run it.
    how: Literal["finished", "failed", "left", "broken", "unfit", "lost"]
    code: Annotated[int, Field(ge=0, le=255)] = 1
    text: Text = ""


class TaskReport(Message):
    id: Id
    stage: Stage
    doing: Name | None = None
    #: Where the job's machines meet; from the first, once it is ready.
    port: Port | None = None
    ending: Ending | None = None
    gpu_utilization: Percent | None = None


class Report(Message):
    """All that a worker has to say. Each replaces the last."""

    name: Name
    kind: Kind
    build: Build
    isolation: Name
    devices: Annotated[list[Device], Field(max_length=MOST_DEVICES)]
    disk: Count
    installs: bool = True
    leaving: bool = False
    link: Link | None = None
    address: Address | None = None
    reaches: Annotated[list[Id], Field(max_length=MOST_NEIGHBOURS)] = []
    tasks: Annotated[list[TaskReport], Field(max_length=4 * MOST_DEVICES)] = []


class Welcome(Message):
    room: str
    #: How often to report, and to send a job's log and metrics.
    beat_s: float
    news_s: float


class IslandOrder(Message):
    """An island's place in a job that has rounds."""

    log: str
    seat: rounds.Seat
    founders: list[rounds.Seat]
    #: The first round that the order's `restore` does not cover.
    covered: int
    #: Whether it has rank 0, whose files are the job's.
    is_keeper: bool
    #: Whether a `Run` has begun, so that the other islands' files are of no use.
    is_elastic: bool


class Order(Message):
    """One machine's part of one attempt at a job."""

    id: Id
    job: Id
    room: Name
    name: Name
    user: Name
    #: Within its island.
    node: int
    nodes: int
    devices: list[str]
    work: Work
    #: What earlier attempts wrote.
    restore: Hash | None
    #: Once every machine is ready. With several, `meeting` then says where the first one waits.
    go: bool
    meeting: Address | None
    stop: bool
    is_cancelled: bool
    island: IslandOrder | None = None


class Orders(Message):
    """All that a worker should be doing. Any other task of its own is void."""

    version: str
    tasks: list[Order]
    neighbours: dict[Id, Address]


class News(Message):
    #: Counts from 1, so that a repeated request adds nothing.
    number: Count
    log: Annotated[str, StringConstraints(max_length=MESSAGE_BYTES)] = ""
    records: Annotated[list[Record], Field(max_length=2000)] = []
    #: The places in `records` of steps that were still open at a checkpoint, and so may come again.
    drafts: Annotated[list[Count], Field(max_length=2000)] = []


class Outputs(Message):
    tree: Hash
    #: Whether the job has got further, and not only written what it writes at every start.
    is_progress: bool = False
    #: The first round that its checkpoint does not cover.
    covered: Count = 0
    #: Whether the job has finished here.
    is_final: bool = False
    #: The last tree on the server whose files it has taken in.
    after: Hash | None = None


class OutputsReceipt(Message):
    #: Set if the outputs were not taken, as they lack the files of this tree, which another island has sent.
    tree: Hash | None = None


class Piece(Message):
    """Of an island's blob."""

    offset: Count
    #: These two are of the whole.
    size: Annotated[int, Field(ge=1, le=1 << 40)]
    checksum: Hash
    kind: rounds.Kind
    #: How long an elastic round may wait for the others once this blob is in.
    patience_s: Annotated[float, Field(ge=0, le=10**6)] | None = None


class Receipt(Message):
    have: Count


class Wish(Message):
    #: By island, the bytes of its blob that the caller has.
    have: Annotated[dict[int, Count], Field(max_length=MOST_ISLANDS)] = {}
    #: Whether the caller was told that its own has arrived.
    has_sent: bool = False
    #: What the caller takes the round for.
    kind: rounds.Kind = "elastic"


class WorkerInfo(Message):
    id: str
    name: str
    state: WorkerState
    kind: Kind
    build: Build
    isolation: str
    devices: list[Device]
    jobs: list[str]
    #: The workers that it reaches, and that reach it.
    neighbours: list[str]
    listens: bool
    link: Link | None = None

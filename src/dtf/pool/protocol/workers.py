"""Messages between a worker and the server."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field, IPvAnyAddress, StringConstraints

from dtf.pool.protocol.base import MESSAGE_BYTES, MOST_ISLANDS, Id, Kind, Name, Stage, TrimmedName
from dtf.pool.protocol.jobs import Record, Work
from dtf.pool.trees import Hash
from dtf.rpc import island
from dtf.rpc.http_messages import Count, Message, Text
from dtf.wan import protocol

MOST_DEVICES = 64
MOST_NEIGHBOURS = 64
WorkerState = Literal["idle", "working", "withheld", "leaving", "lost"]
Port = Annotated[int, Field(ge=1, le=65535)]
Percent = Annotated[float, Field(ge=0, le=100)]


class Device(Message):
    """A GPU, or one rank's share of the CPU, that a worker lends. Sizes are in bytes."""

    id: Name
    model: Name
    memory: Count
    free_memory: Count
    utilization: Percent | None = None
    #: Whether its owner is using it.
    withheld: bool = False


class Build(Message):
    """The versions that jobs find in a worker's sandbox. Only workers with the same build form an island."""

    model_config = ConfigDict(frozen=True)

    python: Name
    torch: Name | None
    dtf: Name


class Address(Message):
    """Where another worker can connect, and the secret that it must prove to know."""

    host: IPvAnyAddress
    port: Port
    secret: Id


class Link(Message):
    """The speed of a worker's link to the server, in bytes a second."""

    up: Count
    down: Count


class Ending(Message):
    """How a task ended. A task is one worker's part of one attempt at a job."""

    #: left: the lender took it back. broken: it was stopped, or lost the others. unfit: this worker cannot run it.
    how: Literal["finished", "failed", "left", "broken", "unfit", "lost"]
    code: Annotated[int, Field(ge=0, le=255)] = 1
    text: Text = ""
    #: Whether the cause is a fault of the worker that may pass, such as a full disk. It gets the job again later.
    is_transient: bool = False


class TaskReport(Message):
    """The state of one of a worker's tasks."""

    id: Id
    stage: Stage
    doing: Name | None = None
    #: The port for the job's rendezvous, once the task is ready. The first machine's is used.
    port: Port | None = None
    ending: Ending | None = None
    gpu_utilization: Percent | None = None


class Report(Message):
    """A worker's heartbeat, with its whole state. Each report replaces the last."""

    name: TrimmedName
    #: The key of the last worker that used its data directory. That process has ended, and so have its tasks.
    replaces: Id | None = None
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
    """The server's answer to a report."""

    room: str
    #: The seconds between reports, and between sends of a job's log and metrics.
    beat_s: float
    news_s: float


class IslandOrder(Message):
    """The part of an order that tells an island its place in a job that has rounds."""

    #: The name of this attempt's series of rounds.
    log: str
    seat: island.Seat
    #: The members of round 0.
    founders: list[island.Seat]
    #: The first round that the order's `restore` does not cover.
    covered: int
    #: Whether it has rank 0, whose files are the job's.
    is_keeper: bool
    #: Whether a `Run` has begun, so that the other islands' files are of no use.
    is_elastic: bool


class Share(Message):
    """One file of a checkpoint, as its manifest lists it."""

    #: With its step- folder.
    name: Annotated[str, StringConstraints(max_length=1024)]
    bytes: Count
    sha256: Hash


class ShareRequest(Message):
    """The files of checkpoints that a job's first machine lacks, and asks the other machines to upload."""

    #: Counts from 1. A request replaces those before it.
    number: Count
    shares: list[Share]
    #: Whether the job has broken off on the first machine, so that the others must stop too.
    stop: bool = False


class SharesReceipt(Message):
    """The server's answer to a `ShareRequest`."""

    #: How many machines have neither answered it nor ended: those that are connected, and those that are not.
    uploading: int
    silent: int
    #: The last tree of each other machine that has sent one.
    trees: list[Hash]


class ShareOrder(Message):
    """The part of an order for a job on several machines with no rounds. Each uploads its share of a checkpoint."""

    #: This machine's ranks, and how many the job has.
    first_rank: int
    ranks: int
    job_ranks: int
    #: Set while this machine has a request to answer.
    request: ShareRequest | None = None


class Order(Message):
    """What a worker is to run: one machine's part of one attempt at a job."""

    id: Id
    job: Id
    room: Name
    name: Name
    user: Name
    #: This machine's number within its island, and the island's size.
    node: int
    nodes: int
    devices: list[str]
    work: Work
    #: The tree of the files that earlier attempts wrote.
    restore: Hash | None
    #: True once every machine is ready. With several machines, `meeting` is then the address of their rendezvous.
    go: bool
    meeting: Address | None
    stop: bool
    is_cancelled: bool
    island: IslandOrder | None = None
    shares: ShareOrder | None = None


class Orders(Message):
    """All that a worker should be running, and the peers that it should probe. It discards any other task."""

    version: str
    tasks: list[Order]
    neighbours: dict[Id, Address]


class News(Message):
    """The next lines of a task's log, and the next records of its metrics."""

    #: Counts from 1, so that a repeated request adds nothing.
    number: Count
    log: Annotated[str, StringConstraints(max_length=MESSAGE_BYTES)] = ""
    records: Annotated[list[Record], Field(max_length=2000)] = []
    #: The places in `records` of steps that were still open at a checkpoint, and so may come again.
    drafts: Annotated[list[Count], Field(max_length=2000)] = []


class Outputs(Message):
    """The tree of the files that a task has written so far."""

    tree: Hash
    #: Whether the job has got further, and not only written what it writes at every start.
    is_progress: bool = False
    #: The first round that its checkpoint does not cover.
    covered: Count = 0
    #: Whether the job has finished here.
    is_final: bool = False
    #: The last tree on the server whose files it has taken in.
    after: Hash | None = None
    #: The number of the `ShareRequest` whose files it has, as far as they are on this machine.
    answers: Count | None = None


class OutputsReceipt(Message):
    """The server's answer to `Outputs`."""

    #: Set if the outputs were not taken, as they lack the files of this tree, which another island has sent.
    tree: Hash | None = None


class BlobPiece(Message):
    """Describes an upload of a piece of an island's blob for a round."""

    offset: Count
    #: The size and the checksum of the whole blob.
    size: Annotated[int, Field(ge=1, le=1 << 40)]
    checksum: Hash
    kind: protocol.Kind
    #: How long an elastic round may wait for the others once this blob is in.
    patience_s: Annotated[float, Field(ge=0, le=10**6)] | None = None


class BlobReceipt(Message):
    """How many bytes of an island's blob the server has."""

    have: Count


class RoundRequest(Message):
    """An island's request for the other islands' blobs in a round."""

    #: By island, the bytes of its blob that the caller has.
    have: Annotated[dict[int, Count], Field(max_length=MOST_ISLANDS)] = {}
    #: Whether the caller was told that its own blob has arrived.
    has_sent: bool = False
    #: The kind of round that the caller expects.
    kind: protocol.Kind = "elastic"


class WorkerInfo(Message):
    """A worker, as the room's members see it. Of a lost worker, this is what it last reported."""

    id: str
    name: str
    #: Who lends it, by the name under which the hours are counted.
    lender: str
    state: WorkerState
    #: The time of its last report, in seconds since 1970.
    last_heard: float
    kind: Kind
    build: Build
    isolation: str
    devices: list[Device]
    jobs: list[str]
    #: The workers that it reaches, and that reach it.
    neighbours: list[str]
    listens: bool
    link: Link | None = None

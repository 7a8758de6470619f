"""The messages of the pool's API, and its limits. Unknown fields are ignored, so that either side can be the newer."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, IPvAnyAddress, StringConstraints, ValidationError
from pydantic_core import from_json, to_json

from dtf.errors import UsageError
from dtf.link import rounds
from dtf.pool.trees import Hash, RelativePath, explain

API = "/api/v1"
PORT = 4461
#: Carries a worker's own secret, since many may share one token.
WORKER_HEADER = "Dtf-Worker"
#: In a sandbox, where HOME is /tmp.
JOB_DIRECTORY = "/dtf/job"

MESSAGE_BYTES = 1 << 20
#: Of one attempt on one machine.
LOG_BYTES = 64 << 20
#: What a page shows of a log at first.
TAIL_BYTES = 1 << 17
#: The most that measures a link.
PROBE_BYTES = 4 << 20
LONGEST_WAIT_S = 25
MOST_DEVICES = 64
MOST_FOLDERS = 200
#: Of one job at one time.
MOST_ISLANDS = 256
MOST_NEIGHBOURS = 64

Role = Literal["admin", "lender", "submitter"]
Kind = Literal["gpu", "cpu"]
JobState = Literal["queued", "running", "done", "failed", "cancelled"]
#: The states of a job that has not ended.
ACTIVE = ("queued", "running")
Ordering = Literal["submitted", "name", "user", "state", "steps", "loss", "duration"]
WorkerState = Literal["idle", "working", "withheld", "leaving"]
Stage = Literal["preparing", "ready", "running", "ended"]

Name = Annotated[str, StringConstraints(pattern=r"^[^\x00-\x1f\x7f-\x9f]+$", max_length=100)]
Id = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{8,32}$")]
Text = Annotated[str, StringConstraints(max_length=20_000)]
Word = Annotated[str, StringConstraints(pattern=r"^[^\x00]*$", max_length=100_000)]
Variable = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$", max_length=200)]
Count = Annotated[int, Field(ge=0, le=1 << 53)]
Port = Annotated[int, Field(ge=1, le=65535)]
Percent = Annotated[float, Field(ge=0, le=100)]
Lifetime = Annotated[int, Field(ge=1, le=100 * 366 * 86400)]


class Message(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, from_attributes=True)


Model = TypeVar("Model", bound=Message)


def checked(kind: type[Model], **fields: Any) -> Model:
    """From a user's arguments."""
    try:
        return kind(**fields)
    except ValidationError as error:
        raise UsageError(f"That cannot be sent to a pool: {explain(error.errors())}.") from None


class Problem(Message):
    error: str


# Rooms and tokens


class NewRoom(Message):
    name: Name
    expires_in_s: Lifetime | None = None


class Invitation(Message):
    room: str
    worker_token: str
    submit_token: str
    #: The address to give the members.
    server: str


class RoomInfo(Message):
    name: str
    created_at: float
    workers: int
    stored_bytes: int


class NewToken(Message):
    role: Role
    #: None for an admin.
    room: Name | None = None
    #: Whom it is for.
    name: Name
    expires_in_s: Lifetime | None = None


class Expiry(Message):
    expires_in_s: Lifetime | None


class TokenInfo(Message):
    id: str
    role: Role
    room: str | None
    name: str
    state: Literal["valid", "expired", "revoked"]
    created_at: float
    expires_at: float | None


class IssuedToken(TokenInfo):
    token: str
    server: str


class Identity(Message):
    #: `local` is whoever has started `dtf dashboard`.
    role: Role | Literal["local"]
    room: str | None
    name: str
    token_id: str | None = None


class Hours(Message):
    """Of one member, on one kind of device: the time for which jobs held them, times their number."""

    room: str
    member: str
    kind: Kind
    lent: float = 0
    used: float = 0


# Jobs


class Data(Message):
    tree: Hash
    #: In the job's directory.
    path: RelativePath
    #: Where else the job finds it, less the first slash, so that `/data`, `../data` and `~/data` work as at home.
    aliases: Annotated[list[RelativePath], Field(max_length=4)] = []


class Launch(Message):
    """`dtf launch`'s own arguments."""

    command: Annotated[list[Word], Field(min_length=1, max_length=10_000)]
    run_dir: RelativePath
    env: Annotated[dict[Variable, Word], Field(max_length=100)] = {}
    max_restarts: Annotated[int, Field(ge=0, le=10_000)] | None = None
    hang_timeout_s: Annotated[int, Field(ge=0, le=10**6)] = 30
    shutdown_timeout_s: Annotated[int, Field(ge=1, le=600)] = 30
    warm: bool = True


class Work(Message):
    launch: Launch
    code: Hash
    #: Those with no file in `code`, which a script may still expect.
    folders: Annotated[list[RelativePath], Field(max_length=MOST_FOLDERS)] = []
    data: Annotated[list[Data], Field(max_length=16)] = []


class Needs(Message):
    model_config = ConfigDict(frozen=True)

    #: None takes every free device of one island or, if none has enough memory, of the room.
    ranks: Annotated[int, Field(ge=1, le=4096)] | None = 1
    #: It may start with this many, and take the rest as they come.
    fewest: Annotated[int, Field(ge=1, le=4096)] | None = None
    #: In bytes: on each device, or with no number of ranks on all together.
    memory: Count = 0
    device: Kind | None = None
    #: Whether rounds are of no use to it.
    one_island: bool = False
    #: Such as "3.12", for a job that is a pickled function.
    python: Name | None = None


class NewJob(Message):
    #: A request that is repeated with the same key makes no second job.
    key: Id
    name: Name
    user: Name
    needs: Needs = Needs()
    work: Work


class JobInfo(Message):
    id: str
    name: str
    user: str
    state: JobState
    #: Why it waits, or what it is waiting for.
    reason: str | None
    exit_code: int | None
    error: str | None
    ranks: int | None
    workers: list[str]
    #: Those that it began with, if rounds join them.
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
    #: Its start, where one job is asked for.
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


class LogPage(Message):
    text: str
    cursor: int
    #: Whether more is stored already, and whether none will ever come.
    more: bool
    ended: bool
    #: Whose lines these are, such as `rank-0`, or empty for all; and, with `tail`, whose can be asked for.
    source: str = ""
    sources: list[str] = []


def _plain_json(values: dict[str, Any]) -> dict[str, Any]:
    """What any reader can parse, inside a message too. NaN becomes null."""
    if len(text := to_json([[[[values]]]], inf_nan_mode="null")) > 65536:
        raise ValueError("a step's metrics may take 64 KiB")
    return dict(from_json(text)[0][0][0][0])


class Record(Message):
    #: Its directory. A script may have several runs.
    run: Annotated[str, StringConstraints(max_length=1000)]
    step: Count
    values: Annotated[dict[str, Any], AfterValidator(_plain_json)]


class MetricsPage(Message):
    records: list[Record]
    cursor: int
    more: bool
    ended: bool


class Missing(Message):
    blobs: list[Hash]


# Workers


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


class Berth(Message):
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
    berth: Berth | None = None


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


class Bequest(Message):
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

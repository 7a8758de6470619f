"""The types of the messages between the launcher's processes, and a check of a received message against its type.

Messages travel as JSON. Those from a rank to its supervisor are in `dtf.rpc.channel`.
"""

from types import UnionType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypedDict, Union, final, get_args, get_origin, is_typeddict

from dtf.rpc.channel import Activity, LoopMessage, RankMessage
from dtf.rpc.connection import Connection

if TYPE_CHECKING:
    from dtf.launch.agent.process import RankProcess


class FailureFields(TypedDict):
    """A `Failure` as JSON."""

    summary: str
    code: int
    error: str
    secondary: bool
    age_s: float
    rank: int | None
    step: int | None
    hung: bool
    is_final: bool
    is_faulty: bool


class JobStateFields(TypedDict):
    """A `JobState` as JSON."""

    restarts: dict[str, Any]
    launched_at: float
    job_id: str | None
    run_dir: str | None
    attempt: int
    survivors: int
    first: str | None


# During the rendezvous, between a machine and the coordinator.


class Hello(TypedDict):
    """The fields of a machine's request to join that every version of the protocol has."""

    protocol: int
    host: str
    ranks: int
    nodes: int
    node: int | None


class JoinRequest(Hello):
    """A machine asks to join. These fields must equal the coordinator's."""

    job_id: str | None
    size: int | str
    program: str | None
    gpus: bool
    #: Set in a job with spare hosts, each of which must be able to take any place.
    equal_ranks: int | None


class ElasticJoinRequest(JoinRequest):
    """A machine asks to join an elastic job, and says what it knows of that job."""

    #: The last attempt in which it had ranks, or -1, and its number then.
    last_attempt: int
    last_node: int | None
    state: JobStateFields


class JobFields(TypedDict):
    """What the coordinator chooses for the whole job."""

    job_id: str
    run_dir: str | None
    port: int


@final
class Admission(TypedDict):
    """The coordinator gives a machine its place in the job."""

    job: JobFields
    node: int
    nodes: int
    first_rank: int
    world_size: int
    hosts: list[str]
    #: None if the machine is to use the address by which it reached the coordinator.
    master: str | None
    #: Only in an elastic job.
    state: JobStateFields | None


@final
class Refusal(TypedDict):
    """The coordinator turns a machine away, with the reason."""

    refused: str


@final
class StandBy(TypedDict):
    """An elastic job's coordinator tells a machine to go on waiting, with the job's state if it is running."""

    news: JobStateFields | None


@final
class JobOver(TypedDict):
    """An elastic job has ended without the machine that was waiting."""

    over: bool


# From a supervisor to the controller, on machine 0.


class KeepAlive(TypedDict):
    """Shows that a machine is up. It goes in both directions."""

    kind: Literal["keepalive"]


class RankStatus(NamedTuple):
    """What a rank is doing, as its supervisor last heard. It travels as a list."""

    rank: int
    activity: Activity
    #: None outside a loop.
    step: int | None = None
    #: What its steps usually take; 0 during the first.
    step_s: float = 0.0


class Statuses(TypedDict):
    """The status of each rank that is running on a machine."""

    kind: Literal["statuses"]
    node: int
    statuses: list[RankStatus]


class Failed(TypedDict):
    """A rank has failed."""

    kind: Literal["failed"]
    failure: FailureFields


class Ended(TypedDict):
    """All ranks of a machine have ended; `finished` if they all succeeded."""

    kind: Literal["ended"]
    node: int
    finished: bool


class Signalled(TypedDict):
    """A supervisor has had a signal. With `departs`, an elastic job goes on without its machine."""

    kind: Literal["interrupted", "departs"]
    node: int
    signal: int


class Warned(TypedDict):
    """The scheduler has said that the time limit is near."""

    kind: Literal["warned"]


Report = LoopMessage | KeepAlive | Statuses | Failed | Ended | Signalled | Warned

# From the controller to every supervisor.


class Stop(TypedDict):
    """End the ranks."""

    kind: Literal["stop"]
    #: With SIGKILL, and not SIGTERM first.
    at_once: bool
    #: Even ranks that have had a signal, and would else be left to save.
    force: bool


class Pause(TypedDict):
    """Have the ranks save and leave, so that the job can grow."""

    kind: Literal["pause"]


class Interrupt(TypedDict):
    """Pass a signal on to the ranks. If `patient`, they may take any time to save."""

    kind: Literal["interrupt"]
    signal: int
    patient: bool


class Hung(TypedDict):
    """The job hangs on this rank. `what` completes the sentence "Rank 1 ..."."""

    kind: Literal["hung"]
    rank: int
    step: int | None
    what: str


class Note(TypedDict):
    """A line for the user."""

    kind: Literal["note"]
    text: str


class StateUpdate(TypedDict):
    """An elastic job's state, for the machines that may have to take over."""

    kind: Literal["state"]
    state: JobStateFields


class KeepWaiting(TypedDict):
    """A save is making progress, so ranks that were told to stop get more time."""

    kind: Literal["keep_waiting"]


class Verdict(TypedDict):
    """The end of an attempt: the failure to blame, and what comes next."""

    kind: Literal["verdict"]
    failure: FailureFields | None
    #: To regroup is to hold a new rendezvous.
    next: Literal["end", "restart", "regroup"]
    why: str | None
    #: How many machines to expect at that rendezvous, if that is known.
    survivors: int | None
    #: The machine that the job goes on without, as it is faulty or keeps failing.
    dropped: int | None
    #: Whether the job has saved, and should be run again: its time is nearly up, or a host has vanished.
    unfinished: bool


Command = KeepAlive | Stop | Pause | Interrupt | Hung | Note | StateUpdate | KeepWaiting | Verdict

# Between a driver and the supervisors that it has started. These have the same code, so nothing is checked.
# Here `node` is the driver's number for a host, which stays the same when the host's place in the job changes.


class SupervisorHello(TypedDict):
    """A supervisor's first message. `rank` is its number under srun or mpiexec."""

    version: str
    host: str
    rank: int


class Task(TypedDict):
    """The driver's answer: the fields of the supervisor's `LaunchPlan`, and its working directory."""

    plan: dict[str, Any]
    directory: str


class Output(TypedDict):
    """The message's bytes are for this stream of the driver, or for its status line."""

    kind: Literal["output"]
    stream: str
    speaker: object


class Ready(TypedDict):
    """A supervisor is ready for the rendezvous. The driver sends it back once all are."""

    kind: Literal["ready"]
    node: int


class CoordinatorAddress(TypedDict):
    """The fields of the coordinator's `Endpoint`, which the driver passes on to the others."""

    kind: Literal["endpoint"]
    node: int
    endpoint: dict[str, Any]


class Appointed(TypedDict):
    """The driver names an elastic job's new coordinator."""

    kind: Literal["appointed"]
    node: int


class Reach(TypedDict):
    """A supervisor cannot reach `coordinator`, or has reached it after all."""

    kind: Literal["reach"]
    node: int
    coordinator: int
    is_reachable: bool


class Role(TypedDict):
    """A supervisor of an elastic job has been given ranks, or stands by."""

    kind: Literal["role"]
    node: int
    has_ranks: bool


class Done(TypedDict):
    """A supervisor has ended, with these fields of its `Outcome`."""

    kind: Literal["done"]
    node: int
    outcome: dict[str, Any]
    #: Whether this launch has written a checkpoint, as far as the supervisor knows.
    has_saved: bool


class Error(TypedDict):
    """A supervisor has ended with a DtfError; a UsageError if `usage`."""

    kind: Literal["error"]
    node: int
    message: str
    usage: bool
    has_saved: bool


class Signal(TypedDict):
    """A signal that this process has had, or that the driver passes on."""

    kind: Literal["signal"]
    signal: int


ToDriver = Output | Ready | CoordinatorAddress | Reach | Role | KeepWaiting | Done | Error
FromDriver = Ready | CoordinatorAddress | Appointed | KeepAlive | Signal

# From a process's own threads. No other process may send these.


class Exited(TypedDict):
    """A rank's process has ended, and all its output has been relayed."""

    kind: Literal["exited"]
    process: "RankProcess"


class Lost(TypedDict):
    """The connection to a machine has closed, fallen silent, or carried an invalid message."""

    kind: Literal["lost"]
    node: int


class Link(TypedDict):
    """The link to a machine has died, or has come back before that machine was given up."""

    kind: Literal["link"]
    node: int
    is_dead: bool


class Waiting(TypedDict):
    """These hosts wait to join an elastic job, which has room for them. `spares` more wait for a place."""

    kind: Literal["waiting"]
    hosts: list[str]
    spares: int


class TimeLeft(TypedDict):
    """The scheduler will end the job in `left_s`, out of `limit_s`."""

    kind: Literal["time_left"]
    left_s: int
    limit_s: int


class Piped(TypedDict):
    """The driver's command number `index` has brought a supervisor's first message, or has ended without one."""

    kind: Literal["piped"]
    index: int
    arrival: tuple[SupervisorHello, Connection] | None


#: Whatever can be in an `EventQueue`.
Event = RankMessage | Report | Command | ToDriver | Signal | Exited | Lost | Link | Waiting | TimeLeft | Piped


def has_type(value: Any, expected: Any) -> bool:
    """Whether a JSON value has the type `expected`. Further fields are ignored, and a dict's items are not checked."""
    origin, arguments = get_origin(expected), get_args(expected)
    if is_typeddict(expected):
        fields = expected.__annotations__.items()
        return isinstance(value, dict) and all(key in value and has_type(value[key], kind) for key, kind in fields)
    if origin in (Union, UnionType):
        return any(has_type(value, option) for option in arguments)
    if origin is Literal:
        return value in arguments
    if expected is RankStatus:
        kinds = RankStatus.__annotations__.values()
        return isinstance(value, list) and len(value) == len(kinds) and all(map(has_type, value, kinds))
    if origin is list:
        return isinstance(value, list) and all(has_type(item, arguments[0]) for item in value)
    if expected is float:
        return type(value) in (int, float)
    return expected is Any or type(value) is (origin or expected)


def by_kind(union: Any) -> dict[str, Any]:
    """The message types in `union`, by the values of their `kind`."""
    return {kind: option for option in get_args(union) for kind in get_args(option.__annotations__["kind"])}


FROM_RANKS, REPORTS, COMMANDS = by_kind(RankMessage), by_kind(Report), by_kind(Command)


def is_one_of(types: dict[str, Any], message: Any) -> bool:
    """Whether `message` is valid, and of one of the kinds in `types`."""
    kind = message.get("kind") if isinstance(message, dict) else None
    return isinstance(kind, str) and kind in types and has_type(message, types[kind])

"""What a launcher and its ranks tell each other: environment variables one way, and messages the other."""

import os
import socket
from contextlib import suppress
from functools import cache
from typing import Any, Literal, TypedDict

from dtf.rpc.connection import Connection, frame

#: Set in an elastic job.
ELASTIC = "DTF_ELASTIC"
#: Set in a pool: the job's id, a file to which every step's metrics are appended, and the seconds between checkpoints.
POOL_JOB, METRICS_COPY, CHECKPOINT_EVERY_S = "DTF_POOL_JOB", "DTF_METRICS_COPY", "DTF_CHECKPOINT_SECONDS"
#: Set in a pool's job whose workers each upload their own files of a checkpoint.
POOL_SHARES = "DTF_POOL_SHARES"
#: How much of its device's memory the lender allows each rank.
LENT_BYTES = "DTF_LENT_BYTES"
#: In a pool, a line of output that begins with this, a number and a space is that rank's.
RANK_MARK = "\x1e"
#: When the launch began, in seconds since 1970, and its folder in /dev/shm for snapshots.
LAUNCHED_AT, SNAPSHOTS = "DTF_LAUNCHED_AT", "DTF_SNAPSHOTS"
#: In a pool's job that has rounds: the island's setup as JSON, and a rank's number within its island.
ISLAND_SETUP, ISLAND_RANK = "DTF_ISLAND", "DTF_ISLAND_RANK"
#: Makes every `Run` take a profile.
PROFILE = "DTF_PROFILE"
#: Set in a job that has started with spare hosts.
HAS_SPARES = "DTF_HAS_SPARES"
#: `dtf launch --resume-from`, `--fresh` and `--run-dir`, as a JSON list of the three.
RESUME_FROM = "DTF_RESUME_FROM"
_PATIENCE_S = 5.0

#: `spinning` keeps a core busy in one place, as a wait for a GPU does. `waiting` is for other ranks, and
#: `exchanging` is the same while the machine's network is busy.
Activity = Literal["working", "spinning", "idle", "waiting", "exchanging", "stopped"]


class Resumed(TypedDict):
    """Rank 0 has loaded a run at `step`, or has begun it at step 0."""

    kind: Literal["resumed"]
    run: str
    step: int
    #: Whether the checkpoint is on a disk, and not only in memory.
    is_durable: bool
    restartable: bool


class Saved(TypedDict):
    """Rank 0 has finished writing a checkpoint, whose state was taken `age_s` ago."""

    kind: Literal["saved"]
    run: str
    step: int
    is_durable: bool
    age_s: float


class Progress(TypedDict):
    """Rank 0 has taken its loop's first step, or has begun to write a checkpoint."""

    kind: Literal["stepped", "saving"]


class SaveProgress(TypedDict):
    """A rank has written, hashed or sent more of a checkpoint. Each rank says so at most once a second."""

    kind: Literal["save_progress"]


class FaultyHardware(TypedDict):
    """A replay of `step` has shown that `rank` computes wrongly. Every rank says so, and then exits."""

    kind: Literal["faulty"]
    rank: int
    step: int
    reason: str


class Watching(TypedDict):
    """Process `pid` of this rank now answers a signal by saving. `pid` is None once that has ended."""

    kind: Literal["watching"]
    rank: int
    pid: int | None


class Preempted(TypedDict):
    """The rank is saving and leaving because of a signal."""

    kind: Literal["preempted"]
    rank: int
    signal: int


class Paused(TypedDict):
    """The rank has saved at a sweep's rung, and is leaving."""

    kind: Literal["paused"]
    rank: int


class Directory(TypedDict):
    """The rank writes to the run directory `path`, which is now at `place`."""

    kind: Literal["directory"]
    path: str
    place: str


class DirectoryRefused(TypedDict):
    """The rank may not use the run directory, as another job holds it."""

    kind: Literal["refused"]


class StatusLine(TypedDict):
    """Text for the terminal's bottom line."""

    kind: Literal["status"]
    text: str


class Startup(TypedDict):
    """How the rank was started and what it has imported, which a fork server has to reproduce."""

    kind: Literal["startup"]
    rank: int
    pid: int
    argv: list[str]
    settings: dict[str, Any]
    modules: list[str]


class RankHeartbeat(TypedDict):
    """Sent each second: the rank's step, what its steps usually take, and what it is doing."""

    kind: Literal["heartbeat"]
    rank: int
    step: int
    step_s: float
    activity: Activity


class Leaving(TypedDict):
    """The rank's interpreter is exiting, in `step`."""

    kind: Literal["leaving"]
    rank: int
    step: int


#: The messages that a supervisor passes on to the job's controller.
LoopMessage = Resumed | Saved | Progress | SaveProgress | FaultyHardware | Watching | Preempted
RankMessage = LoopMessage | Directory | DirectoryRefused | StatusLine | Startup | RankHeartbeat | Leaving | Paused


@cache
def _connect(path: str) -> Connection:
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.connect(path)
    except OSError:
        sock.close()
        raise
    return Connection(sock)


def send_to_supervisor(message: RankMessage) -> bool:
    """Send a message without waiting for an answer. False if this rank has no supervisor to hear it."""
    if path := os.environ.get("DTF_CHANNEL"):
        with suppress(OSError):
            _connect(path).send(message)
            return True
    return False


def send_to_supervisor_and_wait(message: RankMessage) -> bool:
    """From any thread: return once the supervisor has the message, so that it hears this before the rank's end.

    False if this rank has no supervisor to hear it.
    """
    if path := os.environ.get("DTF_CHANNEL"):
        with suppress(OSError), socket.socket(socket.AF_UNIX) as sock:
            sock.settimeout(_PATIENCE_S)
            sock.connect(path)
            sock.sendall(frame(message))
            sock.shutdown(socket.SHUT_WR)
            sock.recv(1)  # It hangs up in turn.
            return True
    return False

"""The messages between a worker and its sandbox, as lines of JSON.

The worker writes one request to the sandbox's stdin, and reads one answer from its stdout. The sandbox's Python may
have no pydantic, so these types use the standard library alone.
"""

import json
from dataclasses import asdict, dataclass
from typing import Any, Literal, TypedDict, get_args

#: Written after the request, this line tells the job to save and exit.
STOP = b"stop\n"


@dataclass(frozen=True)
class DescribeRequest:
    """Check that the sandbox works, CUDA included if it `has_gpus`. The answer has the fields of a `Build`."""

    has_gpus: bool


@dataclass(frozen=True)
class PipSettingsRequest:
    """Read pip's settings in the sandbox. The answer has their values by name."""


@dataclass(frozen=True)
class InstallRequest:
    """Make a virtual environment, and install a job's requirements in it. The answer is a `Result`."""

    environment: str
    #: The text of requirements.txt.
    requirements: str
    #: The path of the install proxy's socket, if the sandbox has no network.
    proxy: str | None


class Rendezvous(TypedDict):
    """Where the first machine of an island waits for the others."""

    host: str
    port: int
    secret: str


@dataclass(frozen=True)
class RunRequest:
    """Launch this machine's ranks of a job. The answer is a `Result`."""

    #: The fields of a `LaunchPlan`, whose `env` has the submitter's variables alone.
    plan: dict[str, Any]
    #: None on a single machine.
    rendezvous: Rendezvous | None
    has_network: bool


class Result(TypedDict, total=False):
    """How an install or a job ended, in the fields of an `Ending`. A job can forge it, so the worker validates it."""

    how: Literal["finished", "failed", "broken"]
    code: int
    text: str


Request = DescribeRequest | PipSettingsRequest | InstallRequest | RunRequest


def encode_request(request: Request, directory: str) -> bytes:
    """The line that asks a sandbox to carry out `request` in `directory`."""
    message = {"type": type(request).__name__, "fields": asdict(request), "directory": directory}
    return json.dumps(message).encode() + b"\n"


def decode_request(line: bytes) -> tuple[Request, str]:
    """The request and the directory that `encode_request` was given."""
    message = json.loads(line)
    types = {kind.__name__: kind for kind in get_args(Request)}
    return types[message["type"]](**message["fields"]), message["directory"]

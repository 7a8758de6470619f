"""The limits and field types of the pool's API."""

import unicodedata
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, Field, StringConstraints, ValidationError

from dtf.errors import UsageError
from dtf.rpc.http_messages import Message, explain

PORT = 4461
#: Carries a worker's own secret, since many may share one token.
WORKER_HEADER = "Dtf-Worker"
#: The job's working directory in a sandbox, where HOME is /tmp.
JOB_DIRECTORY = "/dtf/job"

MESSAGE_BYTES = 1 << 20
#: The limit on one step's metrics. A job sends less, as numbers can grow when they are encoded again.
RECORD_BYTES = 896 << 10
#: The limit on the log of one attempt on one machine.
LOG_BYTES = 64 << 20
#: The largest transfer with which a worker measures its link.
PROBE_BYTES = 4 << 20
LONGEST_WAIT_S = 25
MOST_FOLDERS = 200
#: The limit on a job's `--data` paths.
MOST_DATA = 16
LONGEST_NAME = 100
#: The limit on one job's islands at one time.
MOST_ISLANDS = 256

Kind = Literal["gpu", "cpu"]
JobState = Literal["queued", "running", "done", "failed", "cancelled"]
#: The states of a job that has not ended.
ACTIVE = ("queued", "running")
Stage = Literal["preparing", "ready", "running", "ended"]


def _trim(name: str) -> str:
    trimmed = " ".join(unicodedata.normalize("NFC", name).split())
    if all(unicodedata.category(letter)[0] in "CZ" for letter in trimmed):
        raise ValueError("it must not be blank")
    return trimmed[:LONGEST_NAME].rstrip()  # A few letters grow when they are normalised.


Name = Annotated[str, StringConstraints(pattern=r"^[^\x00-\x1f\x7f-\x9f]+$", max_length=LONGEST_NAME)]
#: A name as a person types it. It is stored as a page shows it, so that two names cannot differ only in their spaces.
TrimmedName = Annotated[Name, AfterValidator(_trim)]
Id = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{8,32}$")]
Word = Annotated[str, StringConstraints(pattern=r"^[^\x00]*$", max_length=100_000)]
Variable = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$", max_length=200)]
Lifetime = Annotated[int, Field(ge=1, le=100 * 366 * 86400)]
Model = TypeVar("Model", bound=Message)


def checked(kind: type[Model], **fields: Any) -> Model:
    """Make a message from a user's arguments, or raise a UsageError that says which one is wrong."""
    try:
        return kind(**fields)
    except ValidationError as error:
        raise UsageError(f"That cannot be sent to a pool: {explain(error.errors())}.") from None

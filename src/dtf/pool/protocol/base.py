"""The API's limits and types, and what every message is."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError

from dtf.errors import UsageError
from dtf.pool.trees import explain

API = "/api/v1"
PORT = 4461
#: Carries a worker's own secret, since many may share one token.
WORKER_HEADER = "Dtf-Worker"
#: In a sandbox, where HOME is /tmp.
JOB_DIRECTORY = "/dtf/job"

MESSAGE_BYTES = 1 << 20
#: Of one step's metrics. A job sends less, as numbers can grow when they are encoded again.
RECORD_BYTES = 896 << 10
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

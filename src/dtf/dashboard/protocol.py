"""What the pool's server and `dtf dashboard` answer alike. The pool's clients read it too, so it needs no FastAPI."""

from typing import Annotated, Literal

from pydantic import StringConstraints

from dtf.rpc.http_messages import Message

#: What a page shows of a log at first.
TAIL_BYTES = 1 << 17
Role = Literal["admin", "lender", "submitter"]
#: A column of the list, or `metric:NAME` for a metric's last value, or `setting:NAME`.
Ordering = Annotated[
    str, StringConstraints(pattern=r"^(submitted|name|user|state|steps|loss|duration|(metric|setting):.+)$")
]
Setting = bool | int | float | str | None
_NEVER = {".git", "__pycache__", ".ipynb_checkpoints", ".ssh", ".netrc", ".env", ".envrc"}


def is_private(name: str) -> bool:
    """Whether a file or folder with this name may hold secrets or be obeyed by programs, and so is not shared."""
    return name in _NEVER or name.startswith(".env.")


class Identity(Message):
    """Who the caller is."""

    #: `local` is whoever has started `dtf dashboard`.
    role: Role | Literal["local"]
    room: str | None
    name: str
    token_id: str | None = None
    #: What the room may store, and how many more jobs the token may have that have not ended.
    quota_bytes: int | None = None
    jobs_left: int | None = None


class Restart(Message):
    """A start that followed a failure, a stop or a lost machine."""

    time: float
    cause: str
    #: The step from which it went on, if that is known.
    step: int | None = None


class RunDetails(Message):
    """The fields that a run in a folder and a pool's job share, to tell it from others and say what happened to it."""

    #: By name, with the script's own first.
    settings: dict[str, Setting] = {}  # noqa: RUF012
    #: The last value of each metric, or None if that was not finite; and which of the metrics is the `loss`.
    metrics: dict[str, float | None] = {}  # noqa: RUF012
    loss_name: str | None = None
    restarts: list[Restart] = []  # noqa: RUF012
    #: Its time at work, without the waits between its starts.
    took_s: float | None = None
    #: For how long a running one has taken no step, if that is much longer than usual.
    stalled_s: float | None = None


class LogPage(Message):
    """A page of a job's log. Pass its `cursor` as `after` to get the next page."""

    text: str
    cursor: int
    #: Whether more is stored already, and whether none will ever come.
    more: bool
    ended: bool
    #: Whose lines these are, such as `rank-0`, or empty for all; and, with `tail`, whose can be asked for.
    source: str = ""
    sources: list[str] = []  # noqa: RUF012

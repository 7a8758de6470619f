"""What the pool's server and `dtf dashboard` answer alike. The pool's clients read it too, so it needs no FastAPI."""

from typing import Literal

from dtf.rpc.http_messages import Message

#: What a page shows of a log at first.
TAIL_BYTES = 1 << 17
Role = Literal["admin", "lender", "submitter"]
Ordering = Literal["submitted", "name", "user", "state", "steps", "loss", "duration"]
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

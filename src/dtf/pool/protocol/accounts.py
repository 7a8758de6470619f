"""Messages about rooms, tokens and their members."""

from typing import Literal

from dtf.pool.protocol.base import (
    Kind,
    Lifetime,
    Message,
    Name,
    Role,
)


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

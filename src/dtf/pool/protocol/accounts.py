"""Messages about rooms, tokens and their members."""

from typing import Literal

from dtf.dashboard.protocol import Role
from dtf.pool.protocol.base import Kind, Lifetime, TrimmedName
from dtf.rpc.http_messages import Message


class NewRoom(Message):
    """A request to make a room, whose first two tokens expire after `expires_in_s`."""

    name: TrimmedName
    expires_in_s: Lifetime | None = None


class RoomName(Message):
    """A room's new name."""

    name: TrimmedName


class Invitation(Message):
    """A new room's tokens for lenders and for submitters."""

    room: str
    worker_token: str
    submit_token: str
    #: The address to give the members.
    server: str


class RoomInfo(Message):
    """A room, with the number of its connected workers and the bytes that it stores."""

    id: int
    name: str
    created_at: float
    workers: int
    stored_bytes: int


class NewToken(Message):
    """A request to make a token."""

    role: Role
    #: None for an admin.
    room: TrimmedName | None = None
    #: Whom it is for.
    name: TrimmedName
    expires_in_s: Lifetime | None = None


class Expiry(Message):
    """A token's new lifetime, from now. None means that it never expires."""

    expires_in_s: Lifetime | None


class TokenInfo(Message):
    """A token, without its secret."""

    id: str
    role: Role
    room: str | None
    name: str
    state: Literal["valid", "expired", "revoked"]
    created_at: float
    expires_at: float | None
    #: In a list of tokens: the workers that have lent with it, those that are connected first, and the logins that
    #: have submitted with it.
    workers: list[str] = []
    logins: list[str] = []


class IssuedToken(TokenInfo):
    """A new or rotated token with its secret, which is shown only once, and the server's address."""

    token: str
    server: str


class Hours(Message):
    """The device-hours that one member has lent and used, on one kind of device."""

    room: str
    member: str
    kind: Kind
    lent: float = 0
    used: float = 0

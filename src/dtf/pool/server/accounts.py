"""Tokens: making them, and finding out whose one is."""

import secrets
import time
from typing import Literal

from sqlalchemy import select
from sqlalchemy.orm import Session

from dtf.errors import UsageError
from dtf.pool import tokens
from dtf.pool.home import ADMIN_TOKEN, write_secret
from dtf.pool.protocol.accounts import IssuedToken, TokenInfo
from dtf.pool.protocol.base import Role
from dtf.pool.refusal import Refusal
from dtf.pool.server.core import Core
from dtf.pool.server.tables import Job, Token

#: The id of the token in the data directory.
FIRST_ADMIN = "0" * 8
#: Of the tokens that a new room comes with, and of those of `--with-workers`.
LENDERS, SUBMITTERS, LOCAL = SHARED_NAMES = "lenders", "submitters", "local"


def issue(core: Core, db: Session, role: Role, room_id: int | None, name: str, life_s: int | None) -> IssuedToken:
    row = Token(id=new_id(db, Token), role=role, room_id=room_id, name=name, created_at=time.time())
    row.expires_at = life_s and row.created_at + life_s
    issued = rotate(core, row)
    db.add(row)
    return issued


def rotate(core: Core, row: Token) -> IssuedToken:
    token = tokens.Token.new(row.role, core.settings.fingerprint)
    row.hash = token.hash
    if row.id == FIRST_ADMIN:
        write_secret(core.settings.home / ADMIN_TOKEN, f"{token.reveal()}\n".encode())
    return IssuedToken(**dict(describe(core, row)), token=token.reveal(), server=core.settings.url)


def admit_host(core: Core, *, reset: bool) -> None:
    """At a start: write the first admin's token, or put today's fingerprint in it."""
    path = core.settings.home / ADMIN_TOKEN
    with core.transaction() as db:
        if (row := db.get(Token, FIRST_ADMIN)) is None or reset:
            row = row or Token(id=FIRST_ADMIN, role="admin", name="host", created_at=time.time())
            row.expires_at = row.revoked_at = None
            rotate(core, row)
            db.add(row)
        elif path.exists():
            try:
                secret = tokens.Token.parse(path.read_text("utf-8-sig", "replace")).secret
            except UsageError:
                raise UsageError(f"{path} holds no token. To write a new one, add --reset-admin.") from None
            write_secret(path, f"{tokens.Token(secret, core.settings.fingerprint).reveal()}\n".encode())


def identify(core: Core, header: str) -> Token:
    """The valid token of an Authorization header."""
    scheme, _, text = header.partition(" ")
    if scheme.lower() != "bearer":
        raise _unknown("This needs a token. Give it with --room-token or DTF_TOKEN, or as `Authorization: Bearer`.")
    try:
        given = tokens.Token.parse(text)
    except UsageError as error:
        raise _unknown(str(error)) from None
    if (row := core.tokens.get(given.hash)) is None:
        with core.transaction() as db:
            row = db.scalar(select(Token).where(Token.hash == given.hash))
    if row is None:
        raise _unknown("This server does not know that token; it may have been rotated. Ask the pool's host for one.")
    core.tokens[row.hash] = row
    if (state := _state(row)) != "valid":
        raise _unknown(f"The token {'has' if state == 'expired' else 'was'} {state}. Ask the pool's host for another.")
    return row


def _state(row: Token) -> Literal["valid", "expired", "revoked"]:
    has_expired = row.expires_at is not None and row.expires_at <= time.time()
    return "revoked" if row.revoked_at else "expired" if has_expired else "valid"


def describe(core: Core, row: Token) -> TokenInfo:
    return TokenInfo(
        id=row.id,
        role=row.role,
        room=None if row.room_id is None else core.rooms[row.room_id].name,
        name=row.name,
        state=_state(row),
        created_at=row.created_at,
        expires_at=row.expires_at,
    )


def new_id(db: Session, table: type[Token] | type[Job]) -> str:
    """Short, and no clue to how many there are."""
    while db.scalar(select(table.id).where(table.id == (chosen := secrets.token_hex(4)))):
        pass
    return chosen


def _unknown(text: str) -> Refusal:
    return Refusal(401, text, {"WWW-Authenticate": "Bearer"})

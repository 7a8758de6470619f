"""Issuing tokens, and authenticating requests by them."""

import secrets
import time
from typing import Literal

from sqlalchemy import select
from sqlalchemy.orm import Session

from dtf.dashboard.protocol import Role
from dtf.errors import UsageError
from dtf.pool import tokens
from dtf.pool.data_dir import ADMIN_TOKEN, write_secret
from dtf.pool.protocol.accounts import IssuedToken, TokenInfo
from dtf.pool.server.state import ServerState
from dtf.pool.server.tables import Job, Token
from dtf.rpc.http_server import ApiError

#: The id of the token in the data directory.
FIRST_ADMIN = "0" * 8
#: The names of the tokens that many people share: the two of a new room, and those of `--with-workers`.
LENDERS, SUBMITTERS, LOCAL = SHARED_NAMES = "lenders", "submitters", "local"


def member_name(token_name: str, own_name: str) -> str:
    """A person's one name in the pool: that of their token, or behind a shared token the name that they give."""
    return own_name if token_name in SHARED_NAMES else token_name


def issue(
    server: ServerState, db: Session, role: Role, room_id: int | None, name: str, life_s: int | None
) -> IssuedToken:
    """Add a new token to the database, and return it with its secret."""
    row = Token(id=new_id(db, Token), role=role, room_id=room_id, name=name, created_at=time.time())
    row.expires_at = life_s and row.created_at + life_s
    issued = rotate(server, row)
    db.add(row)
    return issued


def rotate(server: ServerState, row: Token) -> IssuedToken:
    """Give the token a new secret, and return it. The first admin's is also written to the data directory."""
    token = tokens.Token.new(row.role, server.settings.fingerprint)
    row.hash = token.hash
    if row.id == FIRST_ADMIN:
        write_secret(server.settings.data_dir / ADMIN_TOKEN, f"{token.reveal()}\n".encode())
    return IssuedToken(**dict(describe(server, row)), token=token.reveal(), server=server.settings.url)


def write_admin_token(server: ServerState, *, reset: bool) -> None:
    """At each start: write the first admin's token, or update the certificate's fingerprint in it."""
    path = server.settings.data_dir / ADMIN_TOKEN
    with server.transaction() as db:
        if (row := db.get(Token, FIRST_ADMIN)) is None or reset:
            row = row or Token(id=FIRST_ADMIN, role="admin", name="host", created_at=time.time())
            row.expires_at = row.revoked_at = None
            rotate(server, row)
            db.add(row)
        elif path.exists():
            try:
                secret = tokens.Token.parse(path.read_text("utf-8-sig", "replace")).secret
            except UsageError:
                raise UsageError(f"{path} holds no token. To write a new one, add --reset-admin.") from None
            write_secret(path, f"{tokens.Token(secret, server.settings.fingerprint).reveal()}\n".encode())


def identify(server: ServerState, header: str) -> Token:
    """The token of an Authorization header. Raises a 401 unless it is valid."""
    try:
        return _valid_token(server, header)
    except UsageError as error:
        raise ApiError(401, str(error), {"WWW-Authenticate": "Bearer"}) from None


def _valid_token(server: ServerState, header: str) -> Token:
    scheme, _, text = header.partition(" ")
    if scheme.lower() != "bearer":
        raise UsageError("This needs a token. Give it with --room-token or DTF_TOKEN, or as `Authorization: Bearer`.")
    given = tokens.Token.parse(text)
    if (row := server.tokens.get(given.hash)) is None:
        with server.transaction() as db:
            row = db.scalar(select(Token).where(Token.hash == given.hash))
    advice = "Ask the pool's host for another."
    if given.secret.startswith("dtf_admin_"):
        advice = "Ask another admin, or start the server with --reset-admin, which writes a new one to admin-token."
    if row is None:
        raise UsageError(f"This server does not know that token; it may have been rotated or deleted. {advice}")
    server.tokens[row.hash] = row
    if (state := state_of(row)) != "valid":
        verb = "has" if state == "expired" else "was"
        raise UsageError(f"The token {verb} {state}. {advice}")
    return row


def state_of(row: Token) -> Literal["valid", "expired", "revoked"]:
    """Whether a token works now, and if not why."""
    has_expired = row.expires_at is not None and row.expires_at <= time.time()
    return "revoked" if row.revoked_at else "expired" if has_expired else "valid"


def describe(server: ServerState, row: Token) -> TokenInfo:
    """A token's row as a message."""
    return TokenInfo(
        id=row.id,
        role=row.role,
        room=None if row.room_id is None else server.rooms[row.room_id].name,
        name=row.name,
        state=state_of(row),
        created_at=row.created_at,
        expires_at=row.expires_at,
    )


def new_id(db: Session, table: type[Token] | type[Job]) -> str:
    """An id that `table` does not have yet. It is short, and random so that it does not reveal the number of rows."""
    while db.scalar(select(table.id).where(table.id == (chosen := secrets.token_hex(4)))):
        pass
    return chosen

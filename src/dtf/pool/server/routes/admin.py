"""Rooms and tokens."""

import time

from sqlalchemy import select
from sqlalchemy.orm import Session

from dtf.log import get_logger
from dtf.pool.protocol.accounts import Expiry, Invitation, IssuedToken, NewRoom, NewToken, RoomInfo, TokenInfo
from dtf.pool.protocol.base import ACTIVE
from dtf.pool.protocol.workers import Ending
from dtf.pool.server import accounts
from dtf.pool.server.access import CurrentCaller, router_for
from dtf.pool.server.state import ServerState
from dtf.pool.server.tables import Job, Room, Task, Token
from dtf.rpc.http_server import ApiError

router = router_for("admin")
log = get_logger()


@router.post("/rooms")
async def create_room(caller: CurrentCaller, new: NewRoom) -> Invitation:
    """Make a room, with one token for lenders and one for submitters."""
    server = caller.server
    with server.transaction() as db:
        if db.scalar(select(Room).where(Room.name == new.name)):
            raise ApiError(409, f"There is a room {new.name!r} already. To invite someone to it: dtf token create.")
        room = server.add_room(db, new.name)
        lender = accounts.issue(server, db, "lender", room.id, accounts.LENDERS, new.expires_in_s)
        submitter = accounts.issue(server, db, "submitter", room.id, accounts.SUBMITTERS, new.expires_in_s)
    log.info("Made the room %s.", room.name)
    return Invitation(room=room.name, worker_token=lender.token, submit_token=submitter.token, server=lender.server)


@router.get("/rooms")
async def list_rooms(caller: CurrentCaller) -> list[RoomInfo]:
    """List the rooms."""
    found = []
    with caller.server.transaction() as db:
        for row in db.scalars(select(Room).order_by(Room.id)):
            room = caller.server.rooms[row.id]
            workers, stored = len(room.registry.workers), room.blobs.stored_bytes
            found.append(RoomInfo(name=row.name, created_at=row.created_at, workers=workers, stored_bytes=stored))
    return found


@router.post("/tokens")
async def create_token(caller: CurrentCaller, new: NewToken) -> IssuedToken:
    """Make a token. Its secret is shown only in this answer."""
    if (new.role == "admin") != (new.room is None):
        raise ApiError(422, "A lender's or a submitter's token needs a room, and an admin's has none.")
    with caller.server.transaction() as db:
        room_id = db.scalar(select(Room.id).where(Room.name == new.room))
        if new.room is not None and room_id is None:
            raise ApiError(404, f"There is no room {new.room!r}. `dtf room list` shows those that there are.")
        issued = accounts.issue(caller.server, db, new.role, room_id, new.name, new.expires_in_s)
    log.info("Made the %s token %s, for %s.", issued.role, issued.id, issued.name)
    return issued


@router.get("/tokens")
async def list_tokens(caller: CurrentCaller) -> list[TokenInfo]:
    """List the tokens, without their secrets."""
    with caller.server.transaction() as db:
        return [accounts.describe(caller.server, row) for row in db.scalars(select(Token).order_by(Token.created_at))]


@router.post("/tokens/{token_id}/rotate")
async def rotate_token(caller: CurrentCaller, token_id: str) -> IssuedToken:
    """Give a token a new secret. The old secret stops working at once; its submitter's jobs go on."""
    with caller.server.transaction() as db:
        row = _find(db, token_id)
        _disconnect(caller.server, db, row)
        log.info("Rotating the token %s.", row.id)
        return accounts.rotate(caller.server, row)


@router.put("/tokens/{token_id}/expiry")
async def set_expiry(caller: CurrentCaller, token_id: str, expiry: Expiry) -> TokenInfo:
    """Change when a token expires."""
    with caller.server.transaction() as db:
        row = _find(db, token_id)
        row.expires_at = expiry.expires_in_s and time.time() + expiry.expires_in_s
    caller.server.wake_long_polls()
    return accounts.describe(caller.server, row)


@router.delete("/tokens/{token_id}")
async def revoke_token(caller: CurrentCaller, token_id: str) -> TokenInfo:
    """End a token for good. Its workers are dropped, and its jobs cancelled."""
    with caller.server.transaction() as db:
        row = _find(db, token_id, may_be_revoked=True)
        row.revoked_at = row.revoked_at or time.time()
        _disconnect(caller.server, db, row)
        for job in db.scalars(select(Job).where(Job.token_id == row.id, Job.state.in_(ACTIVE))).all():
            caller.server.rooms[job.room_id].cancel(db, job, time.time())
    log.info("Revoked the token %s.", row.id)
    return accounts.describe(caller.server, row)


def _find(db: Session, token_id: str, *, may_be_revoked: bool = False) -> Token:
    if (row := db.get(Token, token_id)) is None:
        raise ApiError(404, "There is no token with that id. `dtf token list` shows the ids.")
    if row.revoked_at and not may_be_revoked:
        raise ApiError(409, "That token was revoked. Make a new one with `dtf token create`.")
    return row


def _disconnect(server: ServerState, db: Session, row: Token) -> None:
    server.wake_long_polls()
    if row.room_id is not None:
        room = server.rooms[row.room_id]
        for worker in [known for known in room.registry.workers.values() if known.token_id == row.id]:
            room.registry.forget(worker.id)
        for task in db.scalars(select(Task).where(Task.is_open, Task.token_id == row.id, Task.stage != "ended")).all():
            room.end(db, task, Ending(how="left", text="its token was withdrawn"), time.time())

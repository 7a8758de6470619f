"""Rooms and tokens."""

import time

from sqlalchemy import select
from sqlalchemy.orm import Session

from dtf.log import get_logger
from dtf.pool.protocol.accounts import Expiry, Invitation, IssuedToken, NewRoom, NewToken, RoomInfo, TokenInfo
from dtf.pool.protocol.base import ACTIVE
from dtf.pool.protocol.workers import Ending
from dtf.pool.refusal import Refusal
from dtf.pool.server import accounts
from dtf.pool.server.core import Core
from dtf.pool.server.guard import Member, guarded
from dtf.pool.server.tables import Job, Room, Task, Token

router = guarded("admin")
log = get_logger()


@router.post("/rooms")
async def create_room(caller: Member, new: NewRoom) -> Invitation:
    """Make a room, with one token for lenders and one for submitters."""
    core = caller.core
    with core.transaction() as db:
        if db.scalar(select(Room).where(Room.name == new.name)):
            raise Refusal(409, f"There is a room {new.name!r} already. To invite someone to it: dtf token create.")
        room = core.add_room(db, new.name)
        lender = accounts.issue(core, db, "lender", room.id, accounts.LENDERS, new.expires_in_s)
        submitter = accounts.issue(core, db, "submitter", room.id, accounts.SUBMITTERS, new.expires_in_s)
    log.info("Made the room %s.", room.name)
    return Invitation(room=room.name, worker_token=lender.token, submit_token=submitter.token, server=lender.server)


@router.get("/rooms")
async def list_rooms(caller: Member) -> list[RoomInfo]:
    with caller.core.transaction() as db:
        rooms = [(row, caller.core.rooms[row.id]) for row in db.scalars(select(Room).order_by(Room.id))]
    return [
        RoomInfo(
            name=row.name,
            created_at=row.created_at,
            workers=len(room.presence.workers),
            stored_bytes=room.blobs.stored_bytes,
        )
        for row, room in rooms
    ]


@router.post("/tokens")
async def create_token(caller: Member, new: NewToken) -> IssuedToken:
    if (new.role == "admin") != (new.room is None):
        raise Refusal(422, "A lender's or a submitter's token needs a room, and an admin's has none.")
    with caller.core.transaction() as db:
        room_id = db.scalar(select(Room.id).where(Room.name == new.room))
        if new.room is not None and room_id is None:
            raise Refusal(404, f"There is no room {new.room!r}. `dtf room list` shows those that there are.")
        issued = accounts.issue(caller.core, db, new.role, room_id, new.name, new.expires_in_s)
    log.info("Made the %s token %s, for %s.", issued.role, issued.id, issued.name)
    return issued


@router.get("/tokens")
async def list_tokens(caller: Member) -> list[TokenInfo]:
    with caller.core.transaction() as db:
        return [accounts.describe(caller.core, row) for row in db.scalars(select(Token).order_by(Token.created_at))]


@router.post("/tokens/{token_id}/rotate")
async def rotate_token(caller: Member, token_id: str) -> IssuedToken:
    """Give it a new secret. The old one stops working at once; its submitter's jobs go on."""
    with caller.core.transaction() as db:
        row = _find(db, token_id)
        _shut_out(caller.core, db, row)
        log.info("Rotating the token %s.", row.id)
        return accounts.rotate(caller.core, row)


@router.put("/tokens/{token_id}/expiry")
async def set_expiry(caller: Member, token_id: str, expiry: Expiry) -> TokenInfo:
    with caller.core.transaction() as db:
        row = _find(db, token_id)
        row.expires_at = expiry.expires_in_s and time.time() + expiry.expires_in_s
    caller.core.look_again()
    return accounts.describe(caller.core, row)


@router.delete("/tokens/{token_id}")
async def revoke_token(caller: Member, token_id: str) -> TokenInfo:
    """For good. Its workers are dropped, and its jobs cancelled."""
    with caller.core.transaction() as db:
        row = _find(db, token_id, may_be_revoked=True)
        row.revoked_at = row.revoked_at or time.time()
        _shut_out(caller.core, db, row)
        for job in db.scalars(select(Job).where(Job.token_id == row.id, Job.state.in_(ACTIVE))).all():
            caller.core.rooms[job.room_id].cancel(db, job, time.time())
    log.info("Revoked the token %s.", row.id)
    return accounts.describe(caller.core, row)


def _find(db: Session, token_id: str, *, may_be_revoked: bool = False) -> Token:
    if (row := db.get(Token, token_id)) is None:
        raise Refusal(404, "There is no token with that id. `dtf token list` shows the ids.")
    if row.revoked_at and not may_be_revoked:
        raise Refusal(409, "That token was revoked. Make a new one with `dtf token create`.")
    return row


def _shut_out(core: Core, db: Session, row: Token) -> None:
    core.look_again()
    if row.room_id is not None:
        room = core.rooms[row.room_id]
        for worker in [it for it in room.presence.workers.values() if it.token_id == row.id]:
            room.presence.forget(worker.id)
        for task in db.scalars(select(Task).where(Task.is_open, Task.token_id == row.id, Task.stage != "ended")).all():
            room.end(db, task, Ending(how="left", text="its token was withdrawn"), time.time())

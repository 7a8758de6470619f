"""Rooms and tokens."""

import time
from collections import defaultdict

from fastapi import BackgroundTasks
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from dtf.log import get_logger
from dtf.pool.protocol.accounts import Expiry, Invitation, IssuedToken, NewRoom, NewToken, RoomInfo, RoomName, TokenInfo
from dtf.pool.protocol.base import ACTIVE
from dtf.pool.protocol.workers import Ending
from dtf.pool.server import accounts, maintenance
from dtf.pool.server.access import CurrentCaller, router_for
from dtf.pool.server.dispatch import Dispatcher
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
        if db.scalar(select(Room.id).where(Room.name == new.name)):
            raise ApiError(409, f"There is a room {new.name!r} already. To invite someone to it: dtf token create.")
        room = server.add_room(db, new.name)
        lender = accounts.issue(server, db, "lender", room.id, accounts.LENDERS, new.expires_in_s)
        submitter = accounts.issue(server, db, "submitter", room.id, accounts.SUBMITTERS, new.expires_in_s)
    log.info("Made the room %s.", room.name)
    return Invitation(room=room.name, worker_token=lender.token, submit_token=submitter.token, server=lender.server)


@router.get("/rooms")
async def list_rooms(caller: CurrentCaller) -> list[RoomInfo]:
    """List the rooms."""
    with caller.server.transaction() as db:
        return [_describe_room(caller.server, row) for row in db.scalars(select(Room).order_by(Room.created_at))]


@router.put("/rooms/{room_id}/name")
async def rename_room(caller: CurrentCaller, room_id: int, new: RoomName) -> RoomInfo:
    """Give a room another name. Its tokens, workers and jobs stay."""
    room = _find_room(caller.server, room_id)
    with caller.server.transaction() as db:
        if db.scalar(select(Room.id).where(Room.name == new.name, Room.id != room_id)):
            raise ApiError(409, f"There is a room {new.name!r} already. Choose another name.")
        row = db.get_one(Room, room_id)
        row.name = new.name
    log.info("Renamed the room %s to %s.", room.name, new.name)
    room.name = new.name
    return _describe_room(caller.server, row)


@router.delete("/rooms/{room_id}")
async def delete_room(caller: CurrentCaller, room_id: int, afterwards: BackgroundTasks) -> RoomInfo:
    """Delete a room for good, with its tokens, jobs and files. Its workers kill their jobs and exit."""
    room = _find_room(caller.server, room_id)
    with caller.server.transaction() as db:
        info = _describe_room(caller.server, db.get_one(Room, room_id))
    try:
        maintenance.delete_room(caller.server, room_id)
    except BlockingIOError:
        raise ApiError(503, "The server is making a backup or collecting old files. Try again after that.") from None
    afterwards.add_task(maintenance.remove_deleted, caller.server)
    log.info("Deleted the room %s.", room.name)
    return info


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
    """List the tokens, without their secrets, and who has used each."""
    workers, logins = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
    for room in caller.server.rooms.values():
        for worker in sorted(room.registry.listed, key=lambda worker: worker.is_lost):
            workers[worker.token_id].append(worker.report.name)
    with caller.server.transaction() as db:
        lent = select(Task.token_id, Task.worker_name).group_by(Task.token_id, Task.worker_name)
        for token_id, name in db.execute(lent.order_by(func.max(Task.started).desc())):
            workers[token_id].append(name)
        for token_id, login in db.execute(select(Job.token_id, Job.login).distinct().order_by(Job.login)):
            logins[token_id].append(login)
        found = [accounts.describe(caller.server, row) for row in db.scalars(select(Token).order_by(Token.created_at))]
    for info in found:
        info.workers, info.logins = list(dict.fromkeys(workers[info.id])), logins[info.id]
    return found


@router.post("/tokens/{token_id}/rotate")
async def rotate_token(caller: CurrentCaller, token_id: str, expiry: Expiry | None = None) -> IssuedToken:
    """Give a token a new secret. The old secret stops working at once; its submitter's jobs go on.

    With no `expiry`, the token expires when it would have. An expired token needs one.
    """
    with caller.server.transaction() as db:
        row = _find(db, token_id)
        if expiry is not None:
            row.expires_at = expiry.expires_in_s and time.time() + expiry.expires_in_s
        elif accounts.state_of(row) == "expired":
            raise ApiError(409, f"That token has expired. To renew it too: dtf token rotate {row.id} --expires 30d")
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
        admins = db.scalars(select(Token).where(Token.role == "admin"))
        if [admin.id for admin in admins if accounts.state_of(admin) == "valid"] == [row.id]:
            raise ApiError(
                409,
                "That is the only valid admin token. Rotate it, or make another first. If every admin token is lost, "
                "start the server with --reset-admin.",
            )
        row.revoked_at = row.revoked_at or time.time()
        _disconnect(caller.server, db, row)
        for job in db.scalars(select(Job).where(Job.token_id == row.id, Job.state.in_(ACTIVE))).all():
            caller.server.rooms[job.room_id].cancel(db, job, caller.token.name, "its token was revoked", time.time())
    log.info("Revoked the token %s.", row.id)
    return accounts.describe(caller.server, row)


def _find_room(server: ServerState, room_id: int) -> Dispatcher:
    if room_id not in server.rooms:
        raise ApiError(404, "There is no room with that id. `dtf room list` shows those that there are.")
    return server.rooms[room_id]


def _describe_room(server: ServerState, row: Room) -> RoomInfo:
    room = server.rooms[row.id]
    workers, stored = len(room.registry.connected), room.blobs.stored_bytes
    return RoomInfo(id=row.id, name=row.name, created_at=row.created_at, workers=workers, stored_bytes=stored)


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
        listed = {worker.id for worker in room.registry.listed if worker.token_id == row.id}
        for worker_id in listed.union(db.scalars(select(Task.worker_id).where(Task.is_open, Task.token_id == row.id))):
            room.drop_worker(db, worker_id, Ending(how="left", text="its token was withdrawn"), time.time())

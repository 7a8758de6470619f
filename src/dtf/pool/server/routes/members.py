"""Who the caller is, and what each member has lent and used."""

from sqlalchemy import case, func, select
from sqlalchemy.orm import aliased

from dtf.pool.protocol.accounts import Hours, Identity
from dtf.pool.server.accounts import SHARED_NAMES
from dtf.pool.server.guard import Member, guarded
from dtf.pool.server.tables import Job, Task, Token

router = guarded("admin", "lender", "submitter")


@router.get("/me")
async def identify(caller: Member) -> Identity:
    token = caller.token
    return Identity(
        role=token.role, room=None if token.room_id is None else caller.room.name, name=token.name, token_id=token.id
    )


@router.get("/hours")
async def count_hours(caller: Member) -> list[Hours]:
    """In the caller's room, or for an admin in all. A member is a token; behind a shared one, a worker or a user."""
    lender, submitter = aliased(Token), aliased(Token)
    # A lost worker's task stays open until the job can move, which may take days.
    until = case((Task.ending["how"].as_string() != "lost", Task.ended), else_=func.coalesce(Task.heard, Task.started))
    group = (
        Job.room_id,
        Task.device_kind,
        case((lender.name.in_(SHARED_NAMES), Task.worker_name), else_=lender.name),
        case((submitter.name.in_(SHARED_NAMES), Job.user), else_=submitter.name),
    )
    query = select(*group, func.sum(func.json_array_length(Task.devices) * (until - Task.started)) / 3600)
    query = query.select_from(Task).join(Job).join(lender, lender.id == Task.token_id)
    query = query.join(submitter, submitter.id == Job.token_id).group_by(*group)
    query = query if caller.token.room_id is None else query.where(Job.room_id == caller.token.room_id)
    found: dict[tuple[str, str, str], Hours] = {}
    with caller.core.transaction() as db:
        for room_id, kind, lent_by, used_by, hours in db.execute(query):
            room = caller.core.rooms[room_id].name
            giver, taker = (
                found.setdefault((room, it, kind), Hours(room=room, member=it, kind=kind)) for it in (lent_by, used_by)
            )
            giver.lent += float(hours)
            taker.used += float(hours)
    return [found[key] for key in sorted(found)]

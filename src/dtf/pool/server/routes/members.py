"""Who the caller is, which workers the room has, and what each member has lent and used."""

from sqlalchemy import case, func, select

from dtf.dashboard.protocol import Identity
from dtf.pool.protocol.accounts import Hours
from dtf.pool.protocol.workers import Report, WorkerInfo, WorkerState
from dtf.pool.server.access import CurrentCaller, router_for
from dtf.pool.server.accounts import member_name
from dtf.pool.server.routes.jobs import jobs_left
from dtf.pool.server.tables import Job, Task, Token

router, room_router = router_for("admin", "lender", "submitter"), router_for("lender", "submitter")


@router.get("/me")
async def identify(caller: CurrentCaller) -> Identity:
    """The role, the room and the limits of the caller's token."""
    token = caller.token
    identity = Identity(role=token.role, room=None, name=token.name, token_id=token.id)
    if token.room_id is not None:
        identity.room, identity.quota_bytes = caller.room.name, caller.server.settings.room_quota_bytes
        with caller.server.transaction() as db:
            identity.jobs_left = jobs_left(caller, db)
    return identity


@room_router.get("/workers")
async def list_workers(caller: CurrentCaller) -> list[WorkerInfo]:
    """List the room's workers. One that is lost stays on the list for a week."""
    registry, jobs = caller.room.registry, dict[str, list[str]]()
    with caller.server.transaction() as db:
        query = select(Task.worker_id, Job.id).join(Job).where(Task.is_open, Task.stage != "ended")
        for worker_id, job_id in db.execute(query):
            jobs.setdefault(worker_id, []).append(job_id)
        token_names = {row.id: row.name for row in db.scalars(select(Token).where(Token.room_id == caller.room.id))}
    connected = {worker.id for worker in registry.connected}
    return [
        WorkerInfo(
            **worker.report.model_dump(include={"name", "kind", "build", "isolation", "devices", "link"}),
            id=worker.id,
            lender=member_name(token_names[worker.token_id], worker.report.name),
            state=_state(worker.report, has_job=worker.id in jobs) if worker.id in connected else "lost",
            last_heard=worker.last_heard,
            jobs=jobs.get(worker.id, []),
            neighbours=sorted(registry.workers[peer_id].report.name for peer_id in registry.neighbours(worker)),
            listens=worker.report.address is not None,
        )
        for worker in registry.listed
    ]


def _state(reported: Report, *, has_job: bool) -> WorkerState:
    if reported.leaving:
        return "leaving"
    if has_job:
        return "working"
    return "withheld" if all(device.withheld for device in reported.devices) else "idle"


@router.get("/hours")
async def count_hours(caller: CurrentCaller) -> list[Hours]:
    """The device-hours that each member has lent and used, in the caller's room, or for an admin in all rooms.

    A member is a token. Behind a shared token, it is a worker or a user.
    """
    # A lost worker's task stays open until the job can move, which may take days.
    until = case((Task.ending["how"].as_string() != "lost", Task.ended), else_=func.coalesce(Task.heard, Task.started))
    group = Job.room_id, Task.device_kind, Token.name, Task.worker_name, Job.user
    query = select(*group, func.sum(func.json_array_length(Task.devices) * (until - Task.started)) / 3600)
    query = query.select_from(Task).join(Job).join(Token, Token.id == Task.token_id).group_by(*group)
    query = query if caller.token.room_id is None else query.where(Job.room_id == caller.token.room_id)
    found: dict[tuple[str, str, str], Hours] = {}
    with caller.server.transaction() as db:
        for room_id, kind, token_name, worker_name, used_by, hours in db.execute(query):
            room, lent_by = caller.server.rooms[room_id].name, member_name(token_name, worker_name)
            for member in (lent_by, used_by):
                found.setdefault((room, member, kind), Hours(room=room, member=member, kind=kind))
            found[room, lent_by, kind].lent += float(hours)
            found[room, used_by, kind].used += float(hours)
    return [found[key] for key in sorted(found)]

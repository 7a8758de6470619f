"""The routes of rounds: an island uploads its own blob, and streams the other islands' blobs as they arrive."""

import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated

from fastapi import Path, Query, Response
from fastapi.responses import StreamingResponse
from sqlalchemy import Executable, bindparam, select

from dtf.pool.protocol.base import LONGEST_WAIT_S
from dtf.pool.protocol.workers import BlobPiece, BlobReceipt, RoundRequest
from dtf.pool.server.access import Caller, CurrentCaller, WorkerId, router_for
from dtf.pool.server.rounds import Rounds
from dtf.pool.server.routes.files import BYTES
from dtf.pool.server.routes.tasks import require_running
from dtf.pool.server.tables import Task
from dtf.rpc.connection import frame
from dtf.rpc.http_server import ApiError
from dtf.wan.protocol import PIECE_BYTES

Number = Annotated[int, Path(ge=0, le=1 << 53)]
_COLUMNS = Task.worker_id, Task.is_open, Task.stage, Task.island, Task.job_number
#: Built once, and read as a plain row, since each training step of each island waits for it.
_TASK: Executable = select(*_COLUMNS).where(Task.id == bindparam("id"))

router, uploads = router_for("lender"), router_for("lender", streams_bytes=PIECE_BYTES)


@uploads.put("/tasks/{task_id}/rounds/{number}", openapi_extra={"requestBody": BYTES})
async def send_blob(
    caller: CurrentCaller, worker_id: WorkerId, task_id: str, number: Number, piece: Annotated[BlobPiece, Query()]
) -> BlobReceipt:
    """Upload more of this island's blob. Bytes that do not follow on what has arrived are ignored."""
    rounds, island = _find(caller, worker_id, task_id)
    if rounds.wants(island, number):
        caller.room.blobs.require_room(caller.room.round_bytes + piece.size - piece.offset)
    return BlobReceipt(have=await rounds.receive(island, number, piece, caller.body(PIECE_BYTES)))


@router.post("/tasks/{task_id}/rounds/{number}", response_class=Response, responses={200: BYTES})
async def fetch_round(
    caller: CurrentCaller, worker_id: WorkerId, task_id: str, number: Number, request: RoundRequest
) -> Response:
    """Frames of the other islands' blobs, and last the round's outcome. An answer without that is to be followed up.

    An island that is no member joins by asking for the open round.
    """
    rounds, island = _find(caller, worker_id, task_id)
    rounds.enter(island, number, request.kind)
    rounds.require_members()
    return StreamingResponse(_frames(caller, rounds, island, number, request), media_type="application/octet-stream")


@router.delete("/tasks/{task_id}/rounds", status_code=204)
async def leave_rounds(caller: CurrentCaller, worker_id: WorkerId, task_id: str) -> None:
    """Leave the job's rounds, so that the other islands need not wait for this one while it saves."""
    rounds, island = _find(caller, worker_id, task_id)
    rounds.left.add(island)
    rounds.close_if_due()
    caller.room.needs_update = True


def _find(caller: Caller, worker_id: str, task_id: str) -> tuple[Rounds, int]:
    with caller.server.engine.begin() as db:
        task = require_running(db.execute(_TASK, {"id": task_id}).first(), worker_id)
    if task.island is None:
        raise ApiError(404, "That task's job has no rounds.")
    return caller.room.rounds[task.job_number], task.island


async def _frames(
    caller: Caller, rounds: Rounds, island: int, number: int, request: RoundRequest
) -> AsyncIterator[bytes]:
    until, bytes_left = time.monotonic() + LONGEST_WAIT_S, PIECE_BYTES
    with suppress(ApiError):  # It is too late for a status. The next request gets it.
        while bytes_left > 0:
            if (found := rounds.next_frame(island, number, request)) is None:
                rounds.require_members()
                if not await caller.wait(rounds.topic, until):
                    return
                continue
            yield frame(*found)
            if "island" not in found[0]:
                return
            bytes_left -= len(found[1])

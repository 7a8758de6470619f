"""An island's blob in, and the others' out, both as they come."""

import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated

from fastapi import Path, Query, Response
from fastapi.responses import StreamingResponse

from dtf.link.rounds import PIECE_BYTES
from dtf.link.wire import frame
from dtf.pool.protocol.base import LONGEST_WAIT_S
from dtf.pool.protocol.workers import Piece, Receipt, Wish
from dtf.pool.refusal import Refusal
from dtf.pool.server.guard import Caller, Member, WorkerId, guarded
from dtf.pool.server.rounds import Rounds
from dtf.pool.server.routes.files import BYTES
from dtf.pool.server.routes.tasks import find_task

Number = Annotated[int, Path(ge=0, le=1 << 53)]

router, uploads = guarded("lender"), guarded("lender", streams_bytes=PIECE_BYTES)


@uploads.put("/tasks/{task_id}/rounds/{number}", openapi_extra={"requestBody": BYTES})
async def send_blob(
    caller: Member, worker_id: WorkerId, task_id: str, number: Number, piece: Annotated[Piece, Query()]
) -> Receipt:
    """More of this island's blob. Bytes that do not follow on what has arrived are passed over."""
    rounds, island = _find(caller, worker_id, task_id)
    if rounds.wants(island, number):
        caller.room.blobs.require_room(caller.room.rounds.held_bytes + piece.size - piece.offset)
    return Receipt(have=await rounds.receive(island, number, piece, caller.body(PIECE_BYTES)))


@router.post("/tasks/{task_id}/rounds/{number}", response_class=Response, responses={200: BYTES})
async def fetch_round(caller: Member, worker_id: WorkerId, task_id: str, number: Number, wish: Wish) -> Response:
    """Frames of the other islands' blobs, and last the round's outcome. An answer without that is to be followed up.

    An island that is no member joins by asking for the open round.
    """
    rounds, island = _find(caller, worker_id, task_id)
    rounds.enter(island, number, wish.kind)
    rounds.require_members()
    return StreamingResponse(_frames(caller, rounds, island, number, wish), media_type="application/octet-stream")


@router.delete("/tasks/{task_id}/rounds", status_code=204)
async def leave_rounds(caller: Member, worker_id: WorkerId, task_id: str) -> None:
    """The others need not wait for this island while it saves."""
    rounds, island = _find(caller, worker_id, task_id)
    rounds.left.add(island)
    rounds.close_if_due()
    caller.room.has_news = True


def _find(caller: Caller, worker_id: str, task_id: str) -> tuple[Rounds, int]:
    with caller.core.engine.begin() as db:
        task = find_task(db, worker_id, task_id)
    if task.island is None:
        raise Refusal(404, "That task's job has no rounds.")
    return caller.room.rounds[task.number], task.island


async def _frames(caller: Caller, rounds: Rounds, island: int, number: int, wish: Wish) -> AsyncIterator[bytes]:
    until, room = time.monotonic() + LONGEST_WAIT_S, PIECE_BYTES
    with suppress(Refusal):  # It is too late for a status. The next request gets it.
        while room > 0:
            if (found := rounds.next_frame(island, number, wish)) is None:
                rounds.require_members()
                if not await caller.wait(rounds.bell, until):
                    return
                continue
            yield frame(*found)
            if "island" not in found[0]:
                return
            room -= len(found[1])

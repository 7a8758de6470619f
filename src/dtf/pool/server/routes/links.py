"""Bytes with which a worker times its link."""

import os
from typing import Annotated

from fastapi import Query, Response

from dtf.pool.protocol.base import PROBE_BYTES
from dtf.pool.server.guard import Member, guarded
from dtf.pool.server.routes.files import BYTES

router = guarded("lender", streams_bytes=PROBE_BYTES)


@router.put("/worker/link", status_code=204, openapi_extra={"requestBody": BYTES})
async def take_bytes(caller: Member) -> None:
    async for _ in caller.body(PROBE_BYTES):
        pass


@router.get("/worker/link", response_class=Response, responses={200: BYTES})
def give_bytes(size: Annotated[int, Query(ge=0, le=PROBE_BYTES)] = 0) -> Response:
    return Response(os.urandom(size), media_type="application/octet-stream")  # A tunnel cannot compress these.

"""Blobs and trees. Each room has its own, so a hash tells nothing about another room's."""

from anyio.to_thread import run_sync
from fastapi import Response
from fastapi.responses import FileResponse

from dtf.pool.protocol.jobs import Missing
from dtf.pool.server.access import CurrentCaller, router_for
from dtf.pool.trees import BLOB_BYTES, Hash
from dtf.rpc.http_server import ApiError

router = router_for("lender", "submitter", streams_bytes=BLOB_BYTES)
BYTES = {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}


@router.put("/blobs/{name}", status_code=204, openapi_extra={"requestBody": BYTES})
async def put_blob(caller: CurrentCaller, name: Hash) -> None:
    """Store bytes under their SHA-256."""
    await caller.room.blobs.add(name, caller.body(BLOB_BYTES))


@router.get("/blobs/{name}", response_class=Response, responses={200: BYTES})
async def get_blob(caller: CurrentCaller, name: Hash) -> Response:
    """Download the bytes with that SHA-256."""
    if caller.room.blobs.use(name) is None:
        raise ApiError(404, f"This room has no blob {name[:12]}. It may have been collected.")
    response = FileResponse(caller.room.blobs.path(name), media_type="application/octet-stream")
    response.chunk_size = 1 << 19
    return response


@router.put("/trees/{name}")
async def offer_tree(caller: CurrentCaller, name: Hash) -> Missing:
    """Register an uploaded blob as a list of files. Once none of its chunks is missing, jobs can name it."""
    return Missing(blobs=await run_sync(caller.room.blobs.offer, name))

"""Blobs and trees. Each room has its own, so a hash tells nothing about another room's."""

from anyio.to_thread import run_sync
from fastapi import Response
from fastapi.responses import FileResponse

from dtf.pool.protocol.jobs import Missing
from dtf.pool.refusal import Refusal
from dtf.pool.server.guard import Member, guarded
from dtf.pool.trees import BLOB_BYTES, Hash

router = guarded("lender", "submitter", streams_bytes=BLOB_BYTES)
BYTES = {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}


class _Blob(FileResponse):
    media_type, chunk_size = "application/octet-stream", 1 << 19


@router.put("/blobs/{name}", status_code=204, openapi_extra={"requestBody": BYTES})
async def put_blob(caller: Member, name: Hash) -> None:
    """Store bytes under their SHA-256."""
    await caller.room.blobs.add(name, caller.body(BLOB_BYTES))


@router.get("/blobs/{name}", response_class=Response, responses={200: BYTES})
async def get_blob(caller: Member, name: Hash) -> Response:
    if caller.room.blobs.use(name) is None:
        raise Refusal(404, f"This room has no blob {name[:12]}. It may have been collected.")
    return _Blob(caller.room.blobs.path(name), media_type=_Blob.media_type)


@router.put("/trees/{name}")
async def offer_tree(caller: Member, name: Hash) -> Missing:
    """Take a blob for a list of files. Once none of its chunks is missing, jobs can name it."""
    return Missing(blobs=await run_sync(caller.room.blobs.offer, name))

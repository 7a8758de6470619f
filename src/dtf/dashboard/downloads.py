"""A run's files into a browser. A link cannot carry a token, so the page trades its own for a ticket of one use."""

import secrets
import time
import zipfile
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple, cast
from urllib.parse import quote

from fastapi import APIRouter, Response
from fastapi.responses import StreamingResponse
from starlette.concurrency import iterate_in_threadpool

from dtf.pool.protocol.base import API, Message, Problem, Text
from dtf.pool.refusal import Refusal

_LISTED = 500
_TICKET_S, _MOST_TICKETS = 60, 64


class Stored(NamedTuple):
    size: int
    read: Callable[[], Iterator[bytes]]


Files = Mapping[str, Stored]


class Listing(Message):
    count: int
    size: int
    #: The sizes of the first few, by path, those near the top first.
    files: dict[str, int]


class Choice(Message):
    #: One file. With none, all come as a zip archive.
    path: Text | None = None


class Ticket(Message):
    #: Relative to the server's address.
    url: str


def list_files(files: Files) -> Listing:
    first = sorted(files, key=lambda path: (path.count("/"), path))[:_LISTED]
    size = sum(it.size for it in files.values())
    return Listing(count=len(files), size=size, files={path: files[path].size for path in first})


class Downloads:
    def __init__(self) -> None:
        self._waiting: dict[str, tuple[float, str, Iterator[bytes], Callable[[], None]]] = {}
        self.router = APIRouter(prefix=API, tags=["anyone"], responses={404: {"model": Problem}})
        self.router.get("/downloads/{ticket}", response_class=Response)(self.download)

    def offer(self, name: str, files: Files, choice: Choice, check: Callable[[], None] = lambda: None) -> Ticket:
        """`check` raises once the caller may have no more."""
        if choice.path is None:
            name, pieces = f"{name}.zip", _zip(files)
        elif choice.path in files:
            name, pieces = choice.path.rpartition("/")[2], files[choice.path].read()
        else:
            raise Refusal(404, "There is no such file now. A newer checkpoint may have replaced it.")
        now, ticket = time.monotonic(), secrets.token_urlsafe(24)
        self._waiting = dict([it for it in self._waiting.items() if it[1][0] > now][1 - _MOST_TICKETS :])
        self._waiting[ticket] = now + _TICKET_S, name, pieces, check
        return Ticket(url=f"{API[1:]}/downloads/{ticket}")

    async def download(self, ticket: str) -> Response:
        """Once, within a minute of `POST /jobs/{job_id}/downloads`."""
        if (found := self._waiting.pop(ticket, None)) is None or found[0] < time.monotonic():
            raise Refusal(404, "That link has been used, or is more than a minute old. Press Download again.")
        _, name, pieces, check = found
        check()

        async def checked() -> AsyncIterator[bytes]:
            async for piece in iterate_in_threadpool(pieces):
                check()
                yield piece

        headers = {
            "Content-Disposition": f"attachment; filename*=UTF-8''{quote(name, safe='', errors='replace')}",
            "Content-Security-Policy": "sandbox; default-src 'none'",
            "X-Content-Type-Options": "nosniff",
            "Cache-Control": "no-store",
        }
        return StreamingResponse(checked(), headers=headers, media_type="application/octet-stream")


class _Spout(bytearray):
    """A file that cannot seek, so that zipfile writes an archive in order."""

    def write(self, data: bytes) -> int:
        self.extend(data)
        return len(data)

    def flush(self) -> None:
        pass

    def take(self) -> bytes:
        data = bytes(self)
        self.clear()
        return data


def _zip(files: Files) -> Iterator[bytes]:
    spout = _Spout()
    with zipfile.ZipFile(cast(Any, spout), "w") as archive:
        for path, (size, read) in files.items():
            pieces = read()
            try:
                first = next(pieces, b"")
            except FileNotFoundError:  # A run that is still going has dropped an old checkpoint.
                continue
            # On Windows, these two could lead out of the folder.
            entry = zipfile.ZipInfo(path.replace("\\", "_").replace(":", "_"), time.localtime()[:6])
            entry.external_attr = 0o100644 << 16
            with archive.open(entry, "w", force_zip64=size > 1 << 30) as file:
                for piece in chain([first], pieces):
                    file.write(piece)
                    yield spout.take()
    yield spout.take()

"""Downloads of a run's files. A browser's link cannot carry a token, so the page trades its token for a ticket."""

import re
import secrets
import time
import zipfile
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from itertools import chain, islice
from typing import Any, NamedTuple, cast
from urllib.parse import quote

from fastapi import APIRouter, Response
from fastapi.responses import StreamingResponse
from starlette.concurrency import iterate_in_threadpool

from dtf.rpc.http_messages import API, Message, Problem, Text
from dtf.rpc.http_server import ApiError

_LISTED = 500
#: dtf's own checkpoints, whose shards no plain model loads.
_IN_CHECKPOINT = re.compile(r"((?:.*/)?checkpoints/[^/]*step-(\d{8,}))/.+")
_WEIGHTS = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".gguf", ".onnx")
#: A Transformers or PEFT folder has one name of each row.
_PRETRAINED = (
    ("config.json", "adapter_config.json"),
    ("model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors", "pytorch_model.bin"),
)
_TICKET_S, _MOST_TICKETS = 60, 64


class StoredFile(NamedTuple):
    """A file's size, and a function that reads it in pieces."""

    size: int
    read: Callable[[], Iterator[bytes]]


Files = Mapping[str, StoredFile]


class CheckpointFolder(Message):
    """One of a run's checkpoints."""

    path: str
    step: int


class Listing(Message):
    """What a run offers to download."""

    #: Of all its files.
    count: int
    size: int
    #: The sizes of the weights that the script has saved, by path. That of a Transformers or PEFT folder ends in "/".
    models: dict[str, int]
    #: The same for the first few other files, those near the top first, apart from hidden files and checkpoints.
    files: dict[str, int]
    #: Its newest finished checkpoint.
    checkpoint: CheckpointFolder | None


class DownloadRequest(Message):
    """What to download."""

    #: One file, or a folder that ends in "/" as a zip archive. With none, all files come as a zip archive.
    path: Text | None = None


class Ticket(Message):
    """A link to a download, which works once and for a minute."""

    #: Relative to the server's address.
    url: str


def list_files(files: Files) -> Listing:
    """Summarise `files` for a page."""
    manifests = filter(None, (_IN_CHECKPOINT.fullmatch(path) for path in files if path.endswith("/manifest.json")))
    checkpoints = [CheckpointFolder(path=match[1], step=int(match[2])) for match in manifests if "/step-" in match[1]]
    shown = (path for path in files if not _IN_CHECKPOINT.fullmatch(path) and not re.search(r"(^|/)\.", path))
    models, others = Counter[str](), {}
    for path in sorted(shown, key=lambda path: (path.count("/"), path)):
        folder = path[: path.rfind("/") + 1]
        if folder and all(any(folder + name in files for name in names) for names in _PRETRAINED):
            models[folder] += files[path].size
        elif path.endswith(_WEIGHTS):
            models[path] = files[path].size
        else:
            others[path] = files[path].size
    return Listing(
        count=len(files),
        size=sum(file.size for file in files.values()),
        models=dict(islice(models.items(), _LISTED)),
        files=dict(islice(others.items(), _LISTED)),
        checkpoint=max(checkpoints, key=lambda found: found.step, default=None),
    )


class Downloads:
    """Issues tickets, and serves the route that redeems them."""

    def __init__(self) -> None:
        self._waiting: dict[str, tuple[float, str, Iterator[bytes], Callable[[], None]]] = {}
        self.router = APIRouter(prefix=API, tags=["anyone"], responses={404: {"model": Problem}})
        self.router.get("/downloads/{ticket}", response_class=Response)(self.download)

    def offer(
        self, name: str, files: Files, choice: DownloadRequest, check: Callable[[], None] = lambda: None
    ) -> Ticket:
        """Issue a ticket for one file, or for all as `name`.zip. `check` raises once the caller has lost access."""
        if choice.path is None:
            name, pieces = f"{name}.zip", _zip(files)
        elif choice.path in files:
            name, pieces = choice.path.rpartition("/")[2], files[choice.path].read()
        elif choice.path.endswith("/") and (inside := _folder(files, choice.path)):
            name, pieces = f"{choice.path.split('/')[-2]}.zip", _zip(inside)
        else:
            raise ApiError(404, "There is no such file now. A newer checkpoint may have replaced it.")
        now, ticket = time.monotonic(), secrets.token_urlsafe(24)
        self._waiting = dict([entry for entry in self._waiting.items() if entry[1][0] > now][1 - _MOST_TICKETS :])
        self._waiting[ticket] = now + _TICKET_S, name, pieces, check
        return Ticket(url=f"{API[1:]}/downloads/{ticket}")

    async def download(self, ticket: str) -> Response:
        """Redeem a ticket: once, within a minute of `POST /jobs/{job_id}/downloads`."""
        if (found := self._waiting.pop(ticket, None)) is None or found[0] < time.monotonic():
            raise ApiError(404, "That link has been used, or is more than a minute old. Press Download again.")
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


class _StreamBuffer(bytearray):
    """A file in memory that cannot seek, so that zipfile writes an archive in order."""

    def write(self, data: bytes) -> int:
        self.extend(data)
        return len(data)

    def flush(self) -> None:
        pass

    def take(self) -> bytes:
        """Return the bytes written so far, and forget them."""
        data = bytes(self)
        self.clear()
        return data


def _folder(files: Files, folder: str) -> Files:
    return {path.removeprefix(folder): file for path, file in files.items() if path.startswith(folder)}


def _zip(files: Files) -> Iterator[bytes]:
    buffer = _StreamBuffer()
    with zipfile.ZipFile(cast(Any, buffer), "w") as archive:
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
                    yield buffer.take()
    yield buffer.take()

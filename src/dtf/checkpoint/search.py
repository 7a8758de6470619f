"""Finding the state to resume from: on disk or in memory, on rank 0's machine or, in an elastic job, on another."""

import socket
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from dtf.errors import DtfError
from dtf.keeping.writer import Writer
from dtf.link import control

_WHAT = "the search for a checkpoint"


class Reader(Protocol):
    def add(self, path: Path) -> None: ...

    def listing(self) -> list[Any]:
        """The name, type and shape of each array in the files so far."""


@dataclass(frozen=True)
class Found:
    #: The one whose reader has it.
    rank: int
    host: str
    is_durable: bool
    step: int
    state: Any
    listing: list[Any]


def search(disk: Writer, memory: Writer, reader: Reader, *, offers: bool) -> Found | None:
    """The furthest that is whole, among rank 0's and those of each other rank that `offers` its own."""
    job = control.current()

    def last_steps() -> list[int]:
        return [memory.shelf.last_step(), disk.shelf.last_step()]

    def in_order(sent: list[Any]) -> list[Any]:
        steps = {(rank, kind): it[kind] for rank, it in enumerate([last_steps(), *sent[1:]]) if it for kind in (0, 1)}
        # Rank 0's disk is always tried, to name what is unfinished there. All may well see that same disk.
        known = [key for key, step in steps.items() if step > steps[0, 1] or key == (0, 1)]
        return sorted(known, key=lambda key: (-steps[key], key[0]))

    def open_newest(is_durable: bool) -> Any:
        try:
            if manifest := (writer := disk if is_durable else memory).open_newest():
                for file in manifest.shards:
                    reader.add(writer.shelf.path(manifest.step) / file)
        except (DtfError, OSError):
            if is_durable and job.rank == 0:
                raise
            return None
        return manifest and [socket.gethostname(), is_durable, manifest.step, manifest.state, reader.listing()]

    offer = None
    with suppress(DtfError, OSError):
        offer = last_steps() if offers and job.rank else None
    for rank, kind in job.meet(_WHAT, offer, in_order):
        if rank == 0:
            found = job.on_first(_WHAT, partial(open_newest, bool(kind)))
        else:
            found = job.meet(_WHAT, open_newest(bool(kind)) if rank == job.rank else None)[rank]
        if found:
            return Found(rank, *found)
    return None

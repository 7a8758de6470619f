"""Finding the state to resume from: on disk or in memory, on rank 0's machine or, in an elastic job, on another."""

import socket
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from dtf.checkpoint.format.tensors import Reader, TensorHeader, headers_from
from dtf.checkpoint.origin import Origin
from dtf.checkpoint.writer import AsyncWriter
from dtf.errors import DtfError
from dtf.rpc import control

_WHAT = "the search for a checkpoint"
#: The places in a rank's list of last steps.
_MEMORY, _DISK = 0, 1


@dataclass(frozen=True)
class ResumePoint:
    """The checkpoint or snapshot to resume from, as every rank knows it."""

    #: The rank whose reader has opened its files.
    rank: int
    host: str
    is_durable: bool
    step: int
    state: Any
    headers: dict[str, TensorHeader]
    #: Set if the run starts from it because `resume_from` has chosen it.
    origin: Origin | None = None


def search(disk: AsyncWriter, memory: AsyncWriter, reader: Reader, *, offers: bool) -> ResumePoint | None:
    """The newest whole checkpoint or snapshot, among rank 0's and those of each other rank that `offers` its own."""
    job = control.current()

    def last_steps() -> list[int]:
        return [memory.storage.last_step(), disk.storage.last_step()]

    def in_order(sent: list[Any]) -> list[Any]:
        offered = [last_steps(), *sent[1:]]
        steps = {(rank, kind): last[kind] for rank, last in enumerate(offered) if last for kind in (_MEMORY, _DISK)}
        # Rank 0's disk is always tried, to name what is unfinished there. All may well see that same disk.
        known = [key for key, step in steps.items() if step > steps[0, _DISK] or key == (0, _DISK)]
        return sorted(known, key=lambda key: (-steps[key], key[0]))

    def open_newest(is_durable: bool) -> Any:
        try:
            if manifest := (writer := disk if is_durable else memory).open_newest():
                for file in manifest.shards:
                    reader.add(writer.storage.path(manifest.step) / file)
        except (DtfError, OSError):
            if is_durable and job.rank == 0:
                raise
            return None
        return manifest and [socket.gethostname(), manifest.step, manifest.state, reader.headers]

    offer = None
    with suppress(DtfError, OSError):
        offer = last_steps() if offers and job.rank else None
    for rank, kind in job.gather_and_broadcast(_WHAT, offer, in_order):
        if rank == 0:
            found = job.run_on_rank_0(_WHAT, partial(open_newest, kind == _DISK))
        else:
            found = job.gather_and_broadcast(_WHAT, open_newest(kind == _DISK) if rank == job.rank else None)[rank]
        if found:
            host, step, state, headers = found
            return ResumePoint(rank, host, kind == _DISK, step, state, headers_from(headers))
    return None

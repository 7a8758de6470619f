"""Fencing: keeps two jobs from adding checkpoints to one run, where file locks do not reach.

The last job to begin training writes a lease beside the checkpoints, and each job reads the lease before it writes.
"""

import json
import os
import socket
import time
from contextlib import suppress
from functools import cache
from typing import Any

from dtf.errors import UsageError
from dtf.rpc.channel import LAUNCHED_AT

NAME = ".writer"


class Superseded(UsageError):
    """Another job writes this run now."""


def new_lease(found: bytes, where: str) -> bytes:
    """This job's lease, to replace the one `found`. A restart does not take the run back from a later launch."""
    theirs, is_restart = _parse(found), os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    if theirs and is_restart and LAUNCHED_AT in os.environ and theirs["launched_at"] > _own()["launched_at"]:
        raise _superseded(theirs, where)
    return json.dumps(_own()).encode()


def check(found: bytes, where: str) -> None:
    """Raise Superseded if the lease `found` is another job's."""
    if (theirs := _parse(found)) and theirs != _own():
        raise _superseded(theirs, where)


@cache
def _own() -> dict[str, Any]:
    launched_at = float(os.environ.get(LAUNCHED_AT) or time.time())
    return {"version": 1, "host": socket.gethostname(), "pid": os.getpid(), "launched_at": launched_at}


def _parse(found: bytes) -> dict[str, Any] | None:
    with suppress(ValueError):
        match lease := json.loads(found):
            case {"host": str(), "launched_at": float()}:
                return dict(lease)
    return None


def _superseded(theirs: dict[str, Any], where: str) -> Superseded:
    return Superseded(
        f"A later job, on {theirs['host']}, has taken over {where}, so this one writes no more. "
        "Give each job its own directory."
    )

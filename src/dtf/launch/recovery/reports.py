"""What a rank tells its supervisor, so that it can restart the job, or let it save."""

import atexit
import math
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from dtf.errors import DtfError
from dtf.launch.recovery import fork_server
from dtf.launch.recovery.heartbeat import Heartbeat
from dtf.rpc import control
from dtf.rpc.channel import send_to_supervisor, send_to_supervisor_and_wait

_SAVE_PROGRESS_EVERY_S = 1.0

heartbeat = Heartbeat()
_save_progress_lock = threading.Lock()
_save_progress_sent_at = -math.inf


def resumed(run: str, step: int, *, is_durable: bool, is_restartable: bool) -> None:
    """Tell the supervisor that this rank has resumed `run` at `step`, from where a restart would go on too."""
    heartbeat.step, rank = step, control.current().rank
    atexit.unregister(_leaving)
    atexit.register(_leaving, rank)
    restartable = is_restartable and "mpi4py.MPI" not in sys.modules  # MPI lets a process join only once.
    # The fork server has only torch, and JAX would not survive a fork.
    if restartable and "dtf.jax" not in sys.modules:
        fork_server.report_startup(rank)
    if rank == 0:
        send_to_supervisor_and_wait(
            {"kind": "resumed", "run": run, "step": step, "is_durable": is_durable, "restartable": restartable}
        )


@contextmanager
def watching() -> Iterator[None]:
    """Inside the block, the rank sends heartbeats, and its supervisor expects it to answer a signal by saving."""
    rank = control.current().rank
    with heartbeat.beating(rank):
        send_to_supervisor_and_wait({"kind": "watching", "rank": rank, "pid": os.getpid()})
        try:
            yield
        finally:
            send_to_supervisor_and_wait({"kind": "watching", "rank": rank, "pid": None})


def note_save_progress() -> None:
    """Record that a few more megabytes of a checkpoint have been written, hashed or sent.

    A launcher that is stopping the job waits for as long as any rank does so. It is cheap, and safe in any thread.
    """
    global _save_progress_sent_at
    heartbeat.note_progress()
    now = time.monotonic()
    with _save_progress_lock:
        if now - _save_progress_sent_at < _SAVE_PROGRESS_EVERY_S:
            return
        _save_progress_sent_at = now
    send_to_supervisor({"kind": "save_progress"})


def report_faulty_hardware(rank: int, reason: str) -> NoReturn:
    """On every rank, once a replayed step has shown that `rank` computes wrongly: end the process.

    `reason` is a clause, such as "its gradient differed when the step was replayed". The launcher names the rank and
    its host, and restarts the job, without that host if it can. Without a launcher this raises DtfError.
    """
    reason = reason.rstrip(".")
    if send_to_supervisor_and_wait({"kind": "faulty", "rank": rank, "step": heartbeat.step, "reason": reason}):
        raise SystemExit(1)
    raise DtfError(
        f"Rank {rank} computes wrongly: {reason}. Its hardware is probably faulty. Start the run again without that "
        "rank's host, and it goes on from its last checkpoint. `dtf launch --spare-hosts 1` does that by itself."
    )


def _leaving(rank: int) -> None:
    send_to_supervisor_and_wait({"kind": "leaving", "rank": rank, "step": heartbeat.step})

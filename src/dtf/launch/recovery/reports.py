"""What a rank tells its supervisor, so that it can restart the job, or let it save."""

import atexit
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from dtf.launch.recovery import fork_server
from dtf.launch.recovery.heartbeat import Heartbeat
from dtf.rpc import control
from dtf.rpc.channel import send_to_supervisor_and_wait

heartbeat = Heartbeat()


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


def _leaving(rank: int) -> None:
    send_to_supervisor_and_wait({"kind": "leaving", "rank": rank, "step": heartbeat.step})

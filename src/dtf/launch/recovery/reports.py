"""What a rank tells its supervisor, so that it can restart the job, or let it save."""

import atexit
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from dtf.link import control, warm
from dtf.link.channel import make_known
from dtf.link.pulse import Pulse

pulse = Pulse()


def resumed(run: str, step: int, *, is_durable: bool, is_restartable: bool) -> None:
    """A restart would go on from here."""
    pulse.step, rank = step, control.current().rank
    atexit.unregister(_leaving)
    atexit.register(_leaving, rank)
    restartable = is_restartable and "mpi4py.MPI" not in sys.modules  # MPI lets a process join only once.
    if restartable and "dtf.jax" not in sys.modules:  # A spare has only torch, and JAX would not survive a fork.
        warm.describe_origin(rank)
    if rank == 0:
        make_known("resumed", run=run, step=step, is_durable=is_durable, restartable=restartable)


@contextmanager
def watching() -> Iterator[None]:
    """Meanwhile this process answers a signal by saving, and is watched for hangs."""
    rank = control.current().rank
    with pulse.beating(rank):
        make_known("watching", rank=rank, pid=os.getpid())
        try:
            yield
        finally:
            make_known("watching", rank=rank, pid=None)


def _leaving(rank: int) -> None:
    make_known("leaving", rank=rank, step=pulse.step)

"""What a rank tells its supervisor, so that it can restart the job, or let it save."""

import atexit
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from dtf.comm.world import island
from dtf.link import warm
from dtf.link.channel import make_known
from dtf.link.pulse import Pulse

pulse = Pulse()


def resumed(run: str, step: int, *, is_durable: bool) -> None:
    """A restart would go on from here."""
    world = island()
    pulse.step = step
    atexit.unregister(_leaving)
    atexit.register(_leaving, world.rank)
    restartable = world.backend != "mpi" and "mpi4py.MPI" not in sys.modules  # MPI lets a process join only once.
    if restartable:
        warm.describe_origin(world.rank)
    if world.rank == 0:
        make_known("resumed", run=run, step=step, is_durable=is_durable, restartable=restartable)


@contextmanager
def watching() -> Iterator[None]:
    """Meanwhile this process answers a signal by saving, and is watched for hangs."""
    with pulse.beating(island().rank):
        make_known("watching", rank=island().rank, pid=os.getpid())
        try:
            yield
        finally:
            make_known("watching", rank=island().rank, pid=None)


def _leaving(rank: int) -> None:
    make_known("leaving", rank=rank, step=pulse.step)

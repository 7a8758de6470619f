"""Turns: how ranks that call a model unequally often, as they do to generate, still join each other's collectives."""

from collections.abc import Callable

import torch
import torch.distributed as dist

from dtf.comm.mesh import Axis

_FINISHED = 1 << 30


class Turns:
    """Each rank names the job that it needs next, and all do the one with the lowest number."""

    def __init__(self, hosts: Axis) -> None:
        self._hosts = hosts
        #: By its number, what a rank does for a job that only other ranks need.
        self.jobs: dict[int, Callable[[], None]] = {}

    def wait(self, number: int) -> None:
        """Help with the other ranks' jobs until it is the turn of `number`, which the caller then does itself."""
        while True:
            first = torch.tensor([number], device="cpu")
            dist.all_reduce(first, dist.ReduceOp.MIN, self._hosts.group)
            if int(first) == number:
                return
            self.jobs[int(first)]()

    def finish(self) -> None:
        """Help with the other ranks' jobs until all have finished."""
        self.wait(_FINISHED)

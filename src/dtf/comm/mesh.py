"""The ranks as a grid with one dimension for each kind of parallelism."""

import functools
import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np
import torch.distributed as dist

from dtf.comm import compat
from dtf.comm.group import of_island
from dtf.comm.world import island
from dtf.rpc import control

#: Neighbours along the last have consecutive ranks, and so share a machine: the kind with the most traffic is last.
DIMENSIONS = ("pipeline", "data", "sharded", "context", "tensor")


@dataclass(frozen=True)
class Axis:
    """A line through the mesh, with this process as number `rank` on it."""

    ranks: tuple[int, ...]
    rank: int
    #: The line's process group; None if the line has one rank.
    group: Any

    @property
    def size(self) -> int:
        return len(self.ranks)


class Mesh:
    """The grid of ranks. `size(*names)` and `rank(*names)` count along those dimensions, taken as one."""

    def __init__(self, sizes: Mapping[str, int]) -> None:
        self.sizes = {name: sizes.get(name, 1) for name in DIMENSIONS}
        self._grid = np.arange(math.prod(self.sizes.values())).reshape(list(self.sizes.values()))
        coordinates = np.unravel_index(island().rank, self._grid.shape)
        self._coordinates = dict(zip(DIMENSIONS, map(int, coordinates), strict=True))
        self.size, self.rank = functools.cache(self._size), functools.cache(self._rank)  # Asked in every step.

    def _size(self, *names: str) -> int:
        return math.prod(self.sizes[name] for name in names)

    def _rank(self, *names: str) -> int:
        return functools.reduce(lambda rank, name: rank * self.sizes[name] + self._coordinates[name], names, 0)

    def lines(self, *names: str) -> list[list[int]]:
        """The ranks of every line along `names`."""
        moved = np.moveaxis(self._grid, [DIMENSIONS.index(name) for name in names], range(-len(names), 0))
        return moved.reshape(-1, self.size(*names)).tolist()

    def axis(self, *names: str, on_host: bool = False) -> Axis:
        """This rank's line along `names`. All ranks must ask for it together."""
        line = next(line for line in self.lines(*names) if island().rank in line)
        return Axis(tuple(line), self.rank(*names), group_among(self.lines(*names), on_host=on_host))


def axis_among(rank_lists: Sequence[Sequence[int]], purpose: str) -> Axis | None:
    """The one of `rank_lists` that holds this rank, as an axis, or None. All ranks must call it together."""
    group, rank = group_among(rank_lists, purpose=purpose), island().rank
    return next((Axis(tuple(ranks), ranks.index(rank), group) for ranks in rank_lists if rank in ranks), None)


def group_among(rank_lists: Sequence[Sequence[int]], *, on_host: bool = False, purpose: str = "") -> Any:
    """Make a process group for each of `rank_lists`, and return this rank's, or None. All ranks call it together.

    Groups are shared, except between purposes. A group `on_host` carries CPU tensors, whatever the job's backend.
    """
    backend = "gloo" if on_host and island().backend not in ("gloo", "mpi") else None
    return _group(tuple(tuple(sorted(ranks)) for ranks in rank_lists if len(ranks) > 1), backend, purpose)


@functools.cache
def _group(rank_lists: tuple[tuple[int, ...], ...], backend: str | None, purpose: str) -> Any:
    world, mine = island(), None
    if rank_lists == (tuple(range(world.size)),) and backend is None and not purpose:
        return of_island()
    with compat.default_group(of_island()), compat.no_device_bound() if backend else nullcontext():
        for ranks in rank_lists:  # Not through init_device_mesh, which calls split_group: XCCL has none.
            group = dist.new_group(list(ranks), timedelta(seconds=control.current().timeout_s), backend)
            mine = group if world.rank in ranks else mine
    return mine

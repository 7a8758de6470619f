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
from dtf.link import control

#: Neighbours along the last have consecutive ranks, and so share a machine: the chattiest comes last.
DIMENSIONS = ("pipeline", "data", "sharded", "context", "tensor")


@dataclass(frozen=True)
class Axis:
    """A line through the mesh, with this process as number `rank` on it."""

    ranks: tuple[int, ...]
    rank: int
    #: None on a line of one.
    group: Any

    @property
    def size(self) -> int:
        return len(self.ranks)


class Mesh:
    def __init__(self, sizes: Mapping[str, int]) -> None:
        self.sizes = {name: sizes.get(name, 1) for name in DIMENSIONS}
        self._grid = np.arange(math.prod(self.sizes.values())).reshape(list(self.sizes.values()))
        self._place = dict(zip(DIMENSIONS, map(int, np.unravel_index(island().rank, self._grid.shape)), strict=True))
        self.size, self.rank = functools.cache(self._size), functools.cache(self._rank)  # Asked in every step.

    def _size(self, *names: str) -> int:
        return math.prod(self.sizes[name] for name in names)

    def _rank(self, *names: str) -> int:
        return functools.reduce(lambda rank, name: rank * self.sizes[name] + self._place[name], names, 0)

    def lines(self, *names: str) -> list[list[int]]:
        moved = np.moveaxis(self._grid, [DIMENSIONS.index(name) for name in names], range(-len(names), 0))
        return moved.reshape(-1, self.size(*names)).tolist()

    def axis(self, *names: str, on_host: bool = False) -> Axis:
        """The line along `names`. All ranks must ask for it together."""
        line = next(line for line in self.lines(*names) if island().rank in line)
        return Axis(tuple(line), self.rank(*names), group_among(self.lines(*names), on_host=on_host))


def axis_among(teams: Sequence[Sequence[int]], purpose: str) -> Axis | None:
    """This rank's team, if it has one. All ranks must call it together."""
    group, rank = group_among(teams, purpose=purpose), island().rank
    return next((Axis(tuple(team), team.index(rank), group) for team in teams if rank in team), None)


def group_among(teams: Sequence[Sequence[int]], *, on_host: bool = False, purpose: str = "") -> Any:
    """The process group of this rank's team, or None. All ranks must call it together.

    Groups are shared, except between purposes. One `on_host` carries CPU tensors, whatever the job's backend.
    """
    backend = "gloo" if on_host and island().backend not in ("gloo", "mpi") else None
    return _group(tuple(tuple(sorted(team)) for team in teams if len(team) > 1), backend, purpose)


@functools.cache
def _group(teams: tuple[tuple[int, ...], ...], backend: str | None, purpose: str) -> Any:
    world, mine = island(), None
    if teams == (tuple(range(world.size)),) and backend is None and not purpose:
        return of_island()
    with compat.default_group(of_island()), compat.no_device_bound() if backend else nullcontext():
        for team in teams:  # Not through init_device_mesh, which calls split_group: XCCL has none.
            group = dist.new_group(list(team), timedelta(seconds=control.current().timeout_s), backend)
            mine = group if world.rank in team else mine
    return mine

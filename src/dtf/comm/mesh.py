"""The ranks as a grid with one dimension for each kind of parallelism."""

import functools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from dtf.comm import compat
from dtf.comm.group import of_island
from dtf.comm.world import island
from dtf.rpc import control
from dtf.rpc.connection import allow_connections

#: Neighbours along the last have consecutive ranks, and so share a machine: the kind with the most traffic is last.
DIMENSIONS = ("pipeline", "data", "sharded", "expert", "context", "tensor")
#: Gloo connects every pair of a group's ranks. In a larger group `on_host`, it connects only the pairs that talk.
_MOST_FULLY_CONNECTED = 32
_GLOO_LAZY_INIT = "TORCH_GLOO_LAZY_INIT"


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


def group_among(
    rank_lists: Sequence[Sequence[int]], *, on_host: bool = False, purpose: str = "", connect_all: bool = False
) -> Any:
    """Make a process group for each of `rank_lists`, and return this rank's, or None. All ranks call it together.

    Groups are shared, except between purposes. A group `on_host` carries CPU tensors, whatever the job's backend.
    If it is large, a rank is connected to its two neighbours, and in a group with a `purpose` to the first rank too.
    Its first `isend` to any other peer blocks until that peer turns to it. Ranks that send to several peers before
    they receive could deadlock, and so need `connect_all`.
    """
    backend = "gloo" if on_host and island().backend not in ("gloo", "mpi") else None
    lists = tuple(tuple(sorted(ranks)) for ranks in rank_lists if len(ranks) > 1)
    return _group(lists, backend, purpose, connect_all)


@functools.cache
def _group(rank_lists: tuple[tuple[int, ...], ...], backend: str | None, purpose: str, connect_all: bool) -> Any:
    world = island()
    if rank_lists == (tuple(range(world.size)),) and backend is None and not purpose:
        return of_island()
    size = next((len(ranks) for ranks in rank_lists if world.rank in ranks), 0)
    if (backend or world.backend) == "gloo":
        allow_connections(size)  # Even in a group that connects on demand, rank 0 may hear from all.
    with compat.default_group(of_island()):
        if backend is None:
            return _new_groups(rank_lists, None)
        is_on_demand = size > _MOST_FULLY_CONNECTED and not connect_all
        with compat.no_device_bound(), _connecting_on_demand(is_on_demand):
            group = _new_groups(rank_lists, backend)
    if is_on_demand:
        _connect_usual_peers(group, with_first_rank=bool(purpose))
    return group


def _new_groups(rank_lists: tuple[tuple[int, ...], ...], backend: str | None) -> Any:
    """Call `new_group` as if for each of `rank_lists`, and return this rank's group, or None.

    On NCCL each call splits the world's communicator, with all ranks taking part. So where it can, a rank makes a
    single call, for its own group, and the ranks' calls together are one split. The groups get the names that a call
    for each would give. `split_group` and `use_local_synchronization` would name them by how many groups a rank is in
    already, on which the ranks of a pipeline disagree; and XCCL has no `split_group`.
    """
    rank, timeout = island().rank, timedelta(seconds=control.current().timeout_s)
    if not _can_make_at_once(rank_lists):
        mine = None
        for ranks in rank_lists:
            group = dist.new_group(list(ranks), timeout, backend)
            mine = group if rank in ranks else mine
        return mine
    # A rank that is in no group takes part in the split too.
    index = next((index for index, ranks in enumerate(rank_lists) if rank in ranks), 0)
    compat.skip_groups(index)
    group = dist.new_group(list(rank_lists[index]), timeout, backend)
    compat.skip_groups(len(rank_lists) - index - 1)
    return group if rank in rank_lists[index] else None


def _can_make_at_once(rank_lists: tuple[tuple[int, ...], ...]) -> bool:
    # Torch's MPI backend, and the barrier that this variable asks for, need all ranks for each group.
    if len(rank_lists) < 2 or island().backend == "mpi" or os.environ.get("TORCH_DIST_INIT_BARRIER") == "1":
        return False
    are_disjoint = len(set().union(*rank_lists)) == sum(map(len, rank_lists))
    # A color is a hash. NCCL would make one communicator of two groups that have the same.
    return are_disjoint and len(set(map(compat.split_color, rank_lists))) == len(rank_lists)


def _connect_usual_peers(group: Any, *, with_first_rank: bool) -> None:
    """Connect the neighbours in Gloo's ring, which all-reduces and all-gathers use, while all ranks are here.

    Gloo waits five times the timeout for a first connection, and so would be slow to notice a rank that hangs.
    """
    value = torch.zeros(1, device="cpu")
    dist.all_reduce(value, group=group)
    if with_first_rank:
        values = [torch.empty_like(value) for _ in range(group.size())] if group.rank() == 0 else None
        dist.gather(value, values, group=group, group_dst=0)


@contextmanager
def _connecting_on_demand(wanted: bool) -> Iterator[None]:
    """Around the making of a Gloo group, which reads the variable. The user's own setting holds."""
    if not wanted or _GLOO_LAZY_INIT in os.environ:
        yield
        return
    os.environ[_GLOO_LAZY_INIT] = "1"
    try:
        yield
    finally:
        del os.environ[_GLOO_LAZY_INIT]

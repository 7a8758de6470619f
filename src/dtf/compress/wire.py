"""What a codec may ask of the ranks that it joins. Each call returns at once, with something to wait for."""

from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor

from dtf.comm import compat, duplex, islands
from dtf.comm.mesh import Axis
from dtf.metrics import traffic


@dataclass(frozen=True)
class Wire:
    axis: Axis

    @property
    def rank(self) -> int:
        return self.axis.rank

    @property
    def size(self) -> int:
        return self.axis.size

    def add(self, values: Tensor) -> Any:
        """Sum `values` over the ranks, in place."""
        if islands.current() is None:  # Else only what leaves the island is of interest.
            traffic.count(2 * values.nbytes * (self.size - 1) // self.size)
        return dist.all_reduce(values, group=self.axis.group, async_op=True)

    def gather(self, parts: Tensor) -> Any:
        """`parts` has one for each rank. This rank has filled in its own, and gets the others."""
        mine = parts[self.rank]
        traffic.count(mine.nbytes * (self.size - 1))
        if duplex.is_for_gloo(parts):
            return _Polled(self.axis, parts, mine.expand_as(parts))
        return compat.all_gather_into(parts.view(-1), mine.view(-1), self.axis.group, async_op=True)

    def swap(self, received: Tensor, parts: Tensor) -> Any:
        """Each rank gets its own of every rank's `parts`."""
        traffic.count(parts.nbytes * (self.size - 1) // self.size)
        if duplex.is_for_gloo(parts):
            received[self.rank] = parts[self.rank]
            return _Polled(self.axis, received, parts)
        return dist.all_to_all_single(received, parts, group=self.axis.group, async_op=True)


class _Polled(duplex.Swap):
    def __init__(self, axis: Axis, received: Tensor, parts: Tensor) -> None:
        super().__init__(received, parts, axis.group)
        # Sends and receives cannot be polled, but this can, and it travels behind them.
        mark = parts.new_zeros(axis.size)
        self._marker: Any = dist.all_to_all_single(mark.clone(), mark, group=axis.group, async_op=True)

    def is_completed(self) -> bool:
        return bool(self._marker.is_completed())

"""What a codec may ask of the ranks that it joins. Each call returns at once, with something to wait for."""

from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor

from dtf.comm import compat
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
        traffic.count(2 * values.nbytes * (self.size - 1) // self.size)
        return dist.all_reduce(values, group=self.axis.group, async_op=True)

    def gather(self, parts: Tensor) -> Any:
        """`parts` has one for each rank. This rank has filled in its own, and gets the others."""
        mine = parts[self.rank]
        traffic.count(mine.nbytes * (self.size - 1))
        if self.size == 2:  # Gloo's all-gather would go through a copy of both.
            lengths = [len(mine) * (rank != self.rank) for rank in range(2)]
            return dist.all_to_all_single(parts[1 - self.rank], mine, lengths, lengths, self.axis.group, async_op=True)
        return compat.all_gather_into(parts.view(-1), mine.view(-1), self.axis.group, async_op=True)

    def swap(self, received: Tensor, parts: Tensor) -> Any:
        """Each rank gets its own of every rank's `parts`."""
        traffic.count(parts.nbytes * (self.size - 1) // self.size)
        return dist.all_to_all_single(received, parts, group=self.axis.group, async_op=True)

"""All-gather and reduce-scatter that, on Gloo, use both directions of a link at once.

Gloo's own collectives for that send before they ask to receive. The request then queues behind their data, and a slow
link carries one direction at a time. And its reduce-scatter costs a whole all-reduce.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dtf.comm import compat
from dtf.comm.world import island


def is_for_gloo(tensor: Tensor) -> bool:
    """Whether Gloo would carry `tensor`."""
    return tensor.is_cpu and island().backend == "gloo"


class Swap:
    """An all-to-all made of sends and receives: `parts[r]` goes to rank r, which fills `received[r]`.

    The entry of `received` for this rank itself is left as it is.
    """

    def __init__(self, received: Tensor, parts: Tensor, group: Any) -> None:
        rank, size = group.rank(), group.size()
        others = [(rank + shift) % size for shift in range(1, size)] if parts.numel() else []
        self._works: list[Any] = [dist.irecv(received[at], group=group, group_src=at) for at in others]
        self._works += [dist.isend(parts[at], group=group, group_dst=at) for at in others]

    def wait(self) -> None:
        while self._works:
            self._works.pop().wait()


def gather_into(whole: Tensor, mine: Tensor, group: Any) -> None:
    """An all-gather of flat tensors."""
    if not is_for_gloo(mine):
        compat.all_gather_into(whole, mine, group)
        return
    parts = whole.view(group.size(), len(mine))
    swap = Swap(parts, mine.expand_as(parts), group)
    if (own := parts[group.rank()]).data_ptr() != mine.data_ptr():
        own.copy_(mine)
    swap.wait()


def sum_share_into(mine: Tensor, terms: Tensor, group: Any) -> None:
    """A reduce-scatter of flat tensors."""
    if not is_for_gloo(terms):
        compat.reduce_scatter_into(mine, terms, group=group)
        return
    parts = terms.view(group.size(), len(mine))
    swap = Swap(received := torch.empty_like(parts), parts, group)
    received[group.rank()] = parts[group.rank()]
    swap.wait()
    torch.sum(received, 0, out=mine)

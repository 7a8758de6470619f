"""Differentiable collectives for tensor, sequence and context parallelism, as in Megatron-LM's `mappings.py`.

In the backward pass each does its counterpart. Which one depends on whether the ranks go on to compute the same
thing from the whole tensor, and so each have its whole gradient, or different things, whose gradients add up.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dtf.checkpoint.torch.pieces import Span
from dtf.comm import duplex
from dtf.comm.mesh import Axis


class DimSharding:
    """How one dimension of a tensor is divided among the ranks of an axis: `spans[rank]` are that rank's ranges."""

    def __init__(self, axis: Axis, dim: int, spans: Sequence[Sequence[Span]]) -> None:
        self.axis, self.dim, self.spans = axis, dim, spans
        self.lengths = [sum(stop - start for start, stop in runs) for runs in spans]
        self.length, self._longest = sum(self.lengths), max(self.lengths)
        places = []
        for rank, runs in enumerate(spans):
            offset = 0
            for start, stop in runs:
                places.append((start, rank, offset, stop - start))
                offset += stop - start
        self._order = [place[1:] for place in sorted(places)]

    def along(self, dim: int) -> "DimSharding":
        """The same division, of another dimension."""
        return DimSharding(self.axis, dim, self.spans)

    def local_part(self, whole: Tensor, rank: int | None = None) -> Tensor:
        """Slice out a rank's part, with no communication. The gradient of the rest is zero."""
        runs = self.spans[self.axis.rank if rank is None else rank]
        return torch.cat([whole.narrow(self.dim, start, stop - start) for start, stop in runs], self.dim)

    def split(self, whole: Tensor) -> Tensor:
        """Take this rank's part of a replicated tensor. The backward pass all-gathers."""
        return _exchange(whole, self.local_part, self._all_gather)

    def join(self, part: Tensor) -> Tensor:
        """All-gather, for ranks that go on to compute the same. The backward pass takes this rank's part."""
        return _exchange(part, self._all_gather, self.local_part)

    def gather(self, part: Tensor) -> Tensor:
        """All-gather, for ranks that go on to compute different things. The backward pass reduce-scatters."""
        return _exchange(part, self._all_gather, self._reduce_scatter)

    def scatter(self, term: Tensor) -> Tensor:
        """Reduce-scatter the ranks' terms. The backward pass all-gathers."""
        return _exchange(term, self._reduce_scatter, self._all_gather)

    def _all_gather(self, part: Tensor) -> Tensor:
        mine = self._padded(part).contiguous()
        parts = mine.new_empty(self.axis.size, *mine.shape)
        duplex.gather_into(parts.view(-1), mine.view(-1), self.axis.group)
        return torch.cat([parts[rank].narrow(self.dim, at, length) for rank, at, length in self._order], self.dim)

    def _reduce_scatter(self, whole: Tensor) -> Tensor:
        parts = torch.stack([self._padded(self.local_part(whole, rank)) for rank in range(self.axis.size)]).contiguous()
        mine = parts.new_empty(parts.shape[1:])
        duplex.sum_share_into(mine.view(-1), parts.view(-1), self.axis.group)
        length = self.lengths[self.axis.rank]
        return mine if length == self._longest else mine.narrow(self.dim, 0, length).clone()

    def _padded(self, part: Tensor) -> Tensor:
        shape = list(part.shape)
        shape[self.dim] = self._longest - shape[self.dim]
        return torch.cat([part, part.new_zeros(shape)], self.dim) if shape[self.dim] else part


def reduce_from_tp_region(term: Tensor, axis: Axis) -> Tensor:
    """All-reduce in the forward pass, and identity in the backward: Megatron-LM's g (Shoeybi et al., 2019)."""
    return _exchange(term, lambda tensor: all_reduced(tensor, axis), _same)


def copy_to_tp_region(whole: Tensor, axis: Axis) -> Tensor:
    """Identity in the forward pass, and all-reduce in the backward: Megatron-LM's f (Shoeybi et al., 2019)."""
    return _exchange(whole, _same, lambda gradient: all_reduced(gradient, axis))


def scale_gradient(value: Tensor, factor: float) -> Tensor:
    """`value` itself, with its gradient multiplied."""
    return _exchange(value, _same, lambda gradient: gradient * factor)


def all_reduced(term: Tensor, axis: Axis) -> Tensor:
    """The sum of the ranks' terms, as a new tensor. Not differentiable."""
    result = term.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(result, group=axis.group)
    return result


def _same(value: Tensor) -> Tensor:
    return value.view_as(value)


def _exchange(value: Tensor, forward: Callable[[Tensor], Tensor], backward: Callable[[Tensor], Tensor]) -> Tensor:
    return _Exchange.apply(value, forward, backward)  # type: ignore[no-any-return, no-untyped-call]


class _Exchange(torch.autograd.Function):
    """Applies one function in the forward pass, and its counterpart to the gradient."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, forward: Any, backward: Any) -> Any:
        ctx.collectives = forward, backward
        return forward(value)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        forward, backward = ctx.collectives
        # Each is the other's counterpart, which a gradient penalty's second backward pass needs.
        return _exchange(gradient, backward, forward), None, None

"""Differentiable collectives for tensor, sequence and context parallelism, as in Megatron-LM's `mappings.py`.

In the backward pass each does its counterpart. Which one depends on whether the ranks go on to compute the same
thing from the whole tensor, and so each have its whole gradient, or different things, whose gradients add up.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dtf.checkpoint.format.shard_spec import Span
from dtf.comm import compat, duplex
from dtf.comm.mesh import Axis


class DimSharding:
    """How one dimension of a tensor is divided among the ranks of an axis: `spans[rank]` are that rank's ranges."""

    def __init__(self, axis: Axis, dim: int, spans: Sequence[Sequence[Span]]) -> None:
        self.axis, self.dim, self.spans = axis, dim, spans
        self.lengths = [sum(stop - start for start, stop in runs) for runs in spans]
        self.length = sum(self.lengths)
        places = []
        for rank, runs in enumerate(spans):
            offset = 0
            for start, stop in runs:
                places.append((start, rank, offset, stop - start))
                offset += stop - start
        self._order = [place[1:] for place in sorted(places)]
        self._is_even = self._order == [(rank, 0, self.lengths[0]) for rank in range(axis.size)]

    def local_part(self, whole: Tensor) -> Tensor:
        """Copy out this rank's part, with no communication. The gradient of the rest is zero."""
        runs = self.spans[self.axis.rank]
        return torch.cat([whole.narrow(self.dim, start, stop - start) for start, stop in runs], self.dim)

    def split(self, whole: Tensor) -> Tensor:
        """Take this rank's part of a replicated tensor. The backward pass all-gathers."""
        return _exchange(whole, self.local_part, self._all_gather)

    def join(self, part: Tensor) -> Tensor:
        """All-gather, for ranks that go on to compute the same. The backward pass takes this rank's part."""
        return _exchange(part, self._all_gather, self.local_part)

    def _all_gather(self, part: Tensor) -> Tensor:
        if self._is_even:
            return _all_gather(part, self.dim, self.axis)
        shape = list(part.shape)
        shape[self.dim] = max(self.lengths) - shape[self.dim]
        parts = _all_gather(torch.cat([part, part.new_zeros(shape)], self.dim)[None], 0, self.axis)
        return torch.cat([parts[rank].narrow(self.dim, at, length) for rank, at, length in self._order], self.dim)


def even_sharding(length: int, dim: int, axis: Axis) -> DimSharding:
    """The division of a dimension into `length` consecutive items for each rank."""
    return DimSharding(axis, dim, [[(rank * length, (rank + 1) * length)] for rank in range(axis.size)])


def gather_sequence(part: Tensor, axis: Axis) -> Tensor:
    """All-gather along dimension 1, for ranks that go on to compute different things. The backward reduce-scatters."""
    return _exchange(part, lambda x: _all_gather(x, 1, axis), lambda x: _reduce_scatter(x, 1, axis))


def reduce_scatter_sequence(term: Tensor, axis: Axis) -> Tensor:
    """Sum the ranks' terms, and keep this rank's part of dimension 1. The backward pass all-gathers."""
    return _exchange(term, lambda x: _reduce_scatter(x, 1, axis), lambda x: _all_gather(x, 1, axis))


def all_to_all(rows: Tensor, sent: list[int], received: list[int], axis: Axis) -> Tensor:
    """Send the next `sent[r]` rows to each rank r, and return the `received[r]` rows from each, in order."""
    return _exchange(
        rows, lambda x: _all_to_all(x, sent, received, axis), lambda x: _all_to_all(x, received, sent, axis)
    )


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


def as_autocast(x: Tensor) -> Tensor:
    """`x` in the type to which autocast would cast it for a matrix product, so that it travels in that type."""
    is_cast = x.dtype == torch.float32 and not x.is_meta and torch.is_autocast_enabled(x.device.type)
    return x.to(torch.get_autocast_dtype(x.device.type)) if is_cast else x


def _all_gather(part: Tensor, dim: int, axis: Axis) -> Tensor:
    dim %= part.dim()
    whole = part.new_empty(*part.shape[:dim], axis.size * part.shape[dim], *part.shape[dim + 1 :])
    gather_into = compat.all_gather_into if torch.compiler.is_compiling() else duplex.gather_into
    gather_into(whole.view(-1), part.reshape(-1).contiguous(), axis.group)
    if math.prod(part.shape[:dim]) == 1:
        return whole
    return torch.cat(whole.view(axis.size, *part.shape).unbind(), dim)


def _reduce_scatter(term: Tensor, dim: int, axis: Axis) -> Tensor:
    parts = torch.unflatten(term, dim, (axis.size, -1)).movedim(dim, 0).contiguous()
    mine = parts.new_empty(parts.shape[1:])
    sum_into = compat.reduce_scatter_into if torch.compiler.is_compiling() else duplex.sum_share_into
    sum_into(mine.view(-1), parts.view(-1), group=axis.group)
    return mine


def _all_to_all(rows: Tensor, sent: list[int], received: list[int], axis: Axis) -> Tensor:
    result = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(result, rows.contiguous(), received, sent, group=axis.group)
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

"""The sum of gradients over a model's peers: exact, or through a codec."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch import Tensor

from dtf.comm.mesh import Axis
from dtf.compress import async_ops
from dtf.compress.builtin import Sparse
from dtf.compress.codec import Compressor
from dtf.compress.codec_state import CodecState, FlatGradients, Slots
from dtf.compress.hierarchy import Hierarchy


class Reducer:
    """All-reduces one model's gradients over its data-parallel `peers`, exactly or through a codec.

    With sparse updates a gradient is summed only within its machine, and is scaled to stand for that of all peers.
    """

    def __init__(self, peers: Axis, tiers: Hierarchy | None = None, asked: Compressor | None = None) -> None:
        #: `asked` is the codec that the script named, even where there is nobody to send to.
        self.peers, self.tiers, self.asked = peers, tiers, asked
        self.codec = asked if tiers else None
        #: The codecs that dtf may choose from, if it was asked to.
        self.candidates: list[Compressor] = []
        #: Says what part of the model this rank holds. A residual suits only ranks with the same.
        self.place = ""
        self.memory = CodecState()
        self._exact: list[Any] = []
        self._scheduler = async_ops.AsyncOpScheduler(in_background=True) if tiers else None

    @staticmethod
    def idle() -> "Reducer":
        """A reducer for a module that has no peers."""
        return Reducer(Axis((0,), 0, None))

    @property
    def is_sparse(self) -> bool:
        return isinstance(self.codec, Sparse)

    @property
    def has_residuals(self) -> bool:
        return self.codec is not None and self.codec.error_feedback

    @property
    def worker(self) -> int | None:
        """This rank's number among those that compress."""
        return self.tiers.between.rank if self.tiers and self.tiers.between else None

    def for_copy(self) -> "Reducer":
        """A reducer for a copy of the model, with the same groups and codec but its own residuals."""
        clone = Reducer(self.peers, self.tiers, self.asked)
        clone.codec, clone.candidates, clone.place = self.codec, self.candidates, self.place
        clone._scheduler = self._scheduler  # It has the same groups.
        return clone

    def start(self, values: Tensor, slots: Slots, scale: float = 1.0) -> None:
        """Start to all-reduce `values * scale` in place, without blocking."""
        if self.codec is None or self._scheduler is None:
            self._exact.append(async_ops.all_reduce(values if scale == 1 else values.mul_(scale), self.peers))
        else:
            self._scheduler.add(self._collectives(self.codec, FlatGradients(values, scale, slots, self.memory)))

    def advance(self) -> None:
        """Continue the exchanges whose collectives have completed."""
        if self._scheduler is not None:
            self._scheduler.advance()

    def finish(self) -> None:
        """Wait for every all-reduce that `start` began."""
        if self.codec is not None and self._scheduler is not None:
            self._scheduler.finish()
        elif self._exact:
            works, self._exact = self._exact, []
            async_ops.wait_for(works)

    def take_back(self, name: str, total: Tensor) -> None:
        """Return an unused parameter's `total` to its residual: the sum holds old residuals, and is not applied."""
        if self.tiers and not self.is_sparse and (residual := self.memory.residuals.get(name)) is not None:
            residual.add_(total.nan_to_num(0, 0, 0), alpha=1 / self.tiers.workers)

    def sum_now(self, values: Tensor, slots: Slots) -> None:
        """All-reduce `values` in place, on the caller's stream."""
        if self.codec is None:
            async_ops.run([async_ops.all_reduce(values, self.peers)])
        else:
            async_ops.run(self._collectives(self.codec, FlatGradients(values, 1.0, slots, self.memory)))

    def sum_shares_now(self, values: Tensor, slots: Slots, out: Tensor) -> None:
        """Reduce-scatter `values` into `out` through the codec, on the caller's stream."""
        assert self.codec is not None and self.tiers is not None and self.tiers.between is not None
        load = FlatGradients(values, 1.0, slots, self.memory)
        async_ops.run(self.codec.reduce_scatter(load, self.tiers.between, out))

    def _collectives(self, codec: Compressor, load: FlatGradients) -> Iterator[Any]:
        assert self.tiers is not None
        values, inside = load.values, self.tiers.inside
        if self.is_sparse:
            if (scale := load.scale * self.peers.size / inside.size) != 1:
                values.mul_(scale)
            yield dist.all_reduce(values, group=inside.group, async_op=True) if inside.size > 1 else None
            return
        if self.tiers.workers == self.peers.size:
            yield from _among_leaders(codec, load, self.tiers.between)
            return
        if load.scale != 1:  # Before the sum, which could else overflow a narrow type.
            values.mul_(load.scale)
        among_leaders = _among_leaders(codec, replace(load, scale=1.0), self.tiers.between)
        # Every rank yields as often as a leader might, or their collectives would fall out of order.
        yield dist.reduce(values, inside.ranks[0], group=inside.group, async_op=True) if inside.size > 1 else None
        for _ in range(async_ops.MAX_COLLECTIVES - 2):
            yield next(among_leaders, None)
        left = list(among_leaders)
        assert not left
        yield dist.broadcast(values, inside.ranks[0], inside.group, async_op=True) if inside.size > 1 else None


def _among_leaders(codec: Compressor, load: FlatGradients, axis: Axis | None) -> Iterator[Any]:
    if axis is not None and codec.shrinks(load.values):
        yield from codec.all_reduce(load, axis)
    elif axis is not None:
        yield async_ops.all_reduce(load.values.mul_(load.scale), axis)

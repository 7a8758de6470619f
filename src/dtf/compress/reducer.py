"""The sum of gradients over a model's peers: exact, or through a codec."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch import Tensor

from dtf.comm.mesh import Axis
from dtf.compress import conveyor
from dtf.compress.builtin import Sparse
from dtf.compress.codec import Codec
from dtf.compress.memory import Load, Memory, Slots
from dtf.compress.tiers import Tiers
from dtf.compress.wire import Wire


class Reducer:
    """With sparse updates a gradient goes no further than its machine, and stands for that of all peers."""

    def __init__(self, peers: Axis, tiers: Tiers | None = None, asked: Codec | None = None) -> None:
        #: `asked` is the codec that the script named, even where there is nobody to send to.
        self.peers, self.tiers, self.asked = peers, tiers, asked
        self.codec = asked if tiers else None
        #: The codecs that dtf may choose from, if it was asked to.
        self.candidates: list[Codec] = []
        #: Says what part of the model this rank holds. A residual suits only ranks with the same.
        self.place = ""
        self.memory = Memory()
        self._exact: list[Any] = []
        self._conveyor = conveyor.Conveyor(aside=True) if tiers else None

    @staticmethod
    def idle() -> "Reducer":
        """For a module that has no peers."""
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
        return self.tiers.wire.rank if self.tiers and self.tiers.wire else None

    def twin(self) -> "Reducer":
        """For a copy of the model."""
        twin = Reducer(self.peers, self.tiers, self.asked)
        twin.codec, twin.candidates, twin.place = self.codec, self.candidates, self.place
        twin._conveyor = self._conveyor  # It has the same groups.
        return twin

    def start(self, values: Tensor, slots: Slots, scale: float = 1.0) -> None:
        """Begin to sum `values * scale` in place. It waits for nobody."""
        if self.codec is None or self._conveyor is None:
            self._exact.append(Wire(self.peers).add(values if scale == 1 else values.mul_(scale)))
        else:
            self._conveyor.add(self._trips(self.codec, Load(values, scale, slots, self.memory)))

    def advance(self) -> None:
        """Go on with what has arrived."""
        if self._conveyor is not None:
            self._conveyor.advance()

    def finish(self) -> None:
        if self.codec is None or self._conveyor is None:
            works, self._exact = self._exact, []
            if works:
                conveyor.wait_for(works)
        else:
            self._conveyor.finish()

    def take_back(self, name: str, total: Tensor) -> None:
        """The sum for a parameter that nobody has used is not applied, though it holds what was owed."""
        if self.tiers and not self.is_sparse and (residual := self.memory.residuals.get(name)) is not None:
            residual.add_(total.nan_to_num(0, 0, 0), alpha=1 / self.tiers.workers)

    def sum_now(self, values: Tensor, slots: Slots) -> None:
        """On the caller's stream."""
        load = Load(values, 1.0, slots, self.memory)
        conveyor.run([Wire(self.peers).add(values)] if self.codec is None else self._trips(self.codec, load))

    def sum_shares_now(self, values: Tensor, slots: Slots, out: Tensor) -> None:
        assert self.codec is not None and self.tiers is not None and self.tiers.wire is not None
        conveyor.run(self.codec._sum_shares(Load(values, 1.0, slots, self.memory), self.tiers.wire, out))

    def _trips(self, codec: Codec, load: Load) -> Iterator[Any]:
        assert self.tiers is not None
        values, inside = load.values, self.tiers.inside
        if self.is_sparse:
            if (scale := load.scale * self.peers.size / inside.size) != 1:
                values.mul_(scale)
            yield dist.all_reduce(values, group=inside.group, async_op=True) if inside.size > 1 else None
            return
        if self.tiers.workers == self.peers.size:
            yield from _between(codec, load, self.tiers.wire)
            return
        if load.scale != 1:  # Before the sum, which could else overflow a narrow type.
            values.mul_(load.scale)
        between = _between(codec, replace(load, scale=1.0), self.tiers.wire)
        # Every rank takes as many turns as a worker might, or their collectives would fall out of order.
        yield dist.reduce(values, inside.ranks[0], group=inside.group, async_op=True) if inside.size > 1 else None
        for _ in range(conveyor.MOST_TRIPS - 2):
            yield next(between, None)
        left = list(between)
        assert not left
        yield dist.broadcast(values, inside.ranks[0], inside.group, async_op=True) if inside.size > 1 else None


def _between(codec: Codec, load: Load, wire: Wire | None) -> Iterator[Any]:
    if wire is not None and codec._shrinks(load.values):
        yield from codec._sum(load, wire)
    elif wire is not None:
        yield wire.add(load.values.mul_(load.scale))

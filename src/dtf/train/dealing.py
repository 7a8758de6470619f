"""Across islands: which micro-batches of a step are this rank's."""

import time
from collections.abc import Collection, Sequence

from dtf.comm import compat
from dtf.comm.world import island
from dtf.parallel.tally import Fleet
from dtf.rounds.gauge import LEAST_SAMPLES, Capacity, Speed
from dtf.sampling.schedule import share
from dtf.train.data import MicroBatch, Share
from dtf.train.trainees import Trainees

#: Some places of a step's samples.
Lot = tuple[Share, range]


class Dealer:
    def __init__(self, fleet: Fleet, trainees: Trainees, micro_batch_size: int | None) -> None:
        self._fleet, self._islands, self._length = fleet, fleet.islands, micro_batch_size
        self._rank, self._size = trainees.parts.data_rank, trainees.parts.data_size
        weights = sum(compat.local(it).nbytes for replica in trainees.replicas for it in replica.parameters)
        self._capacity = Capacity(island().device, island().local_size, 3 * weights)
        self._speed, self._samples, self._since = Speed(), 0, self._busy_s()

    def deal(self, places: range, without: Collection[int] = ()) -> dict[int, range]:
        """By island. The same on all of them."""
        roster = self._fleet.roster
        return roster.deal(places, self._length or LEAST_SAMPLES, roster.able(self._islands.members, without))

    def foresee(self, samples: int) -> list[range]:
        """This rank's micro-batches of a coming step, unless the islands or their speeds change."""
        return self._cut(self.own(self.deal(range(samples))))

    def own(self, dealt: dict[int, range]) -> range:
        return dealt.get(self._islands.seat.island, range(0))

    def load(self, lots: Sequence[Lot]) -> list[MicroBatch]:
        """This rank's part of the island's `lots`. `done` follows."""
        batches = []
        for step, places in lots:
            assert step.load is not None
            ahead = {range(it.place, it.place + it.samples): it for it in step.micro_batches}
            batches += [ahead.get(part) or step.load(part) for part in self._cut(places)]
        if self._length is None:
            self._capacity.begin(max((it.samples for it in batches), default=0))
        return batches

    def done(self, samples: int) -> None:
        """The island has been through that many."""
        self._capacity.end()
        self._samples += samples

    def take_speed(self) -> float | None:
        """Since the last call."""
        samples, since, self._samples, self._since = self._samples, self._since, 0, self._busy_s()
        return self._speed.note(samples, self._since - since, time.monotonic())

    def _busy_s(self) -> float:
        return time.monotonic() - self._islands.waited_s

    def _cut(self, places: range) -> list[range]:
        grain = self._length or LEAST_SAMPLES
        grains = share(-(-len(places) // grain), self._rank, self._size)
        mine = places[grains.start * grain : grains.stop * grain]
        if self._length is None:
            return self._capacity.cut(mine)
        return [mine[start : start + grain] for start in range(0, len(mine), grain)]

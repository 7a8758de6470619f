"""Dividing each step's batch between islands by their speeds, and an island's part between its ranks."""

import time
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from dtf.comm import compat
from dtf.comm.world import island
from dtf.data.schedule import share
from dtf.data.sources import MicroBatch, RankBatch
from dtf.wan.estimators import LEAST_SAMPLES, MicroBatchSizer, SpeedEstimator
from dtf.wan.membership import Membership

if TYPE_CHECKING:  # It loads torch's compiler, which a script with only collectives does not need.
    from dtf.train.train_state import TrainState

#: A step's batch, and the positions of some of its samples.
Assignment = tuple[RankBatch, range]


class BatchAssigner:
    """Decides which samples of a step are this rank's, and measures the island's speed and memory to do so."""

    def __init__(self, membership: Membership, train_state: "TrainState", micro_batch_size: int | None) -> None:
        self._membership, self._client, self._micro_batch_size = membership, membership.client, micro_batch_size
        self._rank, self._size = train_state.parallel_state.data_rank, train_state.parallel_state.data_size
        weights = sum(compat.local(p).nbytes for grad_sync in train_state.grad_syncs for p in grad_sync.parameters)
        self._sizer = MicroBatchSizer(island().device, island().local_size, 3 * weights)
        self._speed, self._samples, self._since = SpeedEstimator(), 0, self._busy_s()

    def assign(self, places: range, without: Collection[int] = ()) -> dict[int, range]:
        """The positions that each island gets. Every island computes the same."""
        stats = self._membership.stats
        return stats.assign(
            places, self._micro_batch_size or LEAST_SAMPLES, stats.eligible(self._client.members, without)
        )

    def predict(self, samples: int) -> list[range]:
        """This rank's micro-batches of a coming step, unless the islands or their speeds change."""
        return self._cut(self.own(self.assign(range(samples))))

    def own(self, assigned: dict[int, range]) -> range:
        """This island's positions."""
        return assigned.get(self._client.seat.island, range(0))

    def load(self, assignments: Sequence[Assignment]) -> list[MicroBatch]:
        """This rank's part of the island's `assignments`. Call `count_done` after them."""
        batches = []
        for step, places in assignments:
            assert step.load is not None
            ahead = {range(batch.place, batch.place + batch.samples): batch for batch in step.micro_batches}
            batches += [ahead.get(part) or step.load(part) for part in self._cut(places)]
        if self._micro_batch_size is None:
            self._sizer.begin(max((batch.samples for batch in batches), default=0))
        return batches

    def count_done(self, samples: int) -> None:
        """Record that the island has trained on that many samples."""
        self._sizer.end()
        self._samples += samples

    def take_speed(self) -> float | None:
        """The island's speed, updated with the samples since the last call."""
        samples, since, self._samples, self._since = self._samples, self._since, 0, self._busy_s()
        return self._speed.update(samples, self._since - since, time.monotonic())

    def _busy_s(self) -> float:
        return time.monotonic() - self._client.waited_s

    def _cut(self, places: range) -> list[range]:
        grain = self._micro_batch_size or LEAST_SAMPLES
        grains = share(-(-len(places) // grain), self._rank, self._size)
        mine = places[grains.start * grain : grains.stop * grain]
        if self._micro_batch_size is None:
            return self._sizer.cut(mine)
        return [mine[start : start + grain] for start in range(0, len(mine), grain)]

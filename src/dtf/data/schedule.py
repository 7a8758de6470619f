"""The order of a data set's samples, and how they are cut into steps and into the micro-batches of each rank."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from dtf.seeds import derive

_BLOCK = 1 << 14
_ROUNDS = 6


def share(count: int, rank: int, size: int) -> range:
    """A rank's consecutive part of `count` items. Earlier ranks take the extra ones."""
    each, extra = divmod(count, size)
    return range(rank * each + min(rank, extra), (rank + 1) * each + min(rank + 1, extra))


@dataclass(frozen=True)
class Schedule:
    """Decides which samples make up each step, and which of them each data-parallel rank trains on."""

    batch_size: int
    micro_batch_size: int | None
    seed: int
    shuffle: bool
    epochs: int | None
    rank: int
    size: int
    #: False for an evaluation, which must leave the epoch of a data set that is also being trained on.
    sets_epoch: bool = True
    #: Across islands: given a step's number of samples, the micro-batches that this rank is likely to be assigned.
    assigner: Callable[[int], list[range]] | None = None
    #: Whether a step of fewer than `batch_size` samples is left out.
    drop_last: bool = False

    def assign(self, samples: int, rank: int | None = None) -> list[range]:
        """A rank's micro-batches, as places in a global batch of `samples`.

        They are consecutive and in rank order, which is what lets BatchNorm's statistics be merged exactly.
        """
        if self.assigner and rank is None:
            return self.assigner(samples)
        rank = self.rank if rank is None else rank
        length = self.micro_batch_size
        if length is None:
            places = share(samples, rank, self.size)
            return [places] if places else []
        numbers = share(-(-samples // length), rank, self.size)
        return [range(number * length, min((number + 1) * length, samples)) for number in numbers]

    def samples_per_step(self, rank: int) -> int:
        """How many samples of a full step a rank trains on."""
        return sum(map(len, self.assign(self.batch_size, rank)))

    def steps(self, length: int, epoch: int = 0, offset: int = 0) -> Iterator[tuple[int, range]]:
        """Each step from `offset` samples into `epoch` on: its epoch and positions. An epoch's last may be short."""
        while self.epochs is None or epoch < self.epochs:
            for first in self._starts(length, offset):
                yield epoch, range(first, min(first + self.batch_size, length))
            epoch, offset = epoch + 1, 0

    def count_steps(self, length: int, epoch: int = 0, offset: int = 0) -> int | None:
        """How many steps `steps` gives; None if they never end."""
        if self.epochs is None:
            return None
        if epoch >= self.epochs:
            return 0
        per_epoch = len(self._starts(length, 0))
        return len(self._starts(length, offset)) + (self.epochs - epoch - 1) * per_epoch

    def _starts(self, length: int, offset: int) -> range:
        """The first position of each step of an epoch, from `offset` on."""
        return range(offset, length - self.batch_size + 1 if self.drop_last else length, self.batch_size)

    def samples(self, length: int, epoch: int, positions: range) -> list[int]:
        """The data set's indices at `positions` of an epoch."""
        return shuffled(length, self.seed, epoch, positions) if self.shuffle else list(positions)


def shuffled(length: int, seed: int, epoch: int, positions: range) -> list[int]:
    """The samples at `positions` of an epoch's shuffle. Memory and time do not grow with `length`."""
    samples: list[int] = []
    for block in range(positions.start // _BLOCK, -(-positions.stop // _BLOCK)):
        first = block * _BLOCK
        part = slice(max(positions.start - first, 0), positions.stop - first)
        samples += _shuffled_block(length, seed, epoch, block)[part].tolist()
    return samples


@lru_cache(maxsize=4)
def _shuffled_block(length: int, seed: int, epoch: int, block: int) -> NDArray[np.uint64]:
    # A Feistel network permutes a square just large enough; values past the end are permuted again until they fit.
    # NumPy's own shuffle would need the whole epoch in memory, and may change between its releases.
    side = np.uint64(math.isqrt(length - 1) + 1)
    keys = [np.uint64(derive(seed, "order", epoch, number)) for number in range(_ROUNDS)]
    values = np.arange(block * _BLOCK, min((block + 1) * _BLOCK, length), dtype=np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        left, right = np.divmod(values[pending], side)
        for key in keys:
            left, right = right, (left + _splitmix64(right ^ key) % side) % side
        values[pending] = left * side + right
        pending = pending[values[pending] >= length]
    return values


def _splitmix64(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The mixing function of the SplitMix64 generator."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return values ^ (values >> np.uint64(31))

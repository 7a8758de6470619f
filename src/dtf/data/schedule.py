"""How a data set is cut into steps, and a step into the micro-batches of each rank."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from dtf.sampling.order import shuffled


def share(count: int, rank: int, size: int) -> range:
    """A rank's run of `count` items. Earlier ranks take the extra ones."""
    each, extra = divmod(count, size)
    start = rank * each + min(rank, extra)
    return range(start, start + each + (rank < extra))


@dataclass(frozen=True)
class Position:
    """A place in the data: `offset` samples into an epoch."""

    epoch: int = 0
    offset: int = 0


@dataclass(frozen=True)
class Schedule:
    batch_size: int
    micro_batch_size: int | None
    seed: int
    shuffle: bool
    epochs: int | None
    rank: int
    size: int
    #: False for an evaluation, which must leave the epoch of a data set that is also being trained on.
    sets_epoch: bool = True
    #: Across islands: from a step's samples, this rank's micro-batches as far as they can be foreseen.
    dealer: Callable[[int], list[range]] | None = None

    def deal(self, samples: int, rank: int | None = None) -> list[range]:
        """A rank's micro-batches, as places in a global batch of `samples`.

        They are consecutive and in rank order, which is what lets BatchNorm's statistics be merged exactly.
        """
        if self.dealer and rank is None:
            return self.dealer(samples)
        rank = self.rank if rank is None else rank
        length = self.micro_batch_size
        if length is None:
            places = share(samples, rank, self.size)
            return [places] if places else []
        numbers = share(-(-samples // length), rank, self.size)
        return [range(number * length, min((number + 1) * length, samples)) for number in numbers]

    def steps(self, length: int, start: Position) -> Iterator[tuple[int, range]]:
        """Each step from `start` on, as its epoch and its positions in it. An epoch's last may be short."""
        epoch, offset = start.epoch, start.offset
        while self.epochs is None or epoch < self.epochs:
            for first in range(offset, length, self.batch_size):
                yield epoch, range(first, min(first + self.batch_size, length))
            epoch, offset = epoch + 1, 0

    def count_steps(self, length: int, start: Position) -> int | None:
        """How many steps `steps` gives; None if they never end."""
        if self.epochs is None:
            return None
        if start.epoch >= self.epochs:
            return 0
        per_epoch = len(range(0, length, self.batch_size))
        return len(range(start.offset, length, self.batch_size)) + (self.epochs - start.epoch - 1) * per_epoch

    def samples(self, length: int, epoch: int, positions: range) -> list[int]:
        """The data set's indices at `positions` of an epoch."""
        return shuffled(length, self.seed, epoch, positions) if self.shuffle else list(positions)

"""Reads the shards of a `dtf.Stream`.

A *lane* is a fixed list of shards, read one after another. A shard is read in *blocks*, each of which is packed and
shuffled by itself. Nothing is carried from one block to the next, so a checkpoint stores no sample: a resume reads
the lane's current block again, and checks it against a few summaries.
"""

import copy
import random
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from dtf.comm import generators
from dtf.data.schedule import Schedule, shuffled
from dtf.data.sources import is_indexed
from dtf.data.stream.introspection import has_own_generator, has_shuffle_buffer, is_hf_dataset, stateful_parts
from dtf.data.stream.shards import Corpus
from dtf.data.stream.summaries import Comparison, Summary, summarise
from dtf.errors import UsageError
from dtf.log import get_logger
from dtf.seeds import derive

_SUMMARIES, _INDICES_AT_ONCE = 4, 4096

log = get_logger("dtf.stream", all_ranks=True)


class Cursor(NamedTuple):
    """Where a lane stands. A checkpoint stores these fields."""

    epoch: int
    #: The shards that the lane has finished in that epoch.
    finished: int = 0
    #: How many samples the shard gave before the current block, and its `state_dict` then, or None.
    start: int = 0
    state: Any = None
    #: Summaries of some samples of the block. None before the first block and after the last.
    summaries: list[Summary] | None = None
    #: The samples that have been taken from the block.
    used: int = 0


class Block(NamedTuple):
    """Samples in the order for training, with the fields of a `Cursor` that lead back to them."""

    start: int
    state: Any
    summaries: list[Summary]
    samples: list[Any]


class ShardReader:
    """One pass over one shard, block by block."""

    def __init__(self, corpus: Corpus, index: int, epoch: int, seed: int, schedule: Schedule) -> None:
        self._corpus, self._shuffles = corpus, schedule.shuffle
        self._seed = derive(seed, "shard", epoch, index)
        generators.seed(self._seed)
        self._shard = shard = corpus.make_unshuffled(index) if schedule.shuffle else corpus.make(index)
        if schedule.sets_epoch and hasattr(shard, "set_epoch"):
            shard.set_epoch(epoch)
        self._is_indexed = is_indexed(shard)
        has_methods = hasattr(shard, "state_dict") and hasattr(shard, "load_state_dict")
        may_use_state = has_methods and not (self._is_indexed or corpus.keeps_state)
        self._has_state = may_use_state and not (has_shuffle_buffer(shard) or has_own_generator(shard))
        #: `datasets` returns to a state by making some samples again, which would be under a later block's seed.
        self._replays = self._has_state and any(map(is_hf_dataset, stateful_parts(shard)))
        self._samples: Iterator[Any] | None = None
        #: The shard's index, and how many samples it has given.
        self.index, self.count = index, 0

    def jump(self, cursor: Cursor, *, trusts_state: bool) -> None:
        """Before the first block: go to the cursor's block, if that is possible without reading."""
        if self._is_indexed:
            self.count = cursor.start
        elif trusts_state and self._has_state and cursor.state is not None:
            self._shard.load_state_dict(copy.deepcopy(cursor.state))
            self.count = cursor.start

    def next_block(self) -> Block | None:
        """None at the end of the shard."""
        start = self.count
        is_under_way = self._samples is not None
        state = copy.deepcopy(self._shard.state_dict()) if self._has_state and is_under_way else None
        generators.seed(seed := derive(self._seed, "block", start))
        if self._samples is None:
            # A chain that has ended stays so, where a shard's own iterator might begin again.
            self._samples = chain(self._by_index(start) if self._is_indexed else self._shard)
        given, samples = self._take(self._samples)
        if not given:
            return None
        if self._has_state and self._replays:
            drawn = generators.next_draws()
            generators.seed(seed)
            self._has_state = drawn == generators.next_draws()
        self.count += len(given)
        summaries = [summarise(given[number * (len(given) - 1) // (_SUMMARIES - 1)]) for number in range(_SUMMARIES)]
        if self._shuffles:  # Unlike `shuffle`, `random` gives the same in every release of Python.
            order = random.Random(derive(self._seed, "order", start))
            samples = sorted(samples, key=lambda _: order.random())
        return Block(start, state, summaries, samples)

    def _take(self, source: Iterator[Any]) -> tuple[list[Any], list[Any]]:
        """What the shard gives for one block, and the samples for training, which are rows if it is packed."""
        corpus, given, samples = self._corpus, list[Any](), list[Any]()
        # The open shards' blocks together are as large as the shuffle buffer that they replace.
        least = corpus.shuffle_buffer / corpus.lanes if self._shuffles else 0
        while not given or len(given) < least:
            if corpus.packer is None:
                more = rows = list(islice(source, corpus.buffer_size))
            else:
                more, rows = corpus.packer.take(source, corpus.buffer_size, self.count + len(given), self.index)
            if not more:
                break
            given += more
            samples += rows
        return given, samples

    def _by_index(self, start: int) -> Iterator[Any]:
        shard, length, seed, shuffles = self._shard, len(self._shard), self._seed, self._shuffles
        parts = (range(length)[first : first + _INDICES_AT_ONCE] for first in range(start, length, _INDICES_AT_ONCE))
        return (shard[index] for part in parts for index in (shuffled(length, seed, 0, part) if shuffles else part))


class Lane:
    """Reads every `corpus.lanes`-th shard of an epoch's order. An endless lane then goes on to its next epoch."""

    def __init__(
        self, corpus: Corpus, number: int, seed: int, schedule: Schedule, cursor: Cursor, *, is_endless: bool
    ) -> None:
        self._corpus, self._number, self._seed, self._schedule = corpus, number, seed, schedule
        self._is_endless, self._length = is_endless, len(range(number, corpus.shards, corpus.lanes))
        self._reader: ShardReader | None = None
        self._block: list[Any] = []
        self.cursor = cursor

    @property
    def has_ended(self) -> bool:
        """Whether `take` has come to the end of the epoch."""
        return self.cursor.finished == self._length

    def take(self, count: int) -> list[Any]:
        """The next samples: fewer at the end of the epoch."""
        samples: list[Any] = []
        while len(samples) < count and (self.cursor.used < len(self._block) or self._read_block()):
            more = self._block[self.cursor.used : self.cursor.used + count - len(samples)]
            self.cursor = self.cursor._replace(used=self.cursor.used + len(more))
            samples += more
        return samples

    def resume(self, *, allows_changes: bool) -> Iterator[None]:
        """Read the cursor's block again. Yields after each block that it has to skip on the way."""
        cursor = self.cursor
        if cursor.summaries is None:
            return
        for trusts_state in (True, False):
            self._reader = reader = self._open()
            try:
                reader.jump(cursor, trusts_state=trusts_state)
                while reader.count < cursor.start and reader.next_block():
                    yield
                block = reader.next_block()
            except (LookupError, TypeError):  # A state that does not fit. `datasets` loads one only once it reads.
                if cursor.state is None or not trusts_state:
                    raise
                block = None
            self._block = block.samples if block else []
            pairs = list(zip(cursor.summaries, block.summaries, strict=True)) if block else []
            comparison = Comparison(pairs, has_arrived=block is not None)
            if comparison.has_same_samples(frozenset()):
                return
            if cursor.state is None or not trusts_state:
                break
            log.warning("The state_dict of shard %d does not restore it, so it is read from its start.", reader.index)
        if not (allows_changes or comparison.has_same_order()):
            raise UsageError(
                f"Shard {reader.index} of the stream does not give the samples that this run had read: its data, its "
                "order or its processing has changed. Restore it, use another directory for a new run, or pass "
                "allow_changes=True to go on with this one."
            )
        log.warning("Shard %d has changed. The run goes on at the same place in it.", reader.index)
        self.cursor = cursor._replace(state=None, summaries=block.summaries if block else cursor.summaries)

    def _read_block(self) -> bool:
        """Go on to the next block that has a sample, if there is one."""
        opened = set()
        while not self.has_ended:
            if self._reader is None:
                self._reader = self._open()
                opened.add(self._reader.index)
            epoch, finished = self.cursor[:2]
            if block := self._reader.next_block():
                self._block, self.cursor = (
                    block.samples,
                    Cursor(epoch, finished, block.start, block.state, block.summaries),
                )
                if block.samples:
                    return True
                continue
            self._reader, self._block, self.cursor = None, [], Cursor(epoch, finished + 1)
            if self._is_endless and self.has_ended:
                self.cursor = Cursor(epoch + 1)
            if self._is_endless and len(opened) == self._corpus.shards:
                raise UsageError(
                    "One stream of the mixture gives no sample. If it can be read only once, as a generator can, "
                    "pass a dtf.Stream that makes it anew."
                )
        return False

    def _open(self) -> ShardReader:
        corpus, (epoch, finished) = self._corpus, self.cursor[:2]
        place = self._number + finished * corpus.lanes
        if self._schedule.shuffle:
            (index,) = shuffled(corpus.shards, self._seed, epoch, range(place, place + 1))
        else:  # An endless lane that kept its shards would repeat a short shard more often than a long one.
            index = (place + epoch) % corpus.shards if self._is_endless else place
        return ShardReader(corpus, index, epoch, self._seed, self._schedule)

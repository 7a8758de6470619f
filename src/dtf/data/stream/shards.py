"""`dtf.Stream`, which describes a stream in shards, and the shards of other iterable data sets."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any, Protocol

from dtf.data.sources import is_indexed
from dtf.data.stream.introspection import (
    copy_of,
    has_unseeded_shuffle,
    is_hf_dataset,
    is_safe_to_shard,
    is_split_by_node,
    remove_shuffle_buffers,
    shuffle_buffer_size,
)
from dtf.errors import UsageError, require_int

UNSEEDED_SHUFFLE = (
    "This stream is shuffled with no seed, so each rank and each restart would read it in another order. "
    "Give shuffle() a seed below 2**64, such as seed=0."
)


class Packer(Protocol):
    """Turns a shard's documents into rows. Its `repr` is stored in checkpoints, and compared on a resume."""

    def take(self, documents: Iterator[Any], rows: int, first: int, shard: int) -> tuple[list[Any], list[Any]]:
        """Reads enough documents for about that many rows, and returns both. `first` numbers the first document."""


@dataclass(frozen=True)
class Corpus:
    """One set of shards. A mixture has several."""

    make: Callable[[int], Any]
    shards: int
    buffer_size: int
    open_shards: int
    weight: float = 1.0
    packer: Packer | None = None
    #: The `datasets` stream that dtf has made these shards of. The script may have given each rank another one.
    hf_dataset: Any = None
    #: Whether that stream's functions keep state, so that only reading it from its start gives its samples.
    keeps_state: bool = False
    #: The size of that stream's shuffle buffer, if it has one. No state holds it, so dtf shuffles blocks in its place.
    shuffle_buffer: int = 0

    @property
    def lanes(self) -> int:
        """How many shards are open at a time, on all ranks together."""
        return min(self.shards, self.open_shards)

    def make_unshuffled(self, index: int) -> Any:
        """A shard without the shuffle buffer that dtf replaces."""
        shard = self.make(index)
        if self.shuffle_buffer:
            remove_shuffle_buffers(shard)
        return shard

    def with_state(self) -> "Corpus":
        """Its `datasets` stream as one shard, which functions that keep state need."""
        return replace(self, make=partial(_whole, self.hf_dataset, False), shards=1, shuffle_buffer=0, keeps_state=True)


class Stream:
    """A stream in `shards` shards, of which each rank reads only its own. `make(index)` returns a new iterable of one
    shard's samples. Up to `open_shards` are read side by side, and each is shuffled `buffer_size` samples at a time.
    """

    def __init__(
        self, make: Callable[[int], Any], shards: int, *, buffer_size: int = 64, open_shards: int = 64
    ) -> None:
        if not callable(make):
            raise UsageError(f"Stream needs a function from a shard's index to its samples, not {make!r:.60}.")
        shards, buffer_size = require_int("shards", shards), require_int("buffer_size", buffer_size)
        self._corpora = [Corpus(make, shards, buffer_size, require_int("open_shards", open_shards))]

    @staticmethod
    def mix(streams: Sequence[Any], weights: Sequence[float]) -> "Stream":
        """An endless stream with samples from `streams` in proportion to `weights`. Each starts again when it ends."""
        are_positive = all(isinstance(weight, Real) and 0 < weight < math.inf for weight in weights)
        if not streams or len(streams) != len(weights) or not are_positive:
            raise UsageError(f"Give each of the {len(streams)} streams one weight above 0, not {weights!r:.80}.")
        return stream_of(
            [
                replace(corpus, weight=corpus.weight * float(weight / sum(weights)))
                for stream, weight in zip(streams, weights, strict=True)
                for corpus in corpora_of(stream)
            ]
        )

    def __iter__(self) -> Iterator[Any]:
        """All samples, shard after shard, for a look at them outside a `Run`."""
        for corpus in self._corpora:
            for index in range(corpus.shards):
                shard, count = corpus.make(index), 0
                samples = map(shard.__getitem__, range(len(shard))) if is_indexed(shard) else iter(shard)
                if corpus.packer is None:
                    yield from samples
                    continue
                while (taken := corpus.packer.take(samples, corpus.buffer_size, count, index))[0]:
                    count += len(taken[0])
                    yield from taken[1]


def stream_of(corpora: list[Corpus]) -> Stream:
    """The stream that mixes `corpora`."""
    stream = Stream.__new__(Stream)
    stream._corpora = corpora
    return stream


def corpora_of(dataset: Any) -> list[Corpus]:
    """The corpora of a `Stream`. A `datasets` stream keeps its shards if it can. Any other data set is one shard."""
    if isinstance(dataset, Stream):
        return dataset._corpora
    if is_split_by_node(dataset):
        raise UsageError(
            "dtf divides this stream among the ranks, so after split_dataset_by_node samples would be lost. "
            "Give every rank the whole stream."
        )
    if has_unseeded_shuffle(dataset):
        raise UsageError(UNSEEDED_SHUFFLE)
    if is_hf_dataset(dataset) and is_safe_to_shard(dataset):
        (corpus,) = corpora_of(Stream(partial(dataset.shard, dataset.num_shards), dataset.num_shards))
        return [replace(corpus, hf_dataset=dataset, shuffle_buffer=shuffle_buffer_size(dataset))]
    return [as_one_shard(dataset)]


def as_one_shard(dataset: Any) -> Corpus:
    """Any data set as a corpus of one shard."""
    (corpus,) = corpora_of(Stream(partial(_whole, dataset, is_indexed(dataset)), 1))
    return replace(corpus, hf_dataset=dataset if is_hf_dataset(dataset) else None)


def in_own_order(dataset: Any) -> Any:
    """The data set, read shard after shard if it is a `Stream`."""
    if not isinstance(dataset, Stream):
        return dataset
    return stream_of([replace(corpus, open_shards=1) for corpus in corpora_of(dataset)])


def _whole(dataset: Any, has_index: bool, _: int) -> Any:
    """A data set as its own only shard. An iterable is copied, since reading it may change its state."""
    copied = None if has_index else copy_of(dataset)
    return dataset if copied is None else copied

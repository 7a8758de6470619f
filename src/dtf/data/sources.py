"""The interface between the training loop and its data, and the source for map-style data sets."""

import copy
import itertools
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset, default_collate

from dtf.comm import generators
from dtf.comm.batches import map_tensors
from dtf.data.fingerprint import Fingerprint, take_fingerprint
from dtf.data.schedule import Schedule
from dtf.data.workers import call_in_worker, in_workers
from dtf.errors import UsageError
from dtf.rpc import control
from dtf.seeds import derive

Collate = Callable[[list[Any]], Any]

_COLLATED_SAMPLES = 4


class MicroBatch(NamedTuple):
    """The data of one forward pass."""

    #: Where it starts in the global batch, which is the same on any number of ranks.
    place: int
    samples: int
    data: Any


@dataclass(frozen=True)
class RankBatch:
    """One rank's part of one step."""

    epoch: int
    #: In the whole step, on all ranks.
    samples: int
    micro_batches: list[MicroBatch]
    #: Where the data goes on after this step; it is stored in checkpoints.
    position: dict[str, Any]
    #: Across islands, a rank may be assigned other places than it expected. This loads the micro-batch at such places.
    load: Callable[[range], MicroBatch] | None = None
    #: Across islands, the fingerprint of a stream's last sample, by which they check that they read the same stream.
    mark: int | None = None
    #: Gives the batch at those places of the step, for a rank that has no sample. A stream cannot.
    load_filler: Callable[[range], Any] | None = None


class Source(Protocol):
    """Where the training loop gets each step's data."""

    @property
    def length(self) -> int | None:
        """The samples in an epoch, if that is known."""

    def batches(self, position: dict[str, Any]) -> Generator[RankBatch, None, None]:
        """This rank's batch for each step after `position`. An empty position is the start."""


def is_indexed(dataset: Any) -> bool:
    """True for a map-style data set and False for an iterable one. Anything else is an error."""
    if isinstance(dataset, DataLoader):
        raise UsageError("Give the data set itself, not a DataLoader: loader.dataset, with collate_fn= if needed.")
    indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if isinstance(dataset, str | bytes | Mapping) or not (indexed or isinstance(dataset, Iterable)):
        raise UsageError(
            f"A {type(dataset).__name__} is not a data set. Give one with __getitem__ and __len__, or an iterable."
        )
    return indexed and not isinstance(dataset, IterableDataset)


class NoData:
    """The `Source` for a run without a data set: a micro-batch is the range of places that it covers."""

    length = None

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule

    def batches(self, position: dict[str, Any]) -> Generator[RankBatch, None, None]:
        samples = self._schedule.batch_size
        while True:
            micro_batches = [_range_batch(places) for places in self._schedule.assign(samples)]
            yield RankBatch(0, samples, micro_batches, {}, _range_batch, load_filler=lambda places: places)


def _range_batch(places: range) -> MicroBatch:
    return MicroBatch(places.start, len(places), places)


class IndexedData(Dataset[Any]):
    """The `Source` for a map-style data set.

    It is a torch Dataset itself, which maps a step to that step's micro-batches, so that loader workers can run it.
    """

    def __init__(self, dataset: Any, schedule: Schedule, collate: Collate | None, workers: int, pin: bool) -> None:
        self.length = len(dataset)
        if not self.length:
            raise UsageError("The data set is empty.")
        if schedule.drop_last and self.length < schedule.batch_size:
            raise UsageError(
                f"The data set has {self.length} samples, so drop_last=True leaves no step of {schedule.batch_size}. "
                "Lower batch_size, or leave out drop_last."
            )
        self._dataset, self._schedule, self._collate = dataset, schedule, collate
        self._workers, self._pin = workers, pin
        self._epoch: int | None = None

    def batches(self, position: dict[str, Any]) -> Generator[RankBatch, None, None]:
        steps, tasks = itertools.tee(self._schedule.steps(self.length, **position))
        keys = ((epoch, positions, self._places_to_load(len(positions))) for epoch, positions in tasks)
        loaded = in_workers(self, keys, self._workers, self._pin) if self._workers else (self[key] for key in keys)
        try:
            for (epoch, positions), micro_batches in zip(steps, loaded, strict=True):
                position = {"epoch": epoch, "offset": positions.stop}
                load = partial(self._load_micro_batch, epoch, positions)
                prefetched = micro_batches.pop() if self._prefetches_filler(len(positions)) else None
                load_filler = partial(self._load_filler, epoch, positions, prefetched)
                yield RankBatch(epoch, len(positions), micro_batches, position, load, load_filler=load_filler)
        finally:
            loaded.close()

    def _prefetches_filler(self, samples: int) -> bool:
        """Whether this rank gets no sample of such a step, so that its idle workers can load filler ahead."""
        return self._workers > 0 and self._schedule.assigner is None and not self._schedule.assign(samples)

    def _places_to_load(self, samples: int) -> list[range]:
        if not self._prefetches_filler(samples):
            return self._schedule.assign(samples)
        return [next(places for rank in range(self._schedule.size) for places in self._schedule.assign(samples, rank))]

    def _load_filler(self, epoch: int, positions: range, prefetched: MicroBatch | None, places: range) -> Any:
        """Loads it in a worker if there are any, since the data set may open files that no process must inherit."""
        if prefetched is not None:
            return prefetched.data
        if places.stop > len(positions):  # Across islands, a rank may be making up for an earlier step.
            places = range(min(len(places), len(positions)))
        key = (epoch, positions, [places])
        with generators.preserved():
            (loaded,) = in_workers(self, [key], 1, self._pin) if self._workers else [self[key]]
        return loaded[0].data

    def _load_micro_batch(self, epoch: int, positions: range, places: range) -> MicroBatch:
        return self[epoch, positions, [places]][0]

    def __getitem__(self, step: tuple[int, range, list[range]]) -> list[MicroBatch]:
        epoch, positions, ranges = step
        if self._schedule.sets_epoch and epoch != self._epoch and hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(epoch)
        self._epoch = epoch
        return [
            MicroBatch(places.start, len(places), self._load(epoch, positions[places.start : places.stop]))
            for places in ranges
        ]

    def _load(self, epoch: int, positions: range) -> Any:
        seed = self._schedule.seed
        indices = self._schedule.samples(self.length, epoch, positions)
        if self._collate is None and (batch := _index_at_once(self._dataset, indices)) is not None:
            return batch
        samples = []
        for index in indices:
            generators.seed(derive(seed, "sample", epoch, index))
            samples.append(self._dataset[index])
        # A random collate_fn goes on from the last sample's generators, which suits any number of ranks.
        return (self._collate or default_collate)(samples)


def _index_at_once(dataset: Any, indices: list[int]) -> Any:
    """The collated batch of a data set that is nothing but tensors, and so has no randomness to seed."""
    if type(dataset) is Subset:
        return _index_at_once(dataset.dataset, [int(dataset.indices[index]) for index in indices])
    if type(dataset) is TensorDataset:
        index = torch.from_numpy(np.array(indices))
        return [tensor[index] for tensor in dataset.tensors]
    return dataset[indices] if type(dataset) is torch.Tensor else None


def fingerprints_of(dataset: Any, collate: Any, *, in_worker: bool) -> list[Fingerprint]:
    """Fingerprints of the samples and of a few collated batches; empty except on rank 0 with a map-style data set."""
    has_items = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if control.current().rank or not has_items or isinstance(dataset, IterableDataset) or not len(dataset):
        return [[], []]
    probe = _Probe(dataset, collate or default_collate)
    with generators.preserved():
        return call_in_worker(probe.fingerprints) if in_worker else probe.fingerprints()


@dataclass
class _Probe:
    """Takes the fingerprints of a data set with its collate_fn."""

    dataset: Any
    collate: Any

    def fingerprints(self) -> list[Fingerprint]:
        samples = take_fingerprint(self.dataset, generators.seed)
        return [samples, take_fingerprint(self.dataset, generators.seed, self._collated, _COLLATED_SAMPLES)]

    def _collated(self, sample: Any) -> Any:
        """Collates copies with a copy of the collate_fn, since that may change its samples or count its calls."""
        return copy.copy(self.collate)([copy.deepcopy(map_tensors(torch.Tensor.clone, sample)) for _ in range(2)])

"""A data set as a sequence of shares: what one rank gets of each step."""

import itertools
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset, default_collate

from dtf.comm import generators
from dtf.errors import UsageError
from dtf.sampling.schedule import Position, Schedule
from dtf.sampling.seeds import derive
from dtf.train.workers import in_workers

Collate = Callable[[list[Any]], Any]


class MicroBatch(NamedTuple):
    #: Where it starts in the global batch, which is the same on any number of ranks.
    place: int
    samples: int
    data: Any


@dataclass(frozen=True)
class Share:
    epoch: int
    #: In the whole step, on all ranks.
    samples: int
    micro_batches: list[MicroBatch]
    #: Where the data goes on after this step; it is stored in checkpoints.
    position: dict[str, Any]
    #: Across islands, where a rank may be dealt other places after all: what loads those, and a stream's fingerprint.
    load: Callable[[range], MicroBatch] | None = None
    mark: int | None = None


class Source(Protocol):
    @property
    def length(self) -> int | None: ...

    def count_steps(self, position: dict[str, Any]) -> int | None:
        """How many shares are left, if that is known and finite."""

    def shares(self, position: dict[str, Any]) -> Generator[Share, None, None]:
        """The shares after `position`; an empty one is the start."""


def is_indexed(dataset: Any) -> bool:
    if isinstance(dataset, DataLoader):
        raise UsageError("Give the data set itself, not a DataLoader: loader.dataset, with collate_fn= if needed.")
    indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if isinstance(dataset, str | bytes | Mapping) or not (indexed or isinstance(dataset, Iterable)):
        raise UsageError(
            f"A {type(dataset).__name__} is not a data set. Give one with __getitem__ and __len__, or an iterable."
        )
    return indexed and not isinstance(dataset, IterableDataset)


class NoData:
    """Steps without a data set: a micro-batch is the range of places that it covers."""

    length = None

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule

    def count_steps(self, position: dict[str, Any]) -> None:
        return None

    def shares(self, position: dict[str, Any]) -> Generator[Share, None, None]:
        samples = self._schedule.batch_size
        while True:
            yield Share(0, samples, list(map(_of_places, self._schedule.deal(samples))), {}, _of_places)


def _of_places(places: range) -> MicroBatch:
    return MicroBatch(places.start, len(places), places)


class IndexedData(Dataset[Any]):
    """A map-style data set. As a torch Dataset itself, it maps a step to that step's micro-batches."""

    def __init__(self, dataset: Any, schedule: Schedule, collate: Collate | None, workers: int, pin: bool) -> None:
        self.length = len(dataset)
        if not self.length:
            raise UsageError("The data set is empty.")
        self._dataset, self._schedule, self._collate = dataset, schedule, collate
        self._workers, self._pin = workers, pin
        self._epoch: int | None = None

    def count_steps(self, position: dict[str, Any]) -> int | None:
        return self._schedule.count_steps(self.length, Position(**position))

    def shares(self, position: dict[str, Any]) -> Generator[Share, None, None]:
        steps, tasks = itertools.tee(self._schedule.steps(self.length, Position(**position)))
        keys = ((epoch, positions, self._schedule.deal(len(positions))) for epoch, positions in tasks)
        loaded = in_workers(self, keys, self._workers, self._pin) if self._workers else (self[key] for key in keys)
        try:
            for (epoch, positions), micro_batches in zip(steps, loaded, strict=True):
                position, load = {"epoch": epoch, "offset": positions.stop}, partial(self._one, epoch, positions)
                yield Share(epoch, len(positions), micro_batches, position, load)
        finally:
            loaded.close()

    def _one(self, epoch: int, positions: range, places: range) -> MicroBatch:
        return self[epoch, positions, [places]][0]

    def __getitem__(self, step: tuple[int, range, list[range]]) -> list[MicroBatch]:
        epoch, positions, dealt = step
        if self._schedule.sets_epoch and epoch != self._epoch and hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(epoch)
        self._epoch = epoch
        return [
            MicroBatch(places.start, len(places), self._load(epoch, positions[places.start : places.stop]))
            for places in dealt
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

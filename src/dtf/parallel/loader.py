"""`model.shard(loader)`: each rank's part of every batch of a plain loop's loader."""

import itertools
import zlib
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeGuard

import torch
from torch.utils.data import DataLoader, IterableDataset

from dtf.comm import compat, generators
from dtf.comm.batches import fingerprint, to_device
from dtf.comm.collectives import broadcast
from dtf.comm.world import coordinator, init, island
from dtf.data.schedule import share
from dtf.errors import UsageError
from dtf.parallel import batch_split, scaling
from dtf.parallel.loss_weight import has_ignored_labels
from dtf.parallel.plain_backward import watch_backward
from dtf.parallel.scaling import BatchWeight
from dtf.seeds import derive

#: A batch, how many of its samples count, and how many count on all ranks together.
_Part = tuple[Any, int, int]
_LOADER_OPTIONS = (
    "num_workers",
    "collate_fn",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)
_MOST_LISTED_BATCHES = 10**7
_CANNOT_CUT = (
    "model.shard cannot tell where these batches hold their samples: their fields differ in length, a list may be "
    "one of samples or of fields, or the model has layers with batch_first=False. Give it a DataLoader with "
    "batch_size= and collate_fn=, or if every tensor holds all samples, use model.shard(batches, batch_dim=...)."
)


class _Measured(NamedTuple):
    """A whole batch and where it holds its samples, as `MeasuringCollate` gives them. With no samples: the end."""

    batch: Any = None
    samples: int = 0
    dims: batch_split.Dims = None
    #: The samples before collation, in place of a batch that cannot be cut.
    rows: list[Any] | None = None


class _BatchReport(NamedTuple):
    """What a rank tells rank 0 about the batch that it has read. It travels as a list."""

    data_rank: int
    samples: int
    fingerprint: int | None


class _SeededIndices(list[int]):
    """A batch's indices. Unpickled in a worker, they seed it, so that a resumed epoch has the same augmentation."""

    def __init__(self, indices: list[int], seed: int) -> None:
        super().__init__(indices)
        self._seed = seed

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_worker, (self._seed, list(self))


def _seed_worker(seed: int, indices: list[int]) -> list[int]:
    generators.seed(seed)
    return indices


class ShardedLoader:
    """The loader's batches are global: every rank gets its part of each, on the device.

    Gradients are weighted by the size of that part. A rank with no sample gets filler of weight 0.
    Put it in a Checkpointer's `state` to resume inside an epoch.
    """

    def __init__(self, loader: Iterable[Any], rank: int, size: int, batch_dim: int | None, is_time_first: bool) -> None:
        """`batch_dim` holds the samples of ready-made batches. With none it is 0, unless the model `is_time_first`."""
        self._loader, self._device, self._rank, self._size = loader, island().device, rank, size
        self._batch_dim, self._is_dim_known = batch_dim, batch_dim is not None or not is_time_first
        if size > 1:
            watch_backward()
        self._seed: int = coordinator().gather_and_broadcast("model.shard", torch.initial_seed(), lambda sent: sent[0])
        #: The samples of the batch at hand that count: 0 for filler.
        self.samples = 0
        #: The pass over the loader that is running, or else the next, counted from 0.
        self.epoch = 0
        #: The batches that the running pass has yielded.
        self._taken = 0
        self._resuming = False
        self._generator: torch.Generator | None = getattr(loader, "generator", None)
        self._generator_state: torch.Tensor | None = None
        self._indices: list[list[int]] = []
        self._own_loader: DataLoader[Any] | None = None
        self._measuring_loader: DataLoader[Any] | None = None

    def __len__(self) -> int:
        if not isinstance(self._loader, Sized):
            raise TypeError(f"a {type(self._loader).__name__} has no len()")
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        if self._taken and not self._resuming:  # The last pass was left early.
            self.epoch, self._taken = self.epoch + 1, 0
        self._resuming = False
        if self._generator is not None:
            self._generator_state = self._generator.get_state()
        order = self._common_order()
        try:
            for batch, samples, total in self._cut_batches() if order is None else self._load_parts(order):
                self.samples, self._taken = samples, self._taken + 1
                on_device = to_device(batch, self._device)
                if self._size > 1:
                    weight = BatchWeight(samples, samples * self._size / total, has_ignored_labels(batch))
                    scaling.note_batch(self, on_device, weight)
                yield on_device
        finally:
            scaling.note_batch(self, None, None)
        self.epoch, self._taken = self.epoch + 1, 0

    def state_dict(self) -> dict[str, Any]:
        """Its place in the data. Put the loader in a Checkpointer's `state`, which calls this."""
        generator = self._generator and (self._generator_state if self._taken else self._generator.get_state())
        return {"seed": self._seed, "epoch": self.epoch, "taken": self._taken, "generator": generator}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The next pass goes on from there."""
        self._seed, self.epoch, self._taken = state["seed"], state["epoch"], state["taken"]
        self._resuming = True
        if self._generator is not None and state["generator"] is not None:
            self._generator_state = state["generator"]
            self._generator.set_state(state["generator"])

    def _common_order(self) -> list[list[int]] | None:
        """This epoch's batches as indices, if the loader can tell and they are the same on every rank."""
        loader = self._loader
        if not _collates(loader) or isinstance(loader.dataset, IterableDataset):
            return None
        try:
            if len(loader) > _MOST_LISTED_BATCHES:
                return None
        except TypeError:  # An endless sampler.
            return None
        with self._seeded("order", self.epoch):
            order = [list(batch) for batch in loader.batch_sampler or ()]
        checksum = zlib.crc32(repr(order).encode())
        is_common = coordinator().gather_and_broadcast("model.shard", checksum, lambda sent: len(set(sent)) == 1)
        return order if is_common else None

    @contextmanager
    def _seeded(self, *key: str | int) -> Iterator[None]:
        """Inside, all ranks draw the same random numbers. The script's own generators are restored afterwards."""
        with generators.preserved():
            generators.seed(derive(self._seed, *key))
            yield

    def _load_parts(self, order: list[list[int]]) -> Iterator[_Part]:
        """Load nothing but this rank's samples."""
        assert isinstance(self._loader, DataLoader)
        order = order[self._taken :]
        parts = [share(len(batch), self._rank, self._size) for batch in order]
        key = self._seed, "workers", self.epoch, self._rank
        self._indices[:] = [
            _SeededIndices(batch[part.start : part.stop] or batch, derive(*key, number))
            for number, (batch, part) in enumerate(zip(order, parts, strict=True), self._taken)
        ]
        if self._own_loader is None:
            options = {name: getattr(self._loader, name) for name in _LOADER_OPTIONS}
            self._own_loader = DataLoader(self._loader.dataset, batch_sampler=self._indices, **options)
        self._own_loader.generator = torch.Generator().manual_seed(derive(*key))
        return zip(self._own_loader, map(len, parts), map(len, order), strict=True)

    def _cut_batches(self) -> Iterator[_Part]:
        """Read whole batches. Equal ones are cut up; different ones are the ranks' parts already."""
        for number, whole in self._whole_batches():
            checksum = fingerprint(whole.rows or whole.batch) if init().size > 1 else None
            report = _BatchReport(self._rank, whole.samples, checksum)
            counts, are_equal, fullest_rank = coordinator().gather_and_broadcast("model.shard", list(report), _compare)
            if not any(counts):
                return
            if are_equal:
                if self._size > 1 and whole.dims is None and whole.rows is None:
                    raise UsageError(_CANNOT_CUT)
                part = share(whole.samples, self._rank, self._size)
                yield self._select(whole, part, number), len(part), whole.samples
            else:
                batch = self._select(whole, range(whole.samples), number)
                # A rank whose loader has ended early gets another rank's batch as filler.
                filler = None if all(counts) else broadcast(batch, src=fullest_rank)
                yield batch if whole.samples else filler, whole.samples, sum(counts)

    def _whole_batches(self) -> Iterator[tuple[int, _Measured]]:
        """The numbered batches that this pass has not yet yielded, and then empty ones without end."""
        batches: Iterator[Any] | None = None
        for number in itertools.count():
            with self._seeded("batch", self.epoch, number):
                if batches is None:  # Under the seed, since a loader shuffles when it starts.
                    batches = self._measured_batches()
                whole = _Measured(*next(batches, ()))
            if number >= self._taken:
                yield number, whole

    def _select(self, whole: _Measured, part: range, number: int) -> Any:
        """The batch of the samples in `part`. For an empty part it is the whole batch, as filler."""
        if whole.rows is not None:
            assert isinstance(self._loader, DataLoader)
            with self._seeded("collate", self.epoch, number):
                return self._loader.collate_fn(whole.rows[part.start : part.stop] or whole.rows)
        if 0 < len(part) < whole.samples:
            return batch_split.cut(whole.batch, whole.dims, whole.samples, part)
        return whole.batch

    def _measured_batches(self) -> Iterator[tuple[Any, ...]]:
        """Start a pass over the loader that yields the fields of `_Measured`."""
        loader = self._loader
        if self._size == 1 or not _collates(loader):
            return map(self._measure, loader)
        if self._measuring_loader is None:
            self._measuring_loader = compat.with_collate_fn(loader, batch_split.MeasuringCollate(loader.collate_fn))
        return iter(self._measuring_loader)

    def _measure(self, batch: Any) -> _Measured:
        samples, dims = batch_split.measure(batch, self._batch_dim)
        return _Measured(batch, samples, dims if self._is_dim_known else None)


def _collates(loader: Any) -> TypeGuard[DataLoader[Any]]:
    """Whether `loader` is a plain DataLoader that makes batches of samples."""
    return getattr(type(loader), "__iter__", None) is DataLoader.__iter__ and loader.batch_sampler is not None


def _compare(sent: list[Any]) -> tuple[list[int], bool, int]:
    """The samples of each share of the data, whether all have the same batch, and a rank that has the most."""
    reports = [_BatchReport(*entry) for entry in sent]
    by_data_rank = {report.data_rank: report for report in reports}
    if any(report != by_data_rank[report.data_rank] for report in reports):
        raise UsageError("Ranks that split one model need the same batches. Divide the data by model.data_rank.")
    counts = [report.samples for report in reports]
    are_equal = len({(report.samples, report.fingerprint) for report in reports}) == 1
    return [by_data_rank[rank].samples for rank in sorted(by_data_rank)], are_equal, counts.index(max(counts))

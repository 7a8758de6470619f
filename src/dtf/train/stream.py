"""An iterable data set as a sequence of shares.

Every rank reads the whole stream and keeps its own micro-batches. If the ranks' streams begin differently,
the stream shards itself: then each rank keeps all that it reads, until the last has run out.
"""

import copy
import multiprocessing
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any

from torch.utils.data import IterableDataset, default_collate

from dtf.comm import generators
from dtf.comm.batches import fingerprint
from dtf.errors import DtfError, UsageError
from dtf.link import control
from dtf.log import get_logger
from dtf.sampling.schedule import Schedule
from dtf.sampling.seeds import derive
from dtf.train.data import Collate, MicroBatch, Share
from dtf.train.workers import in_workers

_UNKNOWN, _WHOLE, _SHARDED = 0, 1, 2

log = get_logger()


class StreamEnded(DtfError):
    """A stream gave nothing when more was needed."""


class Stream(IterableDataset[Any]):
    """As a torch IterableDataset itself, it yields the rest of one epoch, step by step."""

    length = None

    def __init__(self, dataset: Any, schedule: Schedule, collate: Collate | None, workers: int, pin: bool) -> None:
        self._dataset, self._schedule, self._collate = dataset, schedule, collate or default_collate
        self._workers, self._pin = workers, pin
        self._kind = multiprocessing.RawValue("b", _UNKNOWN)  # Shared with the worker.
        self._start: dict[str, Any] = {}
        self._load_state = False

    def count_steps(self, position: dict[str, Any]) -> None:
        return None

    def shares(self, position: dict[str, Any]) -> Generator[Share, None, None]:
        schedule, job = self._schedule, control.current()
        if position.get("shards", schedule.size) != schedule.size:
            raise UsageError(
                f"This stream shards itself, and was saved on {position['shards']} ranks, so it cannot go on with "
                f"{schedule.size}. Resume on {position['shards']}, or give every rank the whole stream."
            )
        if "shards" in position and schedule.dealer:
            raise UsageError("This stream shards itself, which cannot follow islands. Resume it within one island.")
        if job.meet("the start of the stream", position.get("shard", schedule.rank) != schedule.rank, any):
            raise UsageError("This stream shards itself, and was saved under another layout. Resume under that one.")
        self._kind.value = (
            _SHARDED if "shards" in position else _WHOLE if position or job.size == 1 or schedule.dealer else _UNKNOWN
        )
        position = position or {"epoch": 0, "taken": 0, "state": None, "ended": False}
        self._load_state = True
        while schedule.epochs is None or position["epoch"] < schedule.epochs:
            self._start, is_empty = position, position["taken"] == 0 and not position["ended"]
            with closing(in_workers(self, None, 1, self._pin) if self._workers else iter(self)) as chunks:
                if self._kind.value == _UNKNOWN:
                    self._kind.value = job.meet(
                        "the start of the stream", [schedule.rank, next(chunks)], self._find_kind
                    )
                while True:
                    micro_batches, mark, position = next(chunks, ([], [0, None], position))
                    counts = job.meet("the reading of the stream", [schedule.rank, mark], self._count)
                    if not any(counts):
                        break
                    is_empty = False
                    if self._kind.value == _SHARDED:
                        first = sum(counts[: schedule.rank])
                        micro_batches = [batch._replace(place=first + batch.place) for batch in micro_batches]
                    if schedule.dealer is None:
                        yield Share(position["epoch"], sum(counts), micro_batches, position)
                        continue
                    load = partial(self._collated, position, micro_batches)  # Those are the samples themselves.
                    dealt = list(map(load, schedule.deal(sum(counts))))
                    yield Share(position["epoch"], sum(counts), dealt, position, load, mark[1])
            if job.meet("the end of the stream", is_empty, all):
                raise StreamEnded(
                    f"The stream gave no sample in epoch {position['epoch']}. If it can be read only once, as a "
                    "generator can, use epochs=1, or an object whose __iter__ starts again."
                )
            position = {**position, "epoch": position["epoch"] + 1, "taken": 0, "ended": False}
            self._load_state = self._workers > 0  # Each epoch has a new worker, with a new copy of the stream.

    def __iter__(self) -> Generator[Any, None, None]:
        schedule, start = self._schedule, self._start
        if start["state"] is not None and self._load_state:
            self._dataset.load_state_dict(copy.deepcopy(start["state"]))
        if start["ended"]:
            return
        taken = start["taken"]
        samples = self._samples(start["epoch"], taken if start["state"] is not None else 0)
        if start["state"] is None and sum(1 for _ in islice(samples, taken)) < taken:
            raise DtfError(f"The stream has fewer than the {taken} samples that this run had taken. Restore the data.")
        held: list[Any] = []
        if start["state"] is not None and not taken:
            # A state from the end of an epoch may mean "finish that pass", which then has nothing left.
            held = list(islice(samples, 1))
            samples = samples if held else self._samples(start["epoch"], 0)
        if self._kind.value == _UNKNOWN:
            held = list(islice(samples, max(1, self._quota(schedule.size - 1))))
            yield fingerprint(held) or (fingerprint(self._collate(copy.deepcopy(held))) if held else None)
            while self._kind.value == _UNKNOWN:  # In a worker, until its rank has compared the fingerprints.
                time.sleep(0.001)
        sharded = self._kind.value == _SHARDED
        wanted = self._quota(schedule.rank) if sharded else schedule.batch_size
        while True:
            held += islice(samples, wanted - len(held))
            taken += len(held)
            state = copy.deepcopy(self._dataset.state_dict()) if hasattr(self._dataset, "state_dict") else None
            position = {"epoch": start["epoch"], "taken": taken, "state": state, "ended": len(held) < wanted}
            mark = [
                len(held),
                None if sharded or (control.current().size == 1 and not schedule.dealer) else fingerprint(held[-1:]),
            ]
            if sharded:
                position |= {"shards": schedule.size, "shard": schedule.rank}
                length = schedule.micro_batch_size or wanted
                dealt = [range(first, min(first + length, len(held))) for first in range(0, len(held), length)]
            else:
                dealt = [] if schedule.dealer else schedule.deal(len(held))
            yield held if schedule.dealer else [self._collated(position, held, it) for it in dealt], mark, position
            if position["ended"]:
                return
            held = []

    def _collated(self, position: dict[str, Any], held: list[Any], places: range) -> MicroBatch:
        generators.seed(derive(self._schedule.seed, "collate", position["epoch"], position["taken"], places.start))
        return MicroBatch(places.start, len(places), self._collate(held[places.start : places.stop]))

    def _samples(self, epoch: int, number: int) -> Iterator[Any]:
        generators.seed(derive(self._schedule.seed, "stream", epoch))
        if self._schedule.sets_epoch and hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(epoch)
        samples = iter(self._dataset)
        while True:
            generators.seed(derive(self._schedule.seed, "sample", epoch, number))
            try:
                yield next(samples)
            except StopIteration:
                return
            number += 1

    def _quota(self, rank: int) -> int:
        return sum(map(len, self._schedule.deal(self._schedule.batch_size, rank)))

    def _find_kind(self, sent: list[Any]) -> int:
        if len(set(map(tuple, sent))) > self._schedule.size:
            raise UsageError(
                "Ranks that split one model need the same stream. Shard it by model.data_rank, or not at all."
            )
        if len({mark for _, mark in sent}) == 1:
            return _WHOLE
        if not self._quota(self._schedule.size - 1):
            raise UsageError(
                "This stream shards itself, but a step has fewer micro-batches than ranks, so some shards would "
                "never be read. Raise batch_size, or lower micro_batch_size."
            )
        log.info("The ranks' streams differ, so each is taken as that rank's own shard.")
        return _SHARDED

    def _count(self, sent: list[Any]) -> list[int]:
        if self._kind.value == _SHARDED:
            return [count for count, _ in dict(sorted(sent, key=lambda entry: entry[0])).values()]
        marks = [mark for _, mark in sent]
        if any(mark != marks[0] for mark in marks):
            raise DtfError(
                "The ranks' streams began alike but now differ, so samples would be lost. Give every rank the same "
                "stream, with any generator of its own seeded alike, or shard it from its first sample on."
            )
        return [marks[0][0]]

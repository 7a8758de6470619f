"""Reads and collates one epoch of a stream, in the rank's own process or in its loader worker."""

import copy
import sys
import time
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset, get_worker_info

from dtf.comm import generators
from dtf.comm.batches import fingerprint
from dtf.data.schedule import Schedule
from dtf.data.sources import Collate, MicroBatch
from dtf.data.stream.reader import Position, StreamReader, without_marks
from dtf.data.stream.resume import ResumePlan
from dtf.data.stream.summaries import Comparison
from dtf.errors import UsageError
from dtf.log import get_logger
from dtf.rpc import control
from dtf.seeds import derive

#: Whether every rank reads the same stream, or each reads its own shard. The first samples of a run decide it.
UNKNOWN, REPLICATED, SHARDED = 0, 1, 2

log = get_logger()


class LoadedStep(NamedTuple):
    """What one rank has read from the stream for one step."""

    #: This rank's micro-batches. Across islands, where they are assigned later, all the samples, not yet collated.
    batches: list[Any]
    samples: int
    #: Of the last sample, where ranks must check that they read the same stream.
    fingerprint: int | None
    position: Position


@dataclass(eq=False)
class EpochLoader(IterableDataset[Any]):
    """Yields a `LoadedStep` for each step from `position` to the end of its epoch.

    Other items may come first. A resume yields True now and then while it skips ahead, and False once it has arrived.
    While the sharding is `UNKNOWN`, the first item is a fingerprint of the first samples, which the ranks compare.
    """

    reader: StreamReader
    schedule: Schedule
    collate: Collate
    position: Position
    plan: ResumePlan | None
    #: Its `value` is UNKNOWN, REPLICATED or SHARDED, in memory that the rank shares with its worker.
    sharding: Any
    allows_changes: bool

    def __iter__(self) -> Generator[Any, None, None]:
        schedule, reader, position = self.schedule, self.reader, self.position
        hide_worker_from_datasets(position)
        if self.plan:
            position = yield from self._catch_up(self.plan, position)
            yield False
        else:
            if get_worker_info() and position["epoch"]:  # Each epoch has a new worker, with a new copy of the stream.
                reader.load(position["epoch_state"])
            reader.begin_epoch(position)
        samples: list[Any] = []
        if self.sharding.value == UNKNOWN:
            samples = reader.take(max(1, schedule.samples_per_step(schedule.size - 1)))
            yield fingerprint(samples) or (fingerprint(self.collate(copy.deepcopy(samples))) if samples else None)
            while self.sharding.value == UNKNOWN:  # In a worker, until its rank has compared the fingerprints.
                time.sleep(0.001)
        is_sharded = self.sharding.value == SHARDED
        wanted = schedule.samples_per_step(schedule.rank) if is_sharded else schedule.batch_size
        is_compared = not is_sharded and (control.current().size > 1 or schedule.assigner is not None)
        while True:
            samples += reader.take(wanted - len(samples))
            count = len(samples)
            position = reader.advance(position, samples, has_ended=count < wanted)
            last = fingerprint(samples[-1:]) if is_compared else None
            if is_sharded:
                position |= {"shards": schedule.size, "shard": schedule.rank}
                length = schedule.micro_batch_size or wanted
                ranges = [range(first, min(first + length, count)) for first in range(0, count, length)]
            else:
                ranges = [] if schedule.assigner else schedule.assign(count)
            batches = (
                samples if schedule.assigner else [self.micro_batch(position, samples, places) for places in ranges]
            )
            yield LoadedStep(batches, count, last, position)
            if position["ended"]:
                return
            samples = []

    def micro_batch(self, position: Position, samples: list[Any], places: range) -> MicroBatch:
        """Collates the step's `samples` at `places`, under a seed that does not depend on the number of ranks."""
        generators.seed(derive(self.schedule.seed, "collate", position["epoch"], position["taken"], places.start))
        return MicroBatch(places.start, len(places), self.collate(samples[places.start : places.stop]))

    def _catch_up(self, plan: ResumePlan, position: Position) -> Generator[bool, None, Position]:
        """Reads up to `position`, yielding True now and then. Returns the position to continue from."""
        comparison = Comparison()
        for _ in self.reader.catch_up(plan.start, position, comparison, can_read_twice=plan.can_read_twice):
            yield True
        if comparison.has_same_samples(plan.random_fields) or (plan.needs_only_order and comparison.has_same_order()):
            if differing := comparison.differing_fields():
                log.warning(
                    "The stream gives other values than the run had read in %s. If a generator with no seed decides "
                    "its order too, seed that one, or a resume repeats some samples and leaves out others.",
                    ", ".join(f"sample{name}" for name in sorted(differing)),
                )
            return position
        if plan.fallback is None:
            return accept_changed_stream(position, self.allows_changes)
        if not self.allows_changes:
            raise UsageError(
                "The stream begins as it did, but neither its state_dict nor reading it again gives the run's last "
                "samples. Put all that it holds, such as a buffer, in its state_dict, or pass allow_changes=True to go "
                "on without that."
            )
        log.warning("The stream goes on from its state_dict, without any samples that it held and left out of that.")
        for _ in self.reader.catch_up(plan.fallback, position, Comparison()):
            yield True
        return position


def accept_changed_stream(position: Position, allows_changes: bool) -> Position:
    """The position to continue from in a stream that now gives other samples; an error unless changes are allowed."""
    if not allows_changes:
        raise UsageError(
            "The stream does not give the samples that this run had read: its data, its order or its processing "
            "has changed. Restore it, use another directory for a new run, or "
            "pass allow_changes=True to go on with this one."
        )
    if position.get("marks"):
        log.warning("The stream has changed. The run goes on after its first %d samples.", position["taken"])
    return without_marks(position)


def hide_worker_from_datasets(position: Position) -> None:
    """In a loader worker, makes Hugging Face `datasets` believe that it runs in the main process.

    It shuffles with other seeds in a worker, even in the only one, so the order would depend on `num_workers`.
    """

    def worker_info() -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        return None if caller.startswith("datasets.") else get_worker_info()

    if get_worker_info() is not None and not position.get("has_worker_order"):
        torch.utils.data.get_worker_info = worker_info

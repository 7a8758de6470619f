"""An iterable data set as a sequence of shares.

Every rank reads the whole stream and keeps its own micro-batches. If the ranks' streams begin differently,
the stream shards itself: then each rank keeps all that it reads, until the last has run out.
"""

import atexit
import copy
import multiprocessing
import sys
import time
from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from typing import Any

import torch
from torch.utils.data import Dataset, IterableDataset, default_collate, get_worker_info

from dtf.comm import generators
from dtf.comm.batches import fingerprint
from dtf.errors import DtfError, UsageError
from dtf.keeping import reports
from dtf.link import control
from dtf.log import get_logger
from dtf.sampling.schedule import Schedule
from dtf.sampling.seeds import derive
from dtf.train.data import Collate, MicroBatch, Share
from dtf.train.stream_marks import Comparison
from dtf.train.stream_parts import first_draws, has_shuffle_buffer, has_unseeded_shuffle
from dtf.train.stream_reader import Position, StreamReader, next_epoch, without_marks
from dtf.train.stream_resume import Plan, Planner
from dtf.train.workers import in_workers

_UNKNOWN, _WHOLE, _SHARDED = 0, 1, 2

log = get_logger()
#: The stream whose loop was left last. It is held so that the garbage collector never ends it: that may run in one of
#: the stream's own threads, which would then wait for itself.
_paused: list["Stream"] = []


@atexit.register
def _end_paused() -> None:
    while _paused:
        _paused.pop().close()


class _Call(Dataset[Any]):
    """A function as a data set of one item, so that a worker can run it."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._function = function

    def __getitem__(self, index: int) -> Any:
        return self._function()


class StreamEnded(DtfError):
    """A stream gave nothing when more was needed."""


class Stream(IterableDataset[Any]):
    """As a torch IterableDataset itself, it yields the rest of one epoch, step by step."""

    length = None

    def __init__(self, dataset: Any, schedule: Schedule, collate: Collate | None, workers: int, pin: bool) -> None:
        self._dataset, self._reader, self._schedule = dataset, StreamReader(dataset, schedule), schedule
        self._collate, self._workers, self._pin = collate or default_collate, workers, pin
        #: Whether a resume may go on with other samples than the run had read.
        self.allows_changes = False
        self._kind = multiprocessing.RawValue("b", _UNKNOWN)  # Shared with the worker.
        #: Where the next iteration begins, and on a resume, how to get there.
        self._position: Position = {}
        self._plan: Plan | None = None
        #: The shares to come and the last one, which a further loop over the same run goes on from.
        self._rest: Generator[Share, None, None] | None = None
        self._last: Share | None = None
        #: The position that the stream object of this process stands at, between two reads.
        self._standing_at: Position | None = None

    def count_steps(self, position: Position) -> None:
        return None

    def shares(self, position: Position) -> Generator[Share, None, None]:
        if self._rest is None:
            self._rest, self._last = self._read(self._prepare(position)), None
        return self._hand_out(self._rest, position)

    def with_current_state(self, position: Position) -> Position:
        """`position` for a checkpoint, with what the loop has changed in the stream since the step was read."""
        return {**position, "state": self._reader.state()} if position is self._standing_at else position

    def close(self) -> None:
        """Stop reading. A further loop then resumes as a new process would."""
        if self._rest is not None:
            self._rest.close()
        self._reader.close()
        self._rest = self._standing_at = None

    def _hand_out(self, rest: Generator[Share, None, None], position: Position) -> Generator[Share, None, None]:
        if self in _paused:
            _paused.remove(self)
        try:
            if self._last and self._last.position is not position:  # The loop was left before that step had trained.
                yield self._last
            self._standing_at = None
            for share in rest:
                self._last, self._standing_at = share, None if self._workers else share.position
                yield share
                self._standing_at = None
        except BaseException as error:
            if isinstance(error, GeneratorExit) and not self._workers:
                _end_paused()
                _paused.append(self)
            else:
                self.close()
            raise

    def _prepare(self, position: Position) -> Position:
        """Refuse a position that this job cannot go on from, and find where to read from."""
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
        self._plan = None
        if schedule.sets_epoch:  # An evaluation is never resumed.
            self._check_shuffle(is_new=not position)
        if not position:
            return self._reader.first_position()
        if "marks" not in position and self._workers:  # Those were read in the order that `datasets` gives a worker.
            position = {**position, "has_worker_order": True}
        search = _Call(partial(self._make_plan, position))
        (plan,) = in_workers(search, [0], 1, pin=False) if self._workers else [search[0]]
        if job.meet("the start of the stream", plan.has_changed, any):
            position = self._changed(position)
        self._plan = plan
        return {**position, "first_draws": first_draws(self._dataset)}

    def _check_shuffle(self, *, is_new: bool) -> None:
        if not self.allows_changes and has_unseeded_shuffle(self._dataset):
            raise UsageError(
                "This stream is shuffled with no seed, so each rank and each restart would read it in another order. "
                "Give shuffle() a seed below 2**64, such as seed=0."
            )
        if is_new and has_shuffle_buffer(self._dataset):
            log.info(
                "The state of a shuffled `datasets` stream leaves out its buffer, so a resume will read the epoch "
                "again up to the checkpoint. For a quick resume of a large corpus, shuffle its files beforehand."
            )

    def _make_plan(self, position: Position) -> Plan:
        _hide_worker(position)
        return Planner(self._dataset, self._schedule, position).make_plan()

    def _catch_up(self, plan: Plan, position: Position) -> Generator[bool, None, Position]:
        """Read up to `position`, yielding True now and then. Returns the position to go on from."""
        comparison = Comparison()
        for _ in self._reader.catch_up(plan.start, position, comparison):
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
            return self._changed(position)
        if not self.allows_changes:
            raise UsageError(
                "The stream begins as it did, but neither its state_dict nor reading it again gives the run's last "
                "samples. Put all that it holds, such as a buffer, in its state_dict, or pass allow_changes=True to go "
                "on without that."
            )
        log.warning("The stream goes on from its state_dict, without any samples that it held and left out of that.")
        for _ in self._reader.catch_up(plan.fallback, position, Comparison()):
            yield True
        return position

    def _changed(self, position: Position) -> Position:
        if not self.allows_changes:
            raise UsageError(
                "The stream does not give the samples that this run had read: its data, its order or its processing "
                "has changed. Restore it, use another directory for a new run, or "
                "pass allow_changes=True to go on with this one."
            )
        if position.get("marks"):
            log.warning("The stream has changed. The run goes on after its first %d samples.", position["taken"])
        return without_marks(position)

    def _read(self, position: Position) -> Generator[Share, None, None]:
        schedule, job = self._schedule, control.current()
        while schedule.epochs is None or position["epoch"] < schedule.epochs:
            self._position, is_empty = position, position["taken"] == 0 and not position["ended"]
            if self._plan and position["taken"] and not self._plan.start.taken:
                log.info("Reading the stream from the start of epoch %d to where the run was.", self._plan.start.epoch)
            with closing(in_workers(self, None, 1, self._pin) if self._workers else iter(self)) as chunks:
                if self._kind.value == _UNKNOWN:
                    self._kind.value = job.meet(
                        "the start of the stream", [schedule.rank, next(chunks)], self._find_kind
                    )
                while self._plan and next(chunks):
                    reports.pulse.note_progress()
                while True:
                    micro_batches, mark, position = next(chunks, ([], [0, None], {**position}))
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
            position, self._plan = next_epoch(position), None

    def __iter__(self) -> Generator[Any, None, None]:
        schedule, reader, position = self._schedule, self._reader, self._position
        _hide_worker(position)
        if self._plan:
            position = yield from self._catch_up(self._plan, position)
            yield False
        else:
            if self._workers and position["epoch"]:  # Each epoch has a new worker, with a new copy of the stream.
                reader.load(position["epoch_state"])
            reader.begin_epoch(position)
        held: list[Any] = []
        if self._kind.value == _UNKNOWN:
            held = reader.take(max(1, self._quota(schedule.size - 1)))
            yield fingerprint(held) or (fingerprint(self._collate(copy.deepcopy(held))) if held else None)
            while self._kind.value == _UNKNOWN:  # In a worker, until its rank has compared the fingerprints.
                time.sleep(0.001)
        sharded = self._kind.value == _SHARDED
        wanted = self._quota(schedule.rank) if sharded else schedule.batch_size
        is_compared = not sharded and (control.current().size > 1 or schedule.dealer is not None)
        while True:
            held += reader.take(wanted - len(held))
            position = reader.advance(position, held, has_ended=len(held) < wanted)
            mark = [len(held), fingerprint(held[-1:]) if is_compared else None]
            if sharded:
                position |= {"shards": schedule.size, "shard": schedule.rank}
                length = schedule.micro_batch_size or wanted
                dealt = [range(first, min(first + length, len(held))) for first in range(0, len(held), length)]
            else:
                dealt = [] if schedule.dealer else schedule.deal(len(held))
            batches = held if schedule.dealer else [self._collated(position, held, places) for places in dealt]
            yield batches, mark, position
            if position["ended"]:
                return
            held = []

    def _collated(self, position: Position, held: list[Any], places: range) -> MicroBatch:
        generators.seed(derive(self._schedule.seed, "collate", position["epoch"], position["taken"], places.start))
        return MicroBatch(places.start, len(places), self._collate(held[places.start : places.stop]))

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


def _hide_worker(position: Position) -> None:
    """`datasets` shuffles with other seeds where it finds itself in a worker, even in the only one."""

    def unless_datasets_asks() -> Any:
        return None if sys._getframe(1).f_globals.get("__name__", "").startswith("datasets.") else get_worker_info()

    if get_worker_info() is not None and not position.get("has_worker_order"):
        torch.utils.data.get_worker_info = unless_datasets_asks

"""Turns an iterable data set into each rank's batches.

Every rank reads the whole stream and keeps its own micro-batches. If the ranks' streams begin differently,
the stream shards itself: then each rank keeps all that it reads, until the last rank has run out.
"""

import atexit
import multiprocessing
from collections.abc import Generator
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

from torch.utils.data import default_collate

from dtf.data.schedule import Schedule
from dtf.data.sources import Collate, RankBatch
from dtf.data.stream.epoch import (
    REPLICATED,
    SHARDED,
    UNKNOWN,
    EpochLoader,
    LoadedStep,
    accept_changed_stream,
    hide_worker_from_datasets,
)
from dtf.data.stream.introspection import first_draws, has_shuffle_buffer, has_unseeded_shuffle, is_hf_dataset
from dtf.data.stream.probe import probe
from dtf.data.stream.reader import Position, StartPoint, StreamReader, next_epoch
from dtf.data.stream.resume import ResumePlan, ResumePlanner
from dtf.data.stream.shards import UNSEEDED_SHUFFLE, as_one_shard
from dtf.data.workers import call_in_worker, in_workers
from dtf.errors import DtfError, UsageError
from dtf.launch.recovery import reports
from dtf.log import get_logger
from dtf.rpc import control

Batches = Generator[RankBatch, None, None]

log = get_logger()
#: The stream whose loop was left last. It is held so that the garbage collector never closes it: the collector may run
#: in one of the stream's own threads, which would then wait for itself.
_paused: list["IterableSource"] = []


@atexit.register
def _close_paused() -> None:
    while _paused:
        _paused.pop().close()


class StreamEnded(DtfError):
    """A stream gave no sample when more were needed."""


class _Report(NamedTuple):
    """What a rank tells rank 0 about the samples that it has just read."""

    data_rank: int
    samples: int
    fingerprint: int | None


class IterableSource:
    """The `Source` for an iterable data set. It keeps the ranks in step, and leaves the reading to an `EpochLoader`."""

    length = None

    def __init__(self, dataset: Any, schedule: Schedule, collate: Collate | None, workers: int, pin: bool) -> None:
        self._dataset, self._reader, self.schedule = dataset, StreamReader(dataset, schedule), schedule
        self._collate, self._in_worker, self._pin = collate or default_collate, workers > 0, pin
        #: Whether a resume may continue with other samples than the run had read.
        self.allows_changes = False
        self._sharding = multiprocessing.RawValue("b", UNKNOWN)  # Shared with the worker.
        #: The batches to come and the last one given, from which a further loop over the same run continues.
        self._remaining: Batches | None = None
        self._last: RankBatch | None = None
        #: The position at which this process's data set object stands, between two reads.
        self._standing_at: Position | None = None

    def batches(self, position: Position) -> Batches:
        if self._remaining is None:
            self._remaining, self._last = self._read(*self._prepare(position)), None
        return self._pausable(self._remaining, position)

    def with_current_state(self, position: Position) -> Position:
        """`position` for a checkpoint, with what the loop has changed in the stream since the step was read."""
        return {**position, "state": self._reader.state()} if position is self._standing_at else position

    def close(self) -> None:
        """Stops reading. A further loop then resumes as a new process would."""
        if self._remaining is not None:
            self._remaining.close()
        self._reader.close()
        self._remaining = self._standing_at = None

    def _pausable(self, batches: Batches, position: Position) -> Batches:
        """Yields `batches`. With no worker, a `break` leaves them open, so that the next loop need not resume."""
        if self in _paused:
            _paused.remove(self)
        try:
            if self._last and self._last.position is not position:  # The loop was left before that step had trained.
                yield self._last
            self._standing_at = None
            for batch in batches:
                self._last = batch
                self._standing_at = None if self._in_worker else batch.position
                yield batch
                self._standing_at = None
        except BaseException as error:
            if isinstance(error, GeneratorExit) and not self._in_worker:
                _close_paused()
                _paused.append(self)
            else:
                self.close()
            raise

    def _prepare(self, position: Position) -> tuple[Position, ResumePlan | None]:
        """The position to begin at and, on a resume, the plan for getting there."""
        job = control.current()
        self._check_shards(position)
        if "shards" in position:
            self._sharding.value = SHARDED
        elif position or job.size == 1 or self.schedule.assigner:
            self._sharding.value = REPLICATED
        else:
            self._sharding.value = UNKNOWN
        if self.schedule.sets_epoch:  # An evaluation is never resumed.
            self._check_shuffle(is_new=not position)
        if not position:
            return self._reader.first_position(), None
        # A checkpoint from before there were marks was read in the order that `datasets` gives a worker.
        if "marks" not in position and self._in_worker:
            position = {**position, "has_worker_order": True}
        plan = self._make_plan(position)
        if job.gather_and_broadcast("the start of the stream", plan.has_changed, any):
            position = accept_changed_stream(position, self.allows_changes)
        return {**position, "first_draws": first_draws(self._dataset)}, plan

    def _make_plan(self, position: Position) -> ResumePlan:
        if is_hf_dataset(self._dataset) and probe(as_one_shard(self._dataset)).changes_objects:
            # Trials would change that state, and only reading restores it. A worker has it anew in each epoch.
            start = StartPoint(position["epoch"] if self._in_worker else 0, 0, None)
            return ResumePlan(start, random_fields=None, can_read_twice=False)
        make_plan = partial(_plan_resume, self._dataset, self.schedule, position)
        plan: ResumePlan = call_in_worker(make_plan) if self._in_worker else make_plan()
        return plan

    def _check_shards(self, position: Position) -> None:
        """A stream that shards itself can resume only with the same shard on each rank."""
        schedule = self.schedule
        if position.get("shards", schedule.size) != schedule.size:
            raise UsageError(
                f"This stream shards itself, and was saved on {position['shards']} ranks, so it cannot go on with "
                f"{schedule.size}. Resume on {position['shards']}, or give every rank the whole stream."
            )
        if "shards" in position and schedule.assigner:
            raise UsageError("This stream shards itself, which cannot follow islands. Resume it within one island.")
        has_other_shard = position.get("shard", schedule.rank) != schedule.rank
        if control.current().gather_and_broadcast("the start of the stream", has_other_shard, any):
            raise UsageError("This stream shards itself, and was saved under another layout. Resume under that one.")

    def _check_shuffle(self, *, is_new: bool) -> None:
        if not self.allows_changes and has_unseeded_shuffle(self._dataset):
            raise UsageError(UNSEEDED_SHUFFLE)
        if is_new and has_shuffle_buffer(self._dataset):
            log.info(
                "The state of a shuffled `datasets` stream leaves out its buffer, so a resume will read the epoch "
                "again up to the checkpoint. For a quick resume of a large corpus, shuffle its files beforehand."
            )

    def _read(self, position: Position, plan: ResumePlan | None) -> Batches:
        """The batches of every epoch from `position` on."""
        while self.schedule.epochs is None or position["epoch"] < self.schedule.epochs:
            if plan and position["taken"] and not plan.start.taken:
                log.info("Reading the stream from the start of epoch %d to where the run was.", plan.start.epoch)
            position = yield from self._read_epoch(position, plan)
            position, plan = next_epoch(position), None

    def _read_epoch(self, position: Position, plan: ResumePlan | None) -> Generator[RankBatch, None, Position]:
        """The batches up to the end of the epoch on every rank. Returns the position there."""
        job, rank = control.current(), self.schedule.rank
        is_empty = position["taken"] == 0 and not position["ended"]
        loader = EpochLoader(
            self._reader, self.schedule, self._collate, position, plan, self._sharding, self.allows_changes
        )
        with closing(in_workers(loader, None, 1, self._pin) if self._in_worker else iter(loader)) as items:
            if self._sharding.value == UNKNOWN:
                self._sharding.value = job.gather_and_broadcast(
                    "the start of the stream", [rank, next(items)], self._detect_sharding
                )
            while plan and next(items):
                reports.heartbeat.note_progress()
            while True:
                # A rank whose shard has run out takes empty steps until the others have run out too.
                step = next(items, None) or LoadedStep([], 0, None, {**position})
                position, report = step.position, _Report(rank, step.samples, step.fingerprint)
                counts = job.gather_and_broadcast("the reading of the stream", list(report), self._count_samples)
                if not any(counts):
                    break
                if self.schedule.drop_last and sum(counts) < self.schedule.batch_size:
                    continue
                is_empty = False
                yield self._rank_batch(loader, step, counts)
        if job.gather_and_broadcast("the end of the stream", is_empty, all):
            wanted = "full batch" if self.schedule.drop_last else "sample"
            raise StreamEnded(
                f"The stream gave no {wanted} in epoch {position['epoch']}. If it can be read only once, as a "
                "generator can, use epochs=1, or an object whose __iter__ starts again."
            )
        return position

    def _rank_batch(self, loader: EpochLoader, step: LoadedStep, counts: list[int]) -> RankBatch:
        epoch, samples, batches = step.position["epoch"], sum(counts), step.batches
        if self.schedule.assigner is not None:
            load = partial(loader.micro_batch, step.position, step.batches)
            batches = [load(places) for places in self.schedule.assign(samples)]
            return RankBatch(epoch, samples, batches, step.position, load, step.fingerprint)
        if self._sharding.value == SHARDED:
            first = sum(counts[: self.schedule.rank])
            batches = [batch._replace(place=first + batch.place) for batch in batches]
        return RankBatch(epoch, samples, batches, step.position)

    def _detect_sharding(self, sent: list[Any]) -> int:
        """On rank 0: REPLICATED or SHARDED, from each rank's data rank and the fingerprint of its first samples."""
        if len(set(map(tuple, sent))) > self.schedule.size:
            raise UsageError(
                "Ranks that split one model need the same stream. Shard it by model.data_rank, or not at all."
            )
        if len({fingerprint for _, fingerprint in sent}) == 1:
            return REPLICATED
        if not self.schedule.samples_per_step(self.schedule.size - 1):
            raise UsageError(
                "This stream shards itself, but a step has fewer micro-batches than ranks, so some shards would "
                "never be read. Raise batch_size, or lower micro_batch_size."
            )
        log.info("The ranks' streams differ, so each is taken as that rank's own shard.")
        return SHARDED

    def _count_samples(self, sent: list[Any]) -> list[int]:
        """On rank 0: the step's samples in each shard. A replicated stream counts as one shard."""
        rank_reports = list(map(_Report._make, sent))
        if self._sharding.value == SHARDED:
            counts = {report.data_rank: report.samples for report in rank_reports}
            return [counts[rank] for rank in sorted(counts)]
        if len({(report.samples, report.fingerprint) for report in rank_reports}) > 1:
            raise DtfError(
                "The ranks' streams began alike but now differ, so samples would be lost. Give every rank the same "
                "stream, with any generator of its own seeded alike, or shard it from its first sample on."
            )
        return [rank_reports[0].samples]


def _plan_resume(dataset: Any, schedule: Schedule, position: Position) -> ResumePlan:
    hide_worker_from_datasets(position)
    return ResumePlanner(dataset, schedule, position).make_plan()

"""Turns a `dtf.Stream` into each rank's batches, of which it reads only its own part.

A step is the next `batch_size` samples of the draws (`draws.py`), which is one whole draw until a lane ends. After
that a step takes several draws, and the ranks whose lanes go on train on more of it. No sample changes its rank.
"""

import itertools
import pickle
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from torch.utils.data import default_collate

from dtf.comm import generators
from dtf.comm.batches import fingerprint
from dtf.data.schedule import Schedule
from dtf.data.sources import Collate, MicroBatch, RankBatch
from dtf.data.stream.draws import Draw, DrawLoader, lanes_of
from dtf.data.stream.epoch import hide_worker_from_datasets
from dtf.data.stream.introspection import is_hf_dataset, is_safe_to_shard
from dtf.data.stream.shards import Corpus, Stream, corpora_of, stream_of
from dtf.data.stream.source import StreamEnded
from dtf.data.workers import call_in_worker, in_workers
from dtf.errors import UsageError
from dtf.launch.recovery import reports
from dtf.log import get_logger
from dtf.rpc import control, serialization
from dtf.seeds import derive

#: What a checkpoint stores:
#:   epoch, draw, used   the epoch, the first draw that is not used up, and how many of its samples are
#:   lanes               by name, each lane's `Cursor` before that draw. Between checkpoints a rank has only its own
#:   layout, weights     the settings that give the cursors their meaning, and the mixture's weights
Position = dict[str, Any]

_COMPARED_SAMPLES = 8
_SAME_ON_ALL_RANKS = "Give every rank the whole stream, and seed any random generator of its own."

log = get_logger()


class _Report(NamedTuple):
    """What a rank tells rank 0 about a draw."""

    data_rank: int
    samples: int
    has_ended: bool
    #: By name, a checksum of the current block of its first and last lane, which other ranks may read too.
    checksums: dict[str, int | None]


class ShardedSource:
    """The `Source` for a `dtf.Stream`."""

    length = None

    def __init__(self, stream: Stream, schedule: Schedule, collate: Collate | None, workers: int) -> None:
        self._corpora, self._schedule = corpora_of(stream), schedule
        self._collate, self._workers = collate or default_collate, workers
        if len(self._corpora) > 1 and schedule.epochs is not None:
            raise UsageError("A mixture of streams never ends. Train it with steps=, and evaluate each stream alone.")
        #: Whether a resume may continue with other samples than the run had read.
        self.allows_changes = False
        # Across islands, a rank may be assigned any sample.
        own = [range(schedule.batch_size)] if schedule.assigner else schedule.assign(schedule.batch_size)
        self._slots = range(own[0].start, own[-1].stop) if own else range(0)
        self._spans = lanes_of(self._corpora, schedule.batch_size, self._slots)

    def batches(self, position: Position) -> Generator[RankBatch, None, None]:
        position = self._checked(position)
        while self._schedule.epochs is None or position["epoch"] < self._schedule.epochs:
            is_empty = not (position["draw"] or position["used"])
            with closing(self._read_epoch(position)) as batches:
                for batch in batches:
                    is_empty = False
                    yield batch
            if is_empty:
                raise StreamEnded(
                    f"The stream gave too few samples for a step in epoch {position['epoch']}. If it can be read "
                    "only once, as a generator can, use epochs=1, or a dtf.Stream that makes it anew."
                )
            position = self._start_of(position["epoch"] + 1)

    def with_current_state(self, position: Position) -> Position:
        """On all ranks together: `position` for a checkpoint, with the cursors of every rank's lanes."""
        if "lanes" not in position or self._schedule.assigner:
            return position

        def merge(_: list[Any], blobs: list[bytes]) -> tuple[None, bytes]:
            lanes = {name: cursor for blob in blobs for name, cursor in serialization.unpack(blob).items()}
            return None, serialization.pack(lanes, "the stream's state")

        own = {span.name: position["lanes"][span.name] for span in self._spans if span.name in position["lanes"]}
        packed = serialization.pack(own, "the stream's state")
        _, merged = control.current().gather_and_broadcast_bytes("a checkpoint", None, packed, merge)
        return {**position, "lanes": {**position["lanes"], **serialization.unpack(merged)}}

    def _start_of(self, epoch: int) -> Position:
        shapes = [[corpus.shards, corpus.lanes, corpus.buffer_size, repr(corpus.packer)] for corpus in self._corpora]
        layout = [self._schedule.seed, self._schedule.shuffle, *shapes]
        weights = [corpus.weight for corpus in self._corpora]
        return {"epoch": epoch, "draw": 0, "used": 0, "lanes": {}, "layout": layout, "weights": weights}

    def _checked(self, position: Position) -> Position:
        """The position to begin at, once the ranks and the checkpoint are seen to have the same stream."""
        start = self._start_of(position.get("epoch", 0))
        shape = f"given {start['layout'][2:]} with the weights {start['weights']}"
        control.current().require_same("the start of the stream", shape, "Every rank needs the whole stream")
        if not position:
            if not _begin_alike(self._corpora, self._workers):
                raise UsageError(f"The ranks' streams begin with different samples. {_SAME_ON_ALL_RANKS}")
            return start
        has_same_layout = position.get("layout") == start["layout"]
        if not (self.allows_changes or (has_same_layout and position["weights"] == start["weights"])):
            raise UsageError(
                "The stream's shards, open_shards, buffer_size, packing or weights are not those of the checkpoint. "
                "Restore them, use another directory for a new run, or pass allow_changes=True to go on with this one."
            )
        if not has_same_layout:
            log.warning("The stream is now divided or ordered differently, so its epoch begins again.")
        return {**position, "weights": start["weights"]} if has_same_layout else start

    def _read_epoch(self, position: Position) -> Generator[RankBatch, None, None]:
        batch_size = self._schedule.batch_size
        own: list[tuple[int, Any]] = []
        count = on_earlier_ranks = 0
        with closing(self._draws(position)) as draws:
            for draw in draws:
                after = {**position, "draw": position["draw"] + 1, "used": 0, "lanes": position["lanes"] | draw.cursors}
                first, total, has_ended = self._count(draw)
                samples, used = sorted(draw.samples.items()), position["used"]
                while used < total:
                    stop = min(total, used + batch_size - count)
                    own += samples[max(used - first, 0) : max(stop - first, 0)]
                    on_earlier_ranks += min(stop, first) - min(used, first)
                    count, used = count + stop - used, stop
                    if count == batch_size:
                        reached = after if used == total else {**position, "used": used}
                        yield self._rank_batch(own, on_earlier_ranks, count, reached)
                        own, count, on_earlier_ranks = [], 0, 0
                position = after
                if has_ended:
                    break
        if count and not self._schedule.drop_last:
            yield self._rank_batch(own, on_earlier_ranks, count, position)

    def _draws(self, position: Position) -> Generator[Draw, None, None]:
        """This rank's part of each draw. Its lanes are divided among its workers."""
        loader = DrawLoader(self._corpora, self._spans, self._slots, self._schedule, position, self.allows_changes)
        workers = min(self._workers, len(self._spans))
        # All lanes need their next block at about the same time, so a worker has to be a whole block ahead.
        ahead = 2 + sum(corpus.buffer_size * corpus.lanes for corpus in self._corpora) // self._schedule.batch_size
        # Each worker is the only one of its DataLoader, so that a shard that divides itself among workers stays whole.
        parts = [replace(loader, spans=self._spans[number::workers]) for number in range(workers)]
        loaders = [in_workers(part, None, 1, pin=False, ahead=ahead) for part in parts] or [iter(loader)]
        with ExitStack() as stack:
            for items in loaders:
                stack.enter_context(closing(items))
            while True:
                found: list[Any] = [None] * len(loaders)
                while not all(found):
                    found = [item or next(items) for item, items in zip(found, loaders, strict=True)]
                    reports.heartbeat.note_progress()
                draws = [pickle.loads(item) for item in found] if workers else found
                yield Draw(
                    {slot: sample for draw in draws for slot, sample in draw.samples.items()},
                    {name: cursor for draw in draws for name, cursor in draw.cursors.items()},
                    all(draw.has_ended for draw in draws),
                )

    def _count(self, draw: Draw) -> tuple[int, int, bool]:
        """The draw's samples on earlier ranks and on all ranks, and whether every lane has ended."""
        rank = 0 if self._schedule.assigner else self._schedule.rank
        shared = [span.name for span in (*self._spans[:1], *self._spans[-1:]) if span.name in draw.cursors]
        checksums = {name: fingerprint(draw.cursors[name]["marks"]) for name in shared}
        report = _Report(rank, len(draw.samples), draw.has_ended, checksums)
        counts, has_ended = control.current().gather_and_broadcast("the reading of the stream", list(report), _combine)
        return sum(counts[:rank]), sum(counts), has_ended

    def _rank_batch(self, own: list[tuple[int, Any]], first: int, count: int, position: Position) -> RankBatch:
        """`own` has this rank's slots and samples, which begin at the place `first` of a step of `count` samples."""
        schedule, epoch = self._schedule, position["epoch"]
        own = sorted(own, key=lambda pair: pair[0])
        samples = [sample for _, sample in own]

        def load(places: range) -> MicroBatch:
            generators.seed(derive(schedule.seed, "collate", epoch, position["draw"], position["used"], places.start))
            data = self._collate(samples[places.start - first : places.stop - first])
            return MicroBatch(places.start, len(places), data)

        if schedule.assigner:
            mark = fingerprint(samples[-1:])
            return RankBatch(epoch, count, [load(places) for places in schedule.assign(count)], position, load, mark)
        # A micro-batch keeps to the slots of one, so that it is the same on any number of ranks.
        length, batches, start = schedule.micro_batch_size or len(self._slots), [], first
        for _, group in itertools.groupby(own, key=lambda pair: (pair[0] - self._slots.start) // length):
            stop = start + len(list(group))
            batches += [load(range(place, min(place + length, stop))) for place in range(start, stop, length)]
            start = stop
        return RankBatch(epoch, count, batches, position)


def as_sharded(dataset: Any, schedule: Schedule, position: Position, workers: int) -> Stream | None:
    """On all ranks together: an iterable data set as a `Stream`, or None if every rank is to read it as it is.

    A run keeps the way of reading that it began with. Without a `micro_batch_size`, a script may count on one
    micro-batch on each rank, which a divided stream does not give once a lane has ended.
    """
    if position:
        return stream_of(corpora_of(dataset)) if "lanes" in position else None
    if not (is_hf_dataset(dataset) and schedule.shuffle):
        return None
    shards = dataset.num_shards if is_safe_to_shard(dataset) else 1
    all_shards = control.current().gather_and_broadcast("the start of the stream", shards)
    if min(all_shards) == max(all_shards) > 1:
        if schedule.micro_batch_size is None:
            log.info("Each rank reads all of this `datasets` stream. Set micro_batch_size to have its shards divided.")
            return None
        (corpus,) = corpora_of(dataset)
        if _begin_alike([corpus], workers):
            return stream_of([replace(corpus, may_differ_by_rank=False)])
    if dataset.num_shards > 1:
        log.info("This `datasets` stream cannot be divided by its shards, so each rank reads all of its own copy.")
    return None


def _combine(sent: list[Any]) -> tuple[list[int], bool]:
    """On rank 0: each data rank's samples in a draw, and whether every lane has ended."""
    rank_reports = list(map(_Report._make, sent))
    checksums = {pair for report in rank_reports for pair in report.checksums.items()}
    if len(checksums) > len(dict(checksums)):
        raise UsageError(f"Two ranks got different samples from one shard of the stream. {_SAME_ON_ALL_RANKS}")
    counts = {report.data_rank: report.samples for report in rank_reports}
    return [counts[rank] for rank in sorted(counts)], all(report.has_ended for report in rank_reports)


def _begin_alike(corpora: list[Corpus], workers: int) -> bool:
    """On all ranks together: whether the `datasets` streams among them begin with the same samples on all."""
    job, doubtful = control.current(), [corpus for corpus in corpora if corpus.may_differ_by_rank]
    if job.size == 1 or not doubtful:
        return True
    probe = partial(_fingerprint_of_start, doubtful)
    found = job.gather_and_broadcast("the start of the stream", call_in_worker(probe) if workers else probe())
    return len(set(found)) == 1


def _fingerprint_of_start(corpora: list[Corpus]) -> int | None:
    hide_worker_from_datasets({})
    generators.seed(0)
    streams: list[Iterator[Any]] = [iter(stream_of([replace(corpus, packer=None)])) for corpus in corpora]
    return fingerprint([list(itertools.islice(samples, _COMPARED_SAMPLES)) for samples in streams])

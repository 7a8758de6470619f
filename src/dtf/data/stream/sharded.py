"""Turns a `dtf.Stream` into each rank's batches, of which it reads only its own part.

A step is the next `batch_size` samples of the draws (`draws.py`), which is one whole draw until a lane ends. After
that a step takes several draws, and the ranks whose lanes go on send samples to the others (`exchange.py`). A step's
samples are in the order of their slots, so each rank has read a consecutive part of it.
"""

import itertools
import pickle
from collections.abc import Generator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import default_collate

from dtf.comm import generators
from dtf.comm.batches import fingerprint
from dtf.data.schedule import Schedule
from dtf.data.sources import Collate, MicroBatch, RankBatch
from dtf.data.stream.draws import Draw, DrawLoader, LaneSpan, lanes_of
from dtf.data.stream.exchange import CannotSend, SampleExchange
from dtf.data.stream.introspection import batches_after_shuffle, is_hf_dataset, is_safe_to_shard
from dtf.data.stream.probe import Findings, probe
from dtf.data.stream.shards import Corpus, Stream, corpora_of, stream_of
from dtf.data.stream.source import StreamEnded
from dtf.data.workers import in_workers
from dtf.errors import UsageError
from dtf.launch.recovery import reports
from dtf.log import get_logger
from dtf.rpc import control, serialization
from dtf.seeds import derive

#: What a checkpoint stores:
#:   epoch, draw, used   the epoch, the first draw that is not used up, and how many of its samples are
#:   lanes               by name, each lane's `Cursor` before that draw. Between checkpoints a rank has only its own
#:   layout, weights     the settings that give the cursors their meaning, and the mixture's weights
#:   keeps_state         the numbers of the corpora that are read as one shard, since their functions keep state
#: Between checkpoints it also has `reads_all`, once the ranks have met a sample that they cannot send.
Position = dict[str, Any]

_SAME_ON_ALL_RANKS = "Give every rank the whole stream, and seed any random generator of its own."
_CANNOT_SEND = (
    "The stream's samples hold the type %s, which ranks cannot send to each other, so %s. To have it divided, "
    "give tensors, arrays, numbers, strings and bytes, in dicts, lists and tuples."
)
_KEEPS_STATE = "a function in it keeps state from one sample to the next, or gives other samples each time"
_BATCHES_AFTER_SHUFFLE = "a batched map or filter needs the rows of its shuffle(); if it does not, call shuffle() last"
_NOT_DIVIDED = "This `datasets` stream is not divided by its shards, so each rank reads all of it: %s."

log = get_logger()


class _Report(NamedTuple):
    """What a rank tells rank 0 about a draw."""

    data_rank: int
    samples: int
    has_ended: bool
    #: By name, a checksum of the current block of its first and last lane, which other ranks may read too.
    checksums: dict[str, int | None]


class _Part(NamedTuple):
    """What a rank reads: its number among the data ranks that read different parts, its slots, and their lanes."""

    rank: int
    slots: range
    spans: list[LaneSpan]


class ShardedSource:
    """The `Source` for a `dtf.Stream`."""

    length = None

    def __init__(self, stream: Stream, schedule: Schedule, collate: Collate | None, workers: int) -> None:
        self._given, self._schedule = corpora_of(stream), schedule
        self._collate, self._workers = collate or default_collate, workers
        if len(self._given) > 1 and schedule.epochs is not None:
            raise UsageError("A mixture of streams never ends. Train it with steps=, and evaluate each stream alone.")
        #: Whether a resume may continue with other samples than the run had read.
        self.allows_changes = False
        self._arrange([])

    def _arrange(self, keeps_state: list[int]) -> None:
        """Divide the corpora among the ranks. Those with the numbers in `keeps_state` become one shard each."""
        schedule = self._schedule
        self._corpora = [
            corpus.with_state() if number in keeps_state and corpus.hf_dataset is not None else corpus
            for number, corpus in enumerate(self._given)
        ]
        whole, own = range(schedule.batch_size), schedule.assign(schedule.batch_size, schedule.rank)
        slots = range(own[0].start, own[-1].stop) if own else range(0)
        self._whole = _Part(0, whole, lanes_of(self._corpora, schedule.batch_size, whole))
        self._own = _Part(schedule.rank, slots, lanes_of(self._corpora, schedule.batch_size, slots))

    def batches(self, position: Position) -> Generator[RankBatch, None, None]:
        position = self._checked(position)
        while self._schedule.epochs is None or position["epoch"] < self._schedule.epochs:
            is_empty = not (position["draw"] or position["used"])
            try:
                with closing(self._read_epoch(position)) as batches:
                    for batch in batches:
                        is_empty, position = False, batch.position
                        yield batch
            except CannotSend as error:
                log.warning(_CANNOT_SEND, error, "every rank reads every shard")
                position = {**self.with_current_state(position), "reads_all": True}
                continue
            if is_empty:
                raise StreamEnded(
                    f"The stream gave too few samples for a step in epoch {position['epoch']}. If it can be read "
                    "only once, as a generator can, use epochs=1, or a dtf.Stream that makes it anew."
                )
            position = position | self._start_of(position["epoch"] + 1)

    def with_current_state(self, position: Position) -> Position:
        """On all ranks together: `position` for a checkpoint, with the cursors of every rank's lanes."""
        if "lanes" not in position or self._part(position) is self._whole:
            return {key: value for key, value in position.items() if key != "reads_all"}

        def merge(_: list[Any], blobs: list[bytes]) -> tuple[None, bytes]:
            lanes = {name: cursor for blob in blobs for name, cursor in serialization.unpack(blob).items()}
            return None, serialization.pack(lanes, "the stream's state")

        own = {span.name: position["lanes"][span.name] for span in self._own.spans if span.name in position["lanes"]}
        packed = serialization.pack(own, "the stream's state")
        _, merged = control.current().gather_and_broadcast_bytes("a checkpoint", None, packed, merge)
        return {**position, "lanes": {**position["lanes"], **serialization.unpack(merged)}}

    @cached_property
    def _exchange(self) -> SampleExchange:
        return SampleExchange(self._schedule)

    def _part(self, position: Position) -> _Part:
        """The part that this rank reads from `position` on. Across islands, it may be assigned any sample."""
        schedule = self._schedule
        is_divided = schedule.size > 1 and len(self._whole.spans) > 1 and not schedule.assigner
        return self._own if is_divided and not position.get("reads_all") else self._whole

    def _start_of(self, epoch: int) -> Position:
        shapes = [
            [corpus.shards, corpus.lanes, corpus.buffer_size, corpus.shuffle_buffer, repr(corpus.packer)]
            for corpus in self._corpora
        ]
        layout = [self._schedule.seed, self._schedule.shuffle, *shapes]
        weights = [corpus.weight for corpus in self._corpora]
        keeps_state = [number for number, corpus in enumerate(self._corpora) if corpus.keeps_state]
        settings = {"layout": layout, "weights": weights, "keeps_state": keeps_state}
        return {"epoch": epoch, "draw": 0, "used": 0, "lanes": {}, **settings}

    def _checked(self, position: Position) -> Position:
        """The position to begin at, once the ranks and the checkpoint are seen to have the same stream."""
        self._arrange(position.get("keeps_state", []))
        start = self._start_of(position.get("epoch", 0))
        shape = f"given {start['layout'][2:]} with the weights {start['weights']}"
        control.current().require_same("the start of the stream", shape, "Every rank needs the whole stream")
        if not position:
            self._arrange([number for number, corpus in enumerate(self._given) if _needs_one_pass(corpus)])
            return self._start_of(0)
        has_same_layout = position.get("layout") == start["layout"]
        if not (self.allows_changes or (has_same_layout and position["weights"] == start["weights"])):
            raise UsageError(
                "The stream's shards, open_shards, buffer_size, packing or weights are not those of the checkpoint. "
                "Restore them, use another directory for a new run, or pass allow_changes=True to go on with this one."
            )
        if not has_same_layout:
            log.warning("The stream is now divided or ordered differently, so its epoch begins again.")
            return {**self._checked({}), "epoch": start["epoch"]}
        return {**position, "weights": start["weights"]}

    def _read_epoch(self, position: Position) -> Generator[RankBatch, None, None]:
        batch_size, part, first_draw = self._schedule.batch_size, self._part(position), position["draw"]
        may_send = part is self._own and len(self._corpora) == 1  # The lanes of a mixture never end.
        #: The step so far: this rank's slots and samples, and for each draw, how many samples precede each part.
        own, step_edges, count = list[tuple[int, Any]](), list[NDArray[np.int64]](), 0
        with closing(self._draws(position, part)) as draws:
            for draw in draws:
                if may_send and position["draw"] == first_draw:
                    self._exchange.require_sendable(list(draw.samples.values()))
                after = {**position, "draw": position["draw"] + 1, "used": 0, "lanes": position["lanes"] | draw.cursors}
                counts, has_ended = self._count(draw, part)
                edges, first, total = np.cumsum([0, *counts]), sum(counts[: part.rank]), sum(counts)
                samples, used = sorted(draw.samples.items()), position["used"]
                while used < total:
                    stop = min(total, used + batch_size - count)
                    own += samples[max(used - first, 0) : max(stop - first, 0)]
                    step_edges.append(edges.clip(used, stop) - used)
                    count, used = count + stop - used, stop
                    if count == batch_size:
                        reached = after if used == total else {**position, "used": used}
                        yield self._rank_batch(own, np.sum(step_edges, 0).tolist(), reached, may_send=may_send)
                        own, step_edges, count = [], [], 0
                position = after
                if has_ended:
                    break
        if count and not self._schedule.drop_last:
            yield self._rank_batch(own, np.sum(step_edges, 0).tolist(), position, may_send=may_send)

    def _draws(self, position: Position, part: _Part) -> Generator[Draw, None, None]:
        """This rank's part of each draw. Its lanes are divided among its workers."""
        loader = DrawLoader(self._corpora, part.spans, part.slots, self._schedule, position, self.allows_changes)
        workers = min(self._workers, len(part.spans))
        # All lanes need their next block at about the same time, so a worker has to be a whole block ahead.
        in_blocks = sum(
            corpus.buffer_size * corpus.lanes + (0 if corpus.packer else corpus.shuffle_buffer)
            for corpus in self._corpora
        )
        ahead = 2 + in_blocks // self._schedule.batch_size
        # Each worker is the only one of its DataLoader, so that a shard that divides itself among workers stays whole.
        pieces = [replace(loader, spans=part.spans[number::workers]) for number in range(workers)]
        loaders = [in_workers(piece, None, 1, pin=False, ahead=ahead) for piece in pieces] or [iter(loader)]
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

    def _count(self, draw: Draw, part: _Part) -> tuple[list[int], bool]:
        """The draw's samples in each part, and whether every lane has ended."""
        shared = [span.name for span in (*part.spans[:1], *part.spans[-1:]) if span.name in draw.cursors]
        checksums = {name: fingerprint(draw.cursors[name]["summaries"]) for name in shared}
        report = _Report(part.rank, len(draw.samples), draw.has_ended, checksums)
        counts, has_ended = control.current().gather_and_broadcast("the reading of the stream", list(report), _combine)
        return counts, has_ended

    def _rank_batch(
        self, own: list[tuple[int, Any]], edges: list[int], position: Position, *, may_send: bool
    ) -> RankBatch:
        """`own` has the slots and samples that this rank has read. `edges` are the places between the ranks' parts."""
        schedule, epoch, count = self._schedule, position["epoch"], edges[-1]
        samples, assigned = [sample for _, sample in sorted(own, key=lambda pair: pair[0])], schedule.assign(count)
        if may_send:
            samples = self._exchange.redistribute(samples, list(itertools.starmap(range, itertools.pairwise(edges))))
        first = assigned[0].start if assigned and self._part(position) is self._own else 0

        def load(places: range) -> MicroBatch:
            generators.seed(derive(schedule.seed, "collate", epoch, position["draw"], position["used"], places.start))
            data = self._collate(samples[places.start - first : places.stop - first])
            return MicroBatch(places.start, len(places), data)

        if schedule.assigner:
            last_sample = fingerprint(samples[-1:])
            return RankBatch(epoch, count, list(map(load, assigned)), position, load, last_sample)
        return RankBatch(epoch, count, list(map(load, assigned)), position)


def as_sharded(dataset: Any, schedule: Schedule, position: Position) -> Stream | None:
    """On all ranks together: an iterable data set as a `Stream`, or None if every rank is to read it as it is.

    A run keeps the way of reading that it began with.
    """
    if position:
        return stream_of(corpora_of(dataset)) if "lanes" in position else None
    if not (is_hf_dataset(dataset) and schedule.shuffle):
        return None
    shards = dataset.num_shards if is_safe_to_shard(dataset) else 1
    all_shards = control.current().gather_and_broadcast("the start of the stream", shards)
    reason = _BATCHES_AFTER_SHUFFLE if batches_after_shuffle(dataset) else "its shards would give other samples"
    if min(all_shards) == max(all_shards) > 1:
        (corpus,) = corpora_of(dataset)
        findings = _probe_on_all_ranks(corpus)
        if obstacle := _obstacle(findings):
            reason = obstacle
        elif len({found.checksum for found in findings}) > 1:
            reason = "the ranks' copies begin with different samples"
        elif findings[0].unsendable_type:
            log.info(_CANNOT_SEND, findings[0].unsendable_type, "each rank reads all of this `datasets` stream")
            return None
        else:
            return stream_of([replace(corpus, hf_dataset=None)])
    if dataset.num_shards > 1:
        log.info(_NOT_DIVIDED, reason)
    return None


def _combine(sent: list[Any]) -> tuple[list[int], bool]:
    """On rank 0: each data rank's samples in a draw, and whether every lane has ended."""
    rank_reports = list(map(_Report._make, sent))
    checksums = {pair for report in rank_reports for pair in report.checksums.items()}
    if len(checksums) > len(dict(checksums)):
        raise UsageError(f"Two ranks got different samples from one shard of the stream. {_SAME_ON_ALL_RANKS}")
    counts = {report.data_rank: report.samples for report in rank_reports}
    return [counts[rank] for rank in sorted(counts)], all(report.has_ended for report in rank_reports)


def _needs_one_pass(corpus: Corpus) -> bool:
    """On all ranks together: whether a stream given to `pack` or `mix` must be read from its start, as one shard."""
    dataset = corpus.hf_dataset
    if dataset is None:
        return False
    findings = _probe_on_all_ranks(corpus)
    obstacle = _obstacle(findings)
    if len({found.checksum for found in findings}) > 1:
        raise UsageError(f"The ranks' streams begin with different samples. {_SAME_ON_ALL_RANKS}")
    if dataset.num_shards > 1 and (obstacle or batches_after_shuffle(dataset)):
        log.info("A `datasets` stream is read as one shard: %s.", obstacle or _BATCHES_AFTER_SHUFFLE)
    return obstacle is not None


def _probe_on_all_ranks(corpus: Corpus) -> list[Findings]:
    """The findings of the ranks that could read the stream, or else all errors. One alone may be the network's."""
    sent = control.current().gather_and_broadcast("the start of the stream", [*probe(corpus)])
    findings = list(map(Findings._make, sent))
    return [found for found in findings if not found.error] or findings


def _obstacle(findings: list[Findings]) -> str | None:
    """Why the stream's functions must see all of its samples, in order; None if they need not."""
    if any(found.keeps_state for found in findings):
        return _KEEPS_STATE
    errors = [found.error for found in findings if found.error]
    return f"its functions could not be tried in a forked process ({errors[0]})" if errors else None

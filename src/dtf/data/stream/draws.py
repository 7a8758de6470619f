"""Decides which lane fills each slot of a batch, and reads the lanes of one rank or loader worker.

A *draw* has `batch_size` slots, and a rank owns the slots of its micro-batches. The lanes lie side by side along the
slots, each as wide as its share of the samples. A slot takes a sample from the lane at one point within it, and that
point moves from draw to draw (systematic sampling). So each lane gets its share, a rank always needs the same few
lanes, and nothing depends on the number of ranks. The slots of a lane that has ended stay empty.
"""

import itertools
import pickle
import time
from collections.abc import Generator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset, get_worker_info

from dtf.comm.batches import map_tensors
from dtf.data.schedule import Schedule
from dtf.data.stream.epoch import hide_worker_from_datasets
from dtf.data.stream.lanes import Cursor, Lane
from dtf.data.stream.shards import Corpus
from dtf.seeds import derive

#: The points in a slot, and how far each draw moves among them. The golden ratio spreads the draws most evenly.
_POINTS, _STRIDE = 1 << 32, 0x9E3779B9
_PROGRESS_EVERY_S = 1.0


class LaneSpan(NamedTuple):
    """A lane: its corpus, its number in that corpus, and the points that it covers."""

    corpus: int
    number: int
    points: range

    @property
    def name(self) -> str:
        """Its key in a checkpoint."""
        return f"{self.corpus}.{self.number}"

    def slots(self, draw: int) -> range:
        """The slots that it fills in a draw."""
        point = draw * _STRIDE % _POINTS
        return range(-((point - self.points.start) // _POINTS), -((point - self.points.stop) // _POINTS))


def lanes_of(corpora: list[Corpus], batch_size: int, slots: range) -> list[LaneSpan]:
    """The lanes that ever fill one of `slots`. Within a corpus, a lane's width follows its number of shards."""
    widths = {
        (place, number): Fraction(corpus.weight) * len(range(number, corpus.shards, corpus.lanes)) / corpus.shards
        for place, corpus in enumerate(corpora)
        for number in range(corpus.lanes)
    }
    sums = [Fraction(0), *itertools.accumulate(widths.values())]
    edges = [round(total / sums[-1] * batch_size * _POINTS) for total in sums]
    return [
        LaneSpan(*lane, range(start, stop))
        for lane, (start, stop) in zip(widths, itertools.pairwise(edges), strict=True)
        if start < slots.stop * _POINTS and stop > slots.start * _POINTS
    ]


class Draw(NamedTuple):
    """What some lanes gave for one draw."""

    #: By slot, for the rank's own slots.
    samples: dict[int, Any]
    #: By name, the new cursors of the lanes that were read.
    cursors: dict[str, dict[str, Any]]
    has_ended: bool


@dataclass(eq=False)
class DrawLoader(IterableDataset[Any]):
    """Yields a `Draw` for each draw from `position` on; in a worker, as bytes.

    It first yields None, and does so again now and then while a resume skips samples.
    """

    corpora: list[Corpus]
    spans: list[LaneSpan]
    slots: range
    schedule: Schedule
    position: dict[str, Any]
    allows_changes: bool

    def __iter__(self) -> Generator[Draw | bytes | None, None, None]:
        hide_worker_from_datasets({})
        yield None
        lanes, last_progress = [self._lane(span) for span in self.spans], time.monotonic()
        for lane in lanes:
            for _ in lane.resume(allows_changes=self.allows_changes):
                if time.monotonic() - last_progress > _PROGRESS_EVERY_S:
                    last_progress = time.monotonic()
                    yield None
        for number in itertools.count(self.position["draw"]):
            samples, cursors = {}, {}
            for span, lane in zip(self.spans, lanes, strict=True):
                if not lane.has_ended and (slots := span.slots(number)):
                    taken = zip(slots, lane.take(len(slots)), strict=False)
                    samples.update({slot: sample for slot, sample in taken if slot in self.slots})
                    cursors[span.name] = lane.cursor._asdict()
            has_ended = all(lane.has_ended for lane in lanes)
            if get_worker_info() is None:
                yield Draw(samples, cursors, has_ended)
            else:  # Torch's queue would open a file for each tensor, and pickle would write all of a view's storage.
                yield pickle.dumps(Draw(map_tensors(torch.Tensor.clone, samples), cursors, has_ended))

    def _lane(self, span: LaneSpan) -> Lane:
        cursor = Cursor(**self.position["lanes"].get(span.name, {"epoch": self.position["epoch"]}))
        seed = derive(self.schedule.seed, "corpus", span.corpus)
        is_endless = len(self.corpora) > 1
        return Lane(self.corpora[span.corpus], span.number, seed, self.schedule, cursor, is_endless=is_endless)

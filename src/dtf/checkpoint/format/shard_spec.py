"""Which indices of a whole tensor a rank, or a file of a checkpoint, holds."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import torch

Span = tuple[int, int]
Box = tuple[slice, ...]


@dataclass(frozen=True)
class ShardSpec:
    """The indices of a whole tensor that one rank holds."""

    #: Of the whole.
    shape: tuple[int, ...]
    #: For each dimension, the runs of indices that are held, end to end.
    spans: tuple[tuple[Span, ...], ...]

    @staticmethod
    def whole(shape: Sequence[int]) -> "ShardSpec":
        """The spec of a tensor that is not split."""
        return ShardSpec(tuple(shape), tuple(((0, length),) for length in shape))

    @staticmethod
    def from_json(shape: Sequence[int], spans: Sequence[Sequence[Sequence[int]]]) -> "ShardSpec":
        """The spec whose `shape` and `spans` have been through JSON."""
        return ShardSpec(tuple(shape), tuple(tuple((start, stop) for start, stop in runs) for runs in spans))

    @property
    def size(self) -> int:
        """The number of elements that are held."""
        return math.prod(self.local_shape)

    @property
    def local_shape(self) -> tuple[int, ...]:
        return tuple(sum(stop - start for start, stop in runs) for runs in self.spans)

    def narrowed(self, dim: int, wanted: Sequence[Span]) -> "ShardSpec":
        """A piece of this piece. `wanted` counts within what is held."""
        runs = [
            (whole.start + max(start, held.start) - held.start, whole.start + min(stop, held.stop) - held.start)
            for start, stop in wanted
            for whole, held in _paired(self.spans[dim])
            if max(start, held.start) < min(stop, held.stop)
        ]
        return ShardSpec(self.shape, (*self.spans[:dim], tuple(runs), *self.spans[dim + 1 :]))

    def cut(self, whole: "torch.Tensor", device: "torch.device | str") -> "torch.Tensor":
        """A copy of this piece of `whole`."""
        held = whole.new_empty(self.local_shape, device=device)
        for outer, inner in self._boxes():
            held[inner] = whole[outer]
        return held

    def place(self, held: "torch.Tensor", whole: "torch.Tensor") -> None:
        """Copy `held`, the values of this piece, to their places in `whole`."""
        for outer, inner in self._boxes():
            whole[outer] = held[inner]

    def overlap(self, other: "ShardSpec") -> list[tuple[Box, Box]]:
        """The blocks of elements that both pieces hold, each as its place in this piece and its place in `other`."""
        by_dim = [_common(ours, theirs) for ours, theirs in zip(self.spans, other.spans, strict=True)]
        return [
            (tuple(ours for ours, _ in pairs), tuple(theirs for _, theirs in pairs))
            for pairs in itertools.product(*by_dim)
        ]

    def box_of(self, part: "ShardSpec") -> Box:
        """Where in this piece `part` lies, which is the piece itself or one run of it along one dimension."""
        blocks = self.overlap(part)
        first, last = blocks[0][0], blocks[-1][0]
        return tuple(slice(begin.start, end.stop) for begin, end in zip(first, last, strict=True))

    def _boxes(self) -> Iterator[tuple[Box, Box]]:
        for pairs in itertools.product(*map(_paired, self.spans)):
            yield tuple(whole for whole, _ in pairs), tuple(held for _, held in pairs)


def _paired(runs: Sequence[Span]) -> list[tuple[slice, slice]]:
    ends = itertools.accumulate(stop - start for start, stop in runs)
    return [
        (slice(start, stop), slice(end - (stop - start), end)) for (start, stop), end in zip(runs, ends, strict=True)
    ]


def _common(ours: Sequence[Span], theirs: Sequence[Span]) -> list[tuple[slice, slice]]:
    """Along one dimension, the runs that both hold, each counted within the one and within the other."""
    common = []
    for (whole, held), (other_whole, other_held) in itertools.product(_paired(ours), _paired(theirs)):
        start, stop = max(whole.start, other_whole.start), min(whole.stop, other_whole.stop)
        if start < stop:
            own, other = held.start - whole.start, other_held.start - other_whole.start
            common.append((slice(start + own, stop + own), slice(start + other, stop + other)))
    return common


def covers(parts: Collection[ShardSpec]) -> bool:
    """Whether these pieces of one tensor hold every element of it between them."""
    # One cell for each box between the pieces' edges, and not for each element.
    edges = [
        sorted({0, length, *(edge for part in parts for run in part.spans[dim] for edge in run)})
        for dim, length in enumerate(next(iter(parts)).shape)
    ]
    cells = [{edge: cell for cell, edge in enumerate(found)} for found in edges]
    held = np.zeros([len(found) - 1 for found in edges], bool)
    for part in parts:
        for box in itertools.product(*part.spans):
            held[tuple(slice(cell[start], cell[stop]) for cell, (start, stop) in zip(cells, box, strict=True))] = True
    return bool(held.all())


def chunk(length: int, rank: int, size: int) -> Span:
    """A rank's run of `length` items, as FSDP and DTensor cut them."""
    each = -(-length // size)
    return min(rank * each, length), min((rank + 1) * each, length)

"""Reads a block of a stored tensor from its file, without the rest of that tensor."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import IO

import numpy as np
from numpy.typing import NDArray

from dtf.checkpoint.format.index import Slice
from dtf.checkpoint.format.shard_spec import Box

#: A tensor's bytes. It has the tensor's shape, and one more dimension for the bytes of an element.
Bytes = NDArray[np.uint8]

#: Shorter runs of bytes are read together with the gaps between them, which is quicker.
_SHORTEST_READ = 1 << 16
_BATCH_BYTES = 1 << 24


def fill(array: Bytes, box: Box, read_into: Callable[[Bytes], None]) -> None:
    """Set `array[box]` by `read_into`, which needs a contiguous array."""
    target = array[(*box, slice(None))]
    if target.flags.c_contiguous:
        read_into(target)
    else:
        read_into(buffer := np.empty(target.shape, np.uint8))
        target[...] = buffer


def read(file: IO[bytes], block: Slice, out: Bytes) -> None:
    """Read a block of `file` into `out`, which is contiguous."""
    shape, runs = (*block.shape, block.item_bytes), [*block.runs, (0, block.item_bytes)]
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    cut = max((dim for dim, length in enumerate(shape) if runs[dim] != (0, length)), default=0)
    is_direct = cut == 0 or (runs[cut][1] - runs[cut][0]) * strides[cut] >= _SHORTEST_READ
    # One read takes several rows along this dimension, for one index of each dimension before it.
    dim = cut if is_direct else cut - 1
    first, last = runs[dim]
    batch = last - first if is_direct else max(1, _BATCH_BYTES // strides[dim])
    for outer in itertools.product(*(range(*run) for run in runs[:dim])):
        offset = block.offset + sum(index * stride for index, stride in zip(outer, strides, strict=False))
        target = out[tuple(index - start for index, (start, _) in zip(outer, runs, strict=False))]
        for start in range(first, last, batch):
            part = target[start - first : start - first + batch]
            rows = part if is_direct else np.empty((len(part), *shape[dim + 1 :]), np.uint8)
            file.seek(offset + start * strides[dim])
            if file.readinto(rows.reshape(-1).data) != rows.nbytes:  # type: ignore[attr-defined]
                raise OSError(f"{block.file} was cut short while it was being read")
            if not is_direct:
                part[...] = rows[:, slice(*runs[cut])]


def in_batches(file: IO[bytes], block: Slice) -> Iterator[Bytes]:
    """A block's bytes in order, some rows at a time."""
    shape = (*(stop - start for start, stop in block.runs), block.item_bytes)
    parts = [block]
    if block.runs:
        (first, last), rows = block.runs[0], max(1, _BATCH_BYTES // math.prod(shape[1:]))
        starts = range(first, last, rows)
        parts = [block._replace(runs=((start, min(start + rows, last)), *block.runs[1:])) for start in starts]
    for part in parts:
        read(file, part, out := np.empty([*(stop - start for start, stop in part.runs), part.item_bytes], np.uint8))
        yield out

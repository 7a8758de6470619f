"""The order of a data set's samples in each epoch."""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from dtf.sampling.seeds import derive

_BLOCK = 1 << 14
_ROUNDS = 6


def shuffled(length: int, seed: int, epoch: int, positions: range) -> list[int]:
    """The samples at `positions` of an epoch's shuffle. Memory and time do not grow with `length`."""
    samples: list[int] = []
    for block in range(positions.start // _BLOCK, -(-positions.stop // _BLOCK)):
        first = block * _BLOCK
        part = slice(max(positions.start - first, 0), positions.stop - first)
        samples += _block(length, seed, epoch, block)[part].tolist()
    return samples


@lru_cache(maxsize=4)
def _block(length: int, seed: int, epoch: int, block: int) -> NDArray[np.uint64]:
    # A Feistel network permutes a square just large enough; values past the end walk on until they fit.
    # NumPy's own shuffle would need the whole epoch in memory, and may change between its releases.
    side = np.uint64(math.isqrt(length - 1) + 1)
    keys = [np.uint64(derive(seed, "order", epoch, number)) for number in range(_ROUNDS)]
    values = np.arange(block * _BLOCK, min((block + 1) * _BLOCK, length), dtype=np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        left, right = np.divmod(values[pending], side)
        for key in keys:
            left, right = right, (left + _scramble(right ^ key) % side) % side
        values[pending] = left * side + right
        pending = pending[values[pending] >= length]
    return values


def _scramble(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return values ^ (values >> np.uint64(31))

"""Gradients that ride along in the ranks' meeting, since on CPUs that is over before Gloo's threads have woken."""

import ctypes

import numpy as np
import torch

from dtf.comm import islands
from dtf.comm.world import island
from dtf.compress.reducer import Reducer
from dtf.metrics import traffic

#: Of all ranks together, as rank 0 receives, adds and sends them by itself.
MOST_BYTES = 1 << 19
_DTYPES = {torch.float32: np.float32, torch.float64: np.float64}


def can_ride(flat: torch.Tensor, reducer: Reducer) -> bool:
    world = island()
    is_plain = type(flat) is torch.Tensor and flat.is_cpu and flat.dtype in _DTYPES and reducer.codec is None
    is_here = reducer.peers.size == world.size == world.local_size and islands.current() is None
    return is_plain and is_here and flat.nbytes * world.size <= MOST_BYTES


def pack(flat: torch.Tensor) -> bytes:
    return ctypes.string_at(flat.data_ptr(), flat.nbytes)  # Quicker than through NumPy.


def add_up(sent: list[bytes], dtype: torch.dtype) -> bytes:
    """In the order of the ranks. Nothing unless all have sent theirs."""
    if not all(sent):
        return b""
    total, *terms = (np.frombuffer(it, _DTYPES[dtype]) for it in sent)
    with np.errstate(all="ignore"):
        return sum(terms, total).tobytes()


def receive(flat: torch.Tensor, total: bytes) -> None:
    assert len(total) == flat.nbytes
    traffic.count(len(total))
    ctypes.memmove(flat.data_ptr(), total, len(total))

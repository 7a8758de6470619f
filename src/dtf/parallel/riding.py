"""Gradients that ride along in the ranks' meeting, since on CPUs that is over before Gloo's threads have woken."""

import numpy as np
import torch

from dtf.comm import islands
from dtf.comm.world import island
from dtf.compress.reducer import Reducer
from dtf.metrics import traffic

#: Of all ranks together, as rank 0 receives, adds and sends them by itself.
MOST_BYTES = 1 << 19


def can_ride(flat: torch.Tensor, reducer: Reducer) -> bool:
    world = island()
    is_plain = flat.is_cpu and flat.dtype in (torch.float32, torch.float64) and reducer.codec is None
    is_here = reducer.peers.size == world.size == world.local_size and islands.current() is None
    return is_plain and is_here and flat.nbytes * world.size <= MOST_BYTES


def add_up(sent: list[bytes], like: torch.Tensor) -> bytes:
    """In the order of the ranks. Nothing unless all have sent theirs."""
    if not all(sent):
        return b""
    total = np.frombuffer(sent[0], like.numpy().dtype).copy()
    with np.errstate(all="ignore"):
        for term in sent[1:]:
            total += np.frombuffer(term, total.dtype)
    return total.tobytes()


def receive(flat: torch.Tensor, total: bytes) -> None:
    traffic.count(len(total))
    flat.numpy().data.cast("B")[:] = total

"""Asynchronous collectives that count their bytes, and a scheduler that overlaps exchanges of them without a thread.

An exchange is a generator that starts a collective, yields its Work, and is resumed once that has completed. Each
new exchange queues one resumption of the exchanges before it. That order depends only on the order of the exchanges,
so every rank starts the same collectives in the same order, however late it runs them.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dtf.comm import compat, duplex
from dtf.comm.mesh import Axis
from dtf.comm.world import coordinator, island
from dtf.metrics import traffic

#: In one exchange: a reduce to each machine's leader, two collectives between the leaders, and a broadcast back.
MAX_COLLECTIVES = 4


def all_reduce(values: Tensor, axis: Axis) -> Any:
    """Start to sum `values` over the ranks, in place."""
    coordinator().count_all_reduce(2 * values.nbytes * (axis.size - 1) // axis.size)
    return dist.all_reduce(values, group=axis.group, async_op=True)


def all_gather(parts: Tensor, axis: Axis) -> Any:
    """Start to fill in the other ranks' entries of `parts`. This rank has filled in its own."""
    mine = parts[axis.rank]
    traffic.count(mine.nbytes * (axis.size - 1))
    if duplex.is_for_gloo(parts):
        return _PolledSwap(parts, mine.expand_as(parts), axis)
    return compat.all_gather_into(parts.view(-1), mine.view(-1), axis.group, async_op=True)


def all_to_all(received: Tensor, parts: Tensor, axis: Axis) -> Any:
    """Start to send `parts[r]` to each rank r, and to fill `received[r]` from it."""
    traffic.count(parts.nbytes * (axis.size - 1) // axis.size)
    if duplex.is_for_gloo(parts):
        received[axis.rank] = parts[axis.rank]
        return _PolledSwap(received, parts, axis)
    return dist.all_to_all_single(received, parts, group=axis.group, async_op=True)


class _PolledSwap(duplex.Swap):
    """A swap on Gloo whose completion can be checked without waiting."""

    def __init__(self, received: Tensor, parts: Tensor, axis: Axis) -> None:
        super().__init__(received, parts, axis.group)
        # Sends and receives cannot be polled, but this can, and it travels behind them.
        mark = parts.new_zeros(axis.size)
        self._marker: Any = dist.all_to_all_single(mark.clone(), mark, group=axis.group, async_op=True)

    def is_completed(self) -> bool:
        return bool(self._marker.is_completed())


@dataclass
class _Exchange:
    """A running exchange, and the Work that it is waiting for."""

    collectives: Iterator[Any]
    awaited: Any = None


class AsyncOpScheduler:
    """Resumes exchanges in an order that is the same on every rank.

    With `in_background`, nothing blocks before `finish`, since another rank may not have begun its exchanges. A GPU
    then works on a separate stream, and a CPU polls and leaves unfinished collectives for later.
    """

    def __init__(self, *, in_background: bool) -> None:
        world = island()
        self._device = world.device
        self._stream = torch.Stream(world.device) if in_background and world.device.type in ("cuda", "xpu") else None
        self._polls = in_background and world.backend not in ("nccl", "xccl")
        self._recent: deque[_Exchange] = deque(maxlen=MAX_COLLECTIVES)
        self._queue: deque[_Exchange] = deque()

    def add(self, collectives: Iterator[Any]) -> None:
        """Queue a new exchange, and advance the earlier ones."""
        # The oldest end and free their memory first. The newest starts before the last has to be waited for, so that
        # the link has something to carry while that one is decoded.
        recent, new = list(self._recent), _Exchange(collectives)
        self._queue += [*recent[:-1], new, *recent[-1:]]
        self._recent.append(new)
        if self._stream is not None:
            self._stream.wait_stream(torch.accelerator.current_stream())
        self.advance()

    def advance(self) -> None:
        """Resume the queued exchanges. In the background, stop at the first that would block."""
        if self._queue:
            self._resume_queued(wait=not self._polls)

    def finish(self) -> None:
        """Run all exchanges to their ends."""
        self._queue += list(self._recent) * MAX_COLLECTIVES
        self._resume_queued(wait=True)
        assert all(exchange.awaited is None for exchange in self._recent)
        self._recent.clear()
        if self._stream is not None:
            with traffic.waiting(self._device):
                torch.accelerator.current_stream().wait_stream(self._stream)

    def _resume_queued(self, *, wait: bool) -> None:
        with _no_grad_or_autocast(self._device), self._stream or nullcontext():
            while self._queue and (wait or (awaited := self._queue[0].awaited) is None or awaited.is_completed()):
                exchange = self._queue.popleft()
                if exchange.awaited is not None and self._stream is not None:
                    exchange.awaited.wait()
                elif exchange.awaited is not None:
                    wait_for([exchange.awaited])
                exchange.awaited = None  # It holds on to its tensors.
                exchange.awaited = next(exchange.collectives, None)


def run(collectives: Iterable[Any]) -> None:
    """Run one exchange to its end. A GPU may overlap it with computation, so there it is not timed as waiting."""
    device = island().device
    with _no_grad_or_autocast(device):
        for work in filter(None, collectives):
            wait_for([work]) if device.type == "cpu" else work.wait()


def wait_for(works: Iterable[Any]) -> None:
    """Wait for collectives, and count the time as spent waiting for the network."""
    with traffic.waiting(island().device):
        for work in works:
            work.wait()  # On a GPU this orders the streams; the host goes on.


@contextmanager
def _no_grad_or_autocast(device: torch.device) -> Iterator[None]:
    """A script may call backward under autocast, or with create_graph."""
    with torch.no_grad(), torch.autocast("cpu" if device.type == "meta" else device.type, enabled=False):
        yield

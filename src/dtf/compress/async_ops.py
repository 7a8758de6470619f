"""Exchanges that take several trips, run side by side with no thread.

An exchange is a generator that starts a collective, yields it, and goes on once that has ended. Each new one gives
those before it a *turn*. The order of turns depends only on the order of exchanges, so every rank starts the same
collectives in the same order, however late it gets round to them.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from dtf.comm.world import island
from dtf.metrics import traffic

#: Into a machine's worker, twice between the workers, and back.
MOST_TRIPS = 4


@dataclass
class _Exchange:
    trips: Iterator[Any]
    awaited: Any = None


class Conveyor:
    """With `aside`, nothing waits before `finish`: a rank that others wait for may not have begun its exchanges.

    A GPU then works on a stream of its own, and a CPU leaves the turns that are not yet possible for later.
    """

    def __init__(self, *, aside: bool) -> None:
        world = island()
        self._device = world.device
        self._stream = torch.Stream(world.device) if aside and world.device.type in ("cuda", "xpu") else None
        self._polls = aside and world.backend not in ("nccl", "xccl")
        self._recent: deque[_Exchange] = deque(maxlen=MOST_TRIPS)
        self._turns: deque[_Exchange] = deque()

    def add(self, trips: Iterator[Any]) -> None:
        # The oldest end and free their memory first. The newest starts before the last has to be waited for, so that
        # the link has something to carry while that one is decoded.
        recent, new = list(self._recent), _Exchange(trips)
        self._turns += [*recent[:-1], new, *recent[-1:]]
        self._recent.append(new)
        if self._stream is not None:
            self._stream.wait_stream(torch.accelerator.current_stream())
        self.advance()

    def advance(self) -> None:
        if self._turns:
            self._take_turns(wait=not self._polls)

    def finish(self) -> None:
        self._turns += list(self._recent) * MOST_TRIPS
        self._take_turns(wait=True)
        assert all(exchange.awaited is None for exchange in self._recent)
        self._recent.clear()
        if self._stream is not None:
            with traffic.waiting(self._device):
                torch.accelerator.current_stream().wait_stream(self._stream)

    def _take_turns(self, *, wait: bool) -> None:
        with self._surroundings():
            while self._turns and (wait or (awaited := self._turns[0].awaited) is None or awaited.is_completed()):
                exchange = self._turns.popleft()
                if exchange.awaited is not None and self._stream is not None:
                    exchange.awaited.wait()
                elif exchange.awaited is not None:
                    wait_for([exchange.awaited])
                exchange.awaited = None  # It holds on to its tensors.
                exchange.awaited = next(exchange.trips, None)

    @contextmanager
    def _surroundings(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(_plain_arithmetic(self._device))
            if self._stream is not None:
                stack.enter_context(self._stream)
            yield


def run(trips: Iterable[Any]) -> None:
    """One exchange by itself, from start to end. A GPU may do it beside its computing, so that counts as no wait."""
    device = island().device
    with _plain_arithmetic(device):
        for work in filter(None, trips):
            wait_for([work]) if device.type == "cpu" else work.wait()


def wait_for(works: Iterable[Any]) -> None:
    with traffic.waiting(island().device):
        for work in works:
            work.wait()  # On a GPU this orders the streams; the host goes on.


@contextmanager
def _plain_arithmetic(device: torch.device) -> Iterator[None]:
    """A script may call backward under autocast, or with create_graph."""
    with torch.no_grad(), torch.autocast("cpu" if device.type == "meta" else device.type, enabled=False):
        yield

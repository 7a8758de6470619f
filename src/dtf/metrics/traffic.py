"""Counts the bytes of gradients that this rank sends, and the time for which its device waits for other ranks."""

import sys
import time
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dtf.metrics import spans
from dtf.metrics.values import Entry, Pending


class Meter:
    """Adds up what `count` and `waiting` report, for as long as it lives."""

    def __init__(self) -> None:
        self.sent_bytes: int | None = None
        self.waits: _Waits | None = None
        _meters.add(self)

    def take(self) -> list[Entry]:
        """What has been counted since the last call."""
        found = {"bytes_sent": self.sent_bytes, "wait_seconds": self.waits}
        self.sent_bytes = self.waits = None
        return [(name, value, 1) for name, value in found.items() if value is not None]


class _Waits(Pending):
    """A GPU's waits are spans between events, which are read once they have passed."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.spans: deque[tuple[Any, Any]] = deque()

    def is_ready(self) -> bool:
        while self.spans and self.spans[0][1].query():
            start, end = self.spans.popleft()
            self.seconds += start.elapsed_time(end) / 1000
        return not self.spans

    def result(self) -> float:
        while not self.is_ready():
            self.spans[0][1].synchronize()
        return round(self.seconds, 6)


_meters: "weakref.WeakSet[Meter]" = weakref.WeakSet()


def count(sent_bytes: int) -> None:
    """Adds to the bytes sent, in every live `Meter`."""
    for meter in _meters:
        meter.sent_bytes = (meter.sent_bytes or 0) + sent_bytes


@contextmanager
def waiting(device: Any) -> Iterator[None]:
    """Counts the block as time spent waiting for other ranks, in every live `Meter`."""
    on_gpu = bool(_meters) and device.type in ("cuda", "xpu")
    start = _event(device) if on_gpu else time.perf_counter()
    with spans.span(spans.WAITING):
        yield
    end = _event(device) if on_gpu else time.perf_counter()
    for meter in _meters:
        waits = meter.waits = meter.waits or _Waits()
        if on_gpu:
            waits.is_ready()  # A meter that is never read must not pile up events.
            waits.spans.append((start, end))
        else:
            waits.seconds += end - start


def _event(device: Any) -> Any:
    event = getattr(sys.modules["torch"], device.type).Event(enable_timing=True)
    event.record()
    return event

"""What an island measures of itself: its speed, and how many samples its devices hold at once."""

import re
import statistics
from collections import deque
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from dtf.comm.device import within_lent

#: In a micro-batch. Fewer would break BatchNorm.
LEAST_SAMPLES = 2
#: A micro-batch grows by at most this factor at a time, and fills at most this share of the memory.
_GROWTH, _FULLEST = 8, 0.8
#: An island that gets no samples tries some again, at this cost in the others' time at most.
_RETRYING_SHARE = 0.02


class SpeedEstimator:
    """Estimates an island's samples per second, leaving out the time that it waits for rounds."""

    def __init__(self) -> None:
        self._recent: deque[float] = deque(maxlen=5)
        self._last_s = self._measured_at = 0.0

    def update(self, samples: int, busy_s: float, now: float) -> float | None:
        """Add a measurement and return the estimate. None means that the speed has to be measured again."""
        if samples:
            self._recent.append(samples / max(busy_s, 1e-6))
            self._last_s, self._measured_at = busy_s, now
        elif now - self._measured_at > self._last_s / _RETRYING_SHARE:
            self._recent.clear()
        return statistics.median_high(self._recent) if self._recent else None


class MicroBatchSizer:
    """Finds the largest micro-batch that fits: it starts small, and grows by what the last peak of memory left free."""

    def __init__(self, device: torch.device, sharers: int, coming_bytes: int) -> None:
        """`sharers` ranks share the host's memory. `coming_bytes` are for optimizer state that is yet to be made."""
        self._device, self._sharers, self._coming_bytes = device, sharers, coming_bytes
        self._on_host, self._module = device.type == "cpu", torch.get_device_module(device)
        self._most, self._tried, self._trying = LEAST_SAMPLES, 0, 0
        self._baseline: int | None = None

    def cut(self, places: range) -> list[range]:
        """Split `places` into nearly equal micro-batches that are known to fit."""
        count = min(-(-len(places) // self._most), max(1, len(places) // LEAST_SAMPLES))
        return [places[len(places) * index // count : len(places) * (index + 1) // count] for index in range(count)]

    def begin(self, samples: int) -> None:
        """Before micro-batches of which the largest has `samples`."""
        self._trying = samples if samples > self._tried else 0
        if self._trying:
            self._baseline = self._in_use() if self._baseline is None else self._baseline
            self._forget_peak()

    def end(self) -> None:
        """After those micro-batches: set the limit from their peak memory."""
        if self._trying and self._baseline is not None:
            room = _FULLEST * within_lent(self._device, self._available()) - self._baseline - self._coming_bytes
            fitting = int(self._trying * room / max(1, self._peak() - self._baseline))
            self._most = max(LEAST_SAMPLES, min(_GROWTH * self._trying, fitting))
            self._tried, self._trying, self._coming_bytes = self._trying, 0, 0

    def _in_use(self) -> int:
        return int(psutil.Process().memory_info().rss if self._on_host else self._module.memory_allocated())

    def _peak(self) -> int:
        if self._on_host:
            # Not getrusage, whose figure may be that of the process that started this one.
            found = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
            return int(found[1]) << 10 if found else self._in_use()
        return int(self._module.max_memory_allocated())

    def _forget_peak(self) -> None:
        if not self._on_host:
            self._module.reset_peak_memory_stats()
            return
        with suppress(OSError):  # An older peak only makes it careful.
            Path("/proc/self/clear_refs").write_text("5")

    def _available(self) -> int:
        if self._on_host:
            return self._in_use() + int(psutil.virtual_memory().available) // self._sharers
        return int(self._module.mem_get_info()[0] + self._module.memory_reserved())

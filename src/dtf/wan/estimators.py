"""What an island measures of itself: its speed, and how many samples its devices hold at once."""

import re
import statistics
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from dtf.comm.device import within_lent

#: Fewer would break BatchNorm.
LEAST_SAMPLES = 2
_GROWTH, _FULLEST = 8, 0.8
#: An island that gets no samples tries some again, at this cost in the others' time at most.
_RETRYING_SHARE = 0.02


class Speed:
    """In samples for each second that is not spent in a round."""

    def __init__(self) -> None:
        self._recent: deque[float] = deque(maxlen=5)
        self._last_s = self._measured_at = 0.0

    def note(self, samples: int, busy_s: float, now: float) -> float | None:
        if samples:
            self._recent.append(samples / max(busy_s, 1e-6))
            self._last_s, self._measured_at = busy_s, now
        elif now - self._measured_at > self._last_s / _RETRYING_SHARE:
            self._recent.clear()
        return statistics.median_high(self._recent) if self._recent else None


class Capacity:
    """Micro-batches start small, and grow by what the last one's peak leaves free."""

    def __init__(self, device: torch.device, sharers: int, coming_bytes: int) -> None:
        """`coming_bytes` are for the optimizer's state, which the first peak may lack."""
        self._device, self._sharers, self._coming_bytes = device, sharers, coming_bytes
        self._most, self._tried, self._trying = LEAST_SAMPLES, 0, 0
        self._floor: int | None = None

    def cut(self, places: range) -> list[range]:
        count = min(-(-len(places) // self._most), max(1, len(places) // LEAST_SAMPLES))
        return [places[len(places) * at // count : len(places) * (at + 1) // count] for at in range(count)]

    def begin(self, samples: int) -> None:
        """Before micro-batches of which the largest has `samples`."""
        self._trying = samples if samples > self._tried else 0
        if self._trying:
            self._floor = self._in_use() if self._floor is None else self._floor
            self._forget_peak()

    def end(self) -> None:
        if self._trying and self._floor is not None:
            room = _FULLEST * within_lent(self._device, self._whole()) - self._floor - self._coming_bytes
            fitting = int(self._trying * room / max(1, self._peak() - self._floor))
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

    def _whole(self) -> int:
        if self._on_host:
            return self._in_use() + int(psutil.virtual_memory().available) // self._sharers
        return int(self._module.mem_get_info()[0] + self._module.memory_reserved())

    @property
    def _on_host(self) -> bool:
        return self._device.type == "cpu"

    @property
    def _module(self) -> Any:
        return torch.get_device_module(self._device)

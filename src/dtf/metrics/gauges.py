"""What a rank's device is doing. The allocator and the driver are asked, and the device is never waited for."""

import math
import os
import resource
import sys
from contextlib import suppress
from typing import Any

from dtf.cluster.makes import make_of
from dtf.errors import UsageError
from dtf.metrics.values import Entry

PEAK = "DTF_PEAK_TFLOPS"
_EVERY_S = 1.0


class Gauges:
    def __init__(self) -> None:
        self._read_at = -math.inf
        self._entries: list[Entry] = []
        self._has_utilization = True

    def read(self, now: float) -> list[Entry]:
        if now - self._read_at >= _EVERY_S:
            gpu = _gpu()
            self._read_at, self._entries = (
                now,
                [("memory_bytes", gpu.max_memory_allocated() if gpu else _peak_rss(), 1)],
            )
            if gpu and self._has_utilization:
                self._has_utilization = False
                with suppress(Exception):  # The driver's library has errors of its own, and may be missing.
                    self._entries.append(("gpu_utilization", gpu.utilization(), 1))
                    self._has_utilization = True
        return self._entries


def peak_flops() -> float | None:
    """Of this rank's device, for dense matrices of 16 bits."""
    if text := os.environ.get(PEAK):
        with suppress(ValueError):
            if 0 < float(text) < math.inf:
                return float(text) * 1e12
        raise UsageError(f"{PEAK} is {text!r}. Set it to one device's TFLOP/s, such as 312.")
    make = (gpu := _gpu()) and make_of(gpu.get_device_name())
    return make.tflops * 1e12 if make else None


def _gpu() -> Any:
    kinds = (getattr(sys.modules.get("torch"), name, None) for name in ("cuda", "xpu"))
    return next((kind for kind in kinds if kind and kind.is_initialized()), None)


def _peak_rss() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

"""A rank's memory, GPU utilization and peak speed, read without waiting for the device."""

import math
import os
import resource
import sys
from contextlib import suppress
from typing import Any

from dtf.cluster.device_specs import specs_of
from dtf.errors import UsageError
from dtf.metrics.values import Entry

PEAK = "DTF_PEAK_TFLOPS"
_EVERY_S = 1.0


class Gauges:
    """Reads this rank's peak memory and its GPU's utilization, at most once a second."""

    def __init__(self) -> None:
        self._read_at = -math.inf
        self._entries: list[Entry] = []
        self._has_utilization = True

    def read(self, now: float) -> list[Entry]:
        """The latest readings. `now` is the time in seconds, on any steady clock."""
        if now - self._read_at >= _EVERY_S:
            self._read_at, self._entries = now, [("memory_bytes", peak_memory_bytes(), 1)]
            if self._has_utilization and (gpu := _gpu()):
                try:
                    self._entries.append(("gpu_utilization", gpu.utilization(), 1))
                except Exception:  # The driver's library has errors of its own, and may be missing.
                    self._has_utilization = False
        return self._entries


def peak_memory_bytes() -> int:
    """The most that torch has allocated on this rank's GPU; with no GPU, the process's peak resident memory."""
    if gpu := _gpu():
        return int(gpu.max_memory_allocated())
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def peak_flops() -> float | None:
    """The peak FLOP/s of this rank's device on dense 16-bit matrices, if it is known."""
    if text := os.environ.get(PEAK):
        with suppress(ValueError):
            if 0 < float(text) < math.inf:
                return float(text) * 1e12
        raise UsageError(f"{PEAK} is {text!r}. Set it to one device's TFLOP/s, such as 312.")
    make = (gpu := _gpu()) and specs_of(gpu.get_device_name())
    return make.tflops * 1e12 if make else None


def _gpu() -> Any:
    """`torch.cuda` or `torch.xpu`, if this process uses one. It never imports torch."""
    kinds = (getattr(sys.modules.get("torch"), name, None) for name in ("cuda", "xpu"))
    return next((kind for kind in kinds if kind and kind.is_initialized()), None)

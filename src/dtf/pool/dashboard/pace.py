"""How far a run is, how fast it goes, and how long it still needs. Pure."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from dtf.metrics.columns import TOTAL, Record, number_in

_MEMORY_S = 60


@dataclass
class Pace:
    steps: int | None = None
    total_steps: int | None = None
    loss: float | None = None
    has_diverged: bool = False
    #: Sums that fade, whose ratios are the speeds.
    samples: float = 0
    strides: float = 0
    seconds: float = 0

    def advance(self, records: Iterable[tuple[int, Record]]) -> "Pace":
        for step, record in records:
            strides, self.steps = step + 1 - (self.steps or step), step + 1  # A plain loop may not log every step.
            if (total := number_in(record, TOTAL)) is not None:
                self.total_steps = int(total) if 0 < total < 1 << 53 else None
            if "loss" in record:
                self.loss, self.has_diverged = number_in(record, "loss"), record["loss"] is None
            if (seconds := number_in(record, "seconds") or 0) > 1e-9:
                fade = math.exp(-seconds / _MEMORY_S)
                self.samples = self.samples * fade + max(0, number_in(record, "samples") or 0)
                self.strides = self.strides * fade + max(1, strides)
                self.seconds = self.seconds * fade + seconds
        return self

    def describe(self, *, is_running: bool) -> dict[str, Any]:
        """As fields of a job."""
        has_end = is_running and self.strides and self.total_steps is not None
        left = max(0, (self.total_steps or 0) - (self.steps or 0))
        return {
            "steps": self.steps,
            "total_steps": self.total_steps,
            "loss": self.loss,
            "has_diverged": self.has_diverged,
            "throughput": self.samples / self.seconds if self.samples else None,
            "time_left_s": left * self.seconds / self.strides if has_end else None,
        }

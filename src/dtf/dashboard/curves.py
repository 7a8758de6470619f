"""What the pages show of a run's metrics: its progress, and its curves thinned for a chart."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Query
from pydantic import Field

from dtf.metrics.columns import TOTAL, Record, Table, number_in
from dtf.rpc.http_messages import Count, Message

_DECAY_S = 60
_MOST_EVENTS = 200
#: Islands' times are means over this many of their last steps.
_RECENT = 50


@dataclass
class RunProgress:
    """A run's progress and recent speed. The pool's database stores these fields."""

    steps: int | None = None
    total_steps: int | None = None
    loss: float | None = None
    has_diverged: bool = False
    #: Exponentially decaying sums of samples, steps and seconds. Their ratios are the speeds.
    samples: float = 0
    strides: float = 0
    seconds: float = 0

    def advance(self, records: Iterable[tuple[int, Record]]) -> "RunProgress":
        """Take in more records, each with its step. Returns itself."""
        for step, record in records:
            strides, self.steps = step + 1 - (self.steps or step), step + 1  # A plain loop may not log every step.
            if (total := number_in(record, TOTAL)) is not None:
                self.total_steps = int(total) if 0 < total < 1 << 53 else None
            if "loss" in record:
                self.loss, self.has_diverged = number_in(record, "loss"), record["loss"] is None
            if (seconds := number_in(record, "seconds") or 0) > 1e-9:
                decay = math.exp(-seconds / _DECAY_S)
                self.samples = self.samples * decay + max(0, number_in(record, "samples") or 0)
                self.strides = self.strides * decay + max(1, strides)
                self.seconds = self.seconds * decay + seconds
        return self

    def describe(self, *, is_running: bool) -> dict[str, Any]:
        """The progress, throughput and time left, as fields of a job."""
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


class CurveQuery(Message):
    """The metrics that a page asks for, and the range of steps."""

    #: One of the job's `runs`; by default the last.
    run: Annotated[str, Field(max_length=1000)] = ""
    name: list[str] = Field([], max_length=32)
    start: Count = 0
    end: Count = 1 << 53
    #: A long curve is cut into this many stretches, and the lowest and the highest point of each is kept.
    stretches: Annotated[int, Field(ge=1, le=2000)] = 400


class Curve(Message):
    """The points of one metric."""

    steps: list[float]
    values: list[float]
    #: The mean of each stretch, for smoothing.
    mean_steps: list[float]
    means: list[float]
    #: Steps at which it was NaN or infinite.
    faults: list[float]


class IslandTime(Message):
    """How one island's recent steps divide into computing and waiting."""

    name: str
    compute_seconds: float
    wait_seconds: float
    last_step: float


class Curves(Message):
    """The answer to a `CurveQuery`."""

    runs: list[str]
    run: str
    #: All metrics that can be asked for.
    names: list[str]
    curves: dict[str, Curve]
    #: The last restarts and joins in that range of steps.
    events: list[tuple[int, str]]
    islands: list[IslandTime]


CurveQueryParams = Annotated[CurveQuery, Query()]


def read_curves(table: Table, query: CurveQuery, runs: Sequence[str], run: str) -> Curves:
    """Answer `query` from the metrics in `table`, which are those of `run`, one of the job's `runs`."""
    from dtf.metrics.plot import thin

    curves = {}
    for name in query.name:
        steps, values = table.curve(name)
        first, end = steps.searchsorted(query.start), steps.searchsorted(query.end, "right")
        curves[name] = Curve(**thin(steps[first:end], values[first:end], query.stretches)._asdict())
    events = [event for event in table.events() if query.start <= event[0] <= query.end][-_MOST_EVENTS:]
    return Curves(runs=[*runs], run=run, names=table.names, curves=curves, events=events, islands=_islands(table))


def _islands(table: Table) -> list[IslandTime]:
    def recent(name: str) -> tuple[float, float]:
        """The mean of a metric's last values, and its last step."""
        steps, values = (column[-_RECENT:] for column in table.curve(name, last_blocks=2))
        values = values[(values >= 0) & (values < 1e100)]
        return (float(values.mean()), float(steps[-1])) if len(values) else (0, 0)

    found = []
    for match in filter(None, (re.fullmatch(r"islands/(.*)/compute_seconds", name) for name in table.names)):
        (compute_s, last), wait_s = recent(match[0]), recent(f"islands/{match[1]}/wait_seconds")[0]
        found.append(IslandTime(name=match[1], compute_seconds=compute_s, wait_seconds=wait_s, last_step=last))
    if not found and "wait_seconds" in table.names:
        (step_s, last), wait_s = recent("seconds"), recent("wait_seconds")[0]
        compute_s = max(0, step_s - wait_s)
        found.append(IslandTime(name="all ranks", compute_seconds=compute_s, wait_seconds=wait_s, last_step=last))
    return [island for island in found if island.compute_seconds + island.wait_seconds]

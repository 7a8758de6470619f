"""What the pages show of a run's metrics: its progress, and its curves thinned for a chart."""

import math
import re
import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from fastapi import Query
from pydantic import Field

from dtf.metrics.columns import ACROSS_RANKS, SPREAD, TOTAL, Record, Table, flatten, number_in
from dtf.rpc.http_messages import Count, Message

_DECAY_S, _GAP_DECAY_S = 60, 3600
#: A run has stalled once it has been silent for this long, plus three of its longest recent gaps.
_QUIET_S = 30
_MOST_METRICS = 200
_LOSSES = ("loss", "train/loss", "train_loss", "loss/train")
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
    #: The longest recent time between two records, and the steps between the last two.
    gap_s: float = 0
    stride: int = 1
    #: The last value of each metric.
    metrics: dict[str, float | None] = field(default_factory=dict)
    #: When the last record came, in seconds since 1970.
    heard: float | None = None

    def advance(self, records: Iterable[tuple[int, Record]]) -> "RunProgress":
        """Take in more records, each with its step. Returns itself."""
        latest: dict[str, Any] = {}
        for step, record in records:
            self.stride, self.steps = max(1, step + 1 - (self.steps or step)), step + 1  # Some loops log few steps.
            latest.update(flatten({**record, SPREAD: {}}))
            if (seconds := number_in(record, "seconds") or 0) > 1e-9:
                decay = math.exp(-seconds / _DECAY_S)
                self.samples = self.samples * decay + max(0, number_in(record, "samples") or 0)
                self.strides = self.strides * decay + self.stride
                self.seconds = self.seconds * decay + seconds
                self.gap_s = max(seconds, self.gap_s * math.exp(-seconds / _GAP_DECAY_S))
        self.note_latest(latest)
        return self

    def note_latest(self, values: Record) -> None:
        """Take in the last values of some metrics."""
        if (total := number_in(values, TOTAL)) is not None:
            self.total_steps = int(total) if 0 < total < 1 << 53 else None
        self.metrics = metrics = dict(self.metrics)
        for name, value in values.items():
            has_room = name in metrics or len(metrics) < _MOST_METRICS or name in _LOSSES
            if has_room and isinstance(value, int | float | None) and is_listed(name):
                metrics[name] = number_in(values, name)
        if (loss := loss_among(metrics)) is not None:
            self.loss, self.has_diverged = metrics[loss], metrics[loss] is None

    @property
    def patience_s(self) -> float:
        """How long a healthy run may go without a record."""
        return _QUIET_S + 3 * self.gap_s

    def describe(self, *, is_running: bool, started: float | None = None) -> dict[str, Any]:
        """The progress, throughput and time left, as fields of a job. `started` is the time of its last start."""
        left = max(0, (self.total_steps or 0) - (self.steps or 0))
        quiet_s = time.time() - max(self.heard, started or 0) if self.heard else 0
        is_stalled = is_running and quiet_s > self.patience_s and (left > 0 or self.total_steps is None)
        has_end = is_running and not is_stalled and self.strides and self.total_steps is not None
        return {
            "steps": self.steps,
            "total_steps": self.total_steps,
            "loss": self.loss,
            "loss_name": loss_among(self.metrics),
            "has_diverged": self.has_diverged,
            "metrics": self.metrics,
            "throughput": self.samples / self.seconds if self.samples and not is_stalled else None,
            "time_left_s": left * self.seconds / self.strides if has_end else None,
            "stalled_s": quiet_s if is_stalled else None,
        }


def is_listed(name: str) -> bool:
    """Whether the list of runs offers that metric."""
    is_own = name in ("step", TOTAL) or name.startswith((ACROSS_RANKS, "islands/"))
    return not is_own and len(name) <= 200 and name.isprintable()


def loss_among(names: Collection[str]) -> str | None:
    """The metric that stands for a run's loss: the training loss under any usual name, or else the first other loss."""
    losses = [name for name in names if re.search(r"(?i)(?<![a-z])loss(?![a-z]|.scale)", name)]
    usual = [name for name in _LOSSES if name in names]
    return next(iter([*usual, *(name for name in losses if "train" in name.lower()), *losses]), None)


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

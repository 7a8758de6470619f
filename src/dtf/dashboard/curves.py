"""What a page asks of a run's metrics, and the answer."""

import re
from collections.abc import Sequence
from typing import Annotated

from fastapi import Query
from pydantic import Field

from dtf.metrics.columns import Table
from dtf.pool.protocol.base import Count, Message

_MOST_EVENTS = 200
#: Islands' times are means over this many of their last steps.
_RECENT = 50


class Wanted(Message):
    #: One of the job's `runs`; by default the last.
    run: Annotated[str, Field(max_length=1000)] = ""
    name: list[str] = Field([], max_length=32)
    start: Count = 0
    end: Count = 1 << 53
    #: A long curve is cut into this many, and the lowest and the highest point of each is kept.
    stretches: Annotated[int, Field(ge=1, le=2000)] = 400


class Curve(Message):
    steps: list[float]
    values: list[float]
    #: Of each stretch, for smoothing.
    mean_steps: list[float]
    means: list[float]
    #: Steps at which it was NaN or infinite.
    faults: list[float]


class IslandTime(Message):
    name: str
    compute_seconds: float
    wait_seconds: float
    last_step: float


class Curves(Message):
    runs: list[str]
    run: str
    #: All that can be asked for.
    names: list[str]
    curves: dict[str, Curve]
    #: The last restarts and joins in that range of steps.
    events: list[tuple[int, str]]
    islands: list[IslandTime]


Asked = Annotated[Wanted, Query()]


def trace(table: Table, wanted: Wanted, runs: Sequence[str], run: str) -> Curves:
    from dtf.metrics.thinning import thin

    curves = {}
    for name in wanted.name:
        steps, values = table.curve(name)
        first, end = steps.searchsorted(wanted.start), steps.searchsorted(wanted.end, "right")
        curves[name] = Curve(**thin(steps[first:end], values[first:end], wanted.stretches)._asdict())
    events = [event for event in table.events() if wanted.start <= event[0] <= wanted.end][-_MOST_EVENTS:]
    return Curves(runs=[*runs], run=run, names=table.names, curves=curves, events=events, islands=_islands(table))


def _islands(table: Table) -> list[IslandTime]:
    def recent(name: str) -> tuple[float, float]:
        """Its mean, and its last step."""
        steps, values = (it[-_RECENT:] for it in table.curve(name, last_blocks=2))
        values = values[(values >= 0) & (values < 1e100)]
        return (float(values.mean()), float(steps[-1])) if len(values) else (0, 0)

    found = []
    for match in filter(None, (re.fullmatch(r"islands/(.*)/compute_seconds", it) for it in table.names)):
        (compute_s, last), wait_s = recent(match[0]), recent(f"islands/{match[1]}/wait_seconds")[0]
        found.append(IslandTime(name=match[1], compute_seconds=compute_s, wait_seconds=wait_s, last_step=last))
    if not found and "wait_seconds" in table.names:
        (step_s, last), wait_s = recent("seconds"), recent("wait_seconds")[0]
        found = [
            IslandTime(name="all ranks", compute_seconds=max(0, step_s - wait_s), wait_seconds=wait_s, last_step=last)
        ]
    return [it for it in found if it.compute_seconds + it.wait_seconds]

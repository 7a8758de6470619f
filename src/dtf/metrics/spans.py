"""Names the spans of a step in a profiler's trace, and splits the step's time by them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

STEP, DATA, WAITING, SAVING = "dtf: step", "dtf: data", "dtf: waiting for other ranks", "dtf: saving"
PARTS = ("data", "compute", "exposed communication", "saving")
#: A shorter gap between two operations on a CPU is Python's overhead, and counts as computing.
_PAUSE_US = 200

Intervals = list[tuple[float, float]]

#: While a profiler records, its function for naming a span, such as torch's `record_function`.
recorder: Callable[[str], AbstractContextManager[Any]] | None = None
_NOTHING = nullcontext()


def span(name: str) -> AbstractContextManager[Any]:
    """A context manager that shows in the trace under `name`. It costs nothing while no profile is being taken."""
    return recorder(name) if recorder else _NOTHING


def divide(events: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """The seconds of all steps in a Chrome trace, for each of `PARTS`. Time in which a GPU is busy is computing."""

    def select(categories: tuple[str, ...], keep: Callable[[str], bool], join_us: float = 0) -> Intervals:
        timed = (event for event in events if event.get("cat") in categories and "dur" in event)
        return _union(((event["ts"], event["ts"] + event["dur"]) for event in timed if keep(event["name"])), join_us)

    def named(name: str) -> Intervals:
        return select(("user_annotation",), name.__eq__)

    steps, data, saving = named(STEP), named(DATA), named(SAVING)
    if busy := select(("kernel",), lambda name: not _is_collective(name)):
        data, saving = _subtract(data, busy), _subtract(saving, busy)
    else:
        busy = select(("cpu_op",), lambda name: name.startswith("aten::"), _PAUSE_US)
    sending = _union([*named(WAITING), *select(("kernel", "user_annotation"), _is_collective)])
    waiting = _subtract(sending, _union([*busy, *data, *saving]))
    found = {"data": data, "exposed communication": waiting, "saving": saving}
    seconds = {part: (_length(times) - _length(_subtract(times, steps))) / 1e6 for part, times in found.items()}
    seconds["compute"] = _length(steps) / 1e6 - sum(seconds.values())
    return {part: seconds[part] for part in PARTS}


def _is_collective(name: str) -> bool:
    return name.lower().startswith(("nccl", "rccl", "gloo:", "xccl", "mpi:"))


def _union(intervals: Iterable[tuple[float, float]], join_us: float = 0) -> Intervals:
    joined: Intervals = []
    for start, end in sorted(intervals):
        if joined and start <= joined[-1][1] + join_us:
            joined[-1] = joined[-1][0], max(joined[-1][1], end)
        else:
            joined.append((start, end))
    return joined


def _subtract(whole: Intervals, holes: Intervals) -> Intervals:
    """The parts of `whole` outside `holes`. Both must be sorted and disjoint, as `_union` leaves them."""
    left, at = [], 0
    for start, end in whole:
        while at < len(holes) and holes[at][0] < end:
            if holes[at][0] > start:
                left.append((start, holes[at][0]))
            start = max(start, holes[at][1])
            if start >= end:
                break
            at += 1
        if start < end:
            left.append((start, end))
    return left


def _length(intervals: Intervals) -> float:
    return sum(end - start for start, end in intervals)

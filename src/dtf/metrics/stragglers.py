"""Finds a rank that the others keep waiting for. It reads no clock: each step's times come as arguments."""

from collections import Counter
from collections.abc import Mapping
from statistics import median

#: Ranks are judged over a window of at least this many steps and seconds.
_STEPS, _SECONDS = 20, 5.0
#: The rank must be last in this share of those steps, and cost the others this share of the time.
_OFTEN, _COSTLY = 0.9, 0.2


class Stragglers:
    """Watches how long each rank waits in a step. The rank that waits least is the one that the others wait for."""

    def __init__(self) -> None:
        self._reported: set[int] = set()
        self._begin_window()

    def _begin_window(self) -> None:
        self._times_last: Counter[int] = Counter()
        self._seconds = self._lost_s = 0.0
        self._steps = 0

    def note(self, waits_s: Mapping[int, float], step_s: float) -> str | None:
        """`waits_s` is how long each rank waited for the others. Returns a warning, once for each slow rank."""
        if len(waits_s) < 2:
            return None
        last = min(waits_s, key=waits_s.__getitem__)
        self._times_last[last] += 1
        self._lost_s += median(wait_s for rank, wait_s in waits_s.items() if rank != last) - waits_s[last]
        self._steps, self._seconds = self._steps + 1, self._seconds + step_s
        if self._steps < _STEPS or self._seconds < _SECONDS:
            return None
        ((rank, times),), steps, share = self._times_last.most_common(1), self._steps, self._lost_s / self._seconds
        self._begin_window()
        if rank in self._reported or times < _OFTEN * steps or share < _COSTLY:
            return None
        self._reported.add(rank)
        return (
            f"Rank {rank} is slow: it came last in {times} of {steps} steps, and the others waited for it {share:.0%} "
            "of the time. Check its device and its data, and that it has no more micro-batches than they have."
        )

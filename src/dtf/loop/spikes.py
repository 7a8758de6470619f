"""Decides whether a step's loss or gradient norm is bad: not finite, or far above its recent values. Pure."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from dtf.metrics.values import rounded

#: A step's global losses and gradient norms, by the names that they have in the metrics.
Values = Mapping[str, float]

#: How many recent values are kept, and how many are needed before any value counts as a spike.
WINDOW, LEAST_VALUES = 64, 8
#: After this many spikes in a row, the next value is taken as the new level.
MOST_SPIKES_IN_A_ROW = 5
#: Values that hardly vary count as varying by this share of their size. Else any small rise would be a spike.
_LEAST_RANGE = 0.1


@dataclass
class Series:
    """The history of one quantity."""

    #: The latest values that were not bad.
    recent: list[float] = field(default_factory=list)
    #: How many values have been spikes, and how many not finite, since the last one that was not bad.
    spikes: int = 0
    not_finite: int = 0


class SpikeDetector:
    """A spike exceeds the highest recent value by more than `factor` times the range of the recent values.

    Unlike a ratio, that also suits a loss that is negative or near zero.
    """

    def __init__(self, factor: float) -> None:
        self._factor = factor
        self.series: dict[str, Series] = {}

    def highest(self, name: str) -> float:
        """The highest recent value, or 0 if there is none."""
        return max(self.series[name].recent, default=0.0) if name in self.series else 0.0

    def bad_names(self, values: Values) -> list[str]:
        """The names of those values that are not finite or are spikes."""
        return [name for name, value in values.items() if self._is_bad(name, value)]

    def add(self, values: Values) -> None:
        """Add a step's values. Bad ones are only counted, so that one spike does not hide the next."""
        for name, value in values.items():
            series = self.series.setdefault(name, Series())
            if not math.isfinite(value):
                series.not_finite += 1
            elif self._is_bad(name, value):
                series.spikes += 1
            else:
                self.series[name] = Series([*series.recent[1 - WINDOW :], rounded(value)])

    def differ(self, first: Values, second: Values) -> bool:
        """Whether two passes over one step disagree about a bad value, by far more than rounding could.

        They do if it is finite in only one pass, or if more than half of the spike is missing in one.
        """
        for name in first.keys() & second.keys() & {*self.bad_names(first), *self.bad_names(second)}:
            rises = [values[name] - self.highest(name) for values in (first, second)]
            finite = [rise for rise in rises if math.isfinite(rise)]
            if len(finite) == 1 or (len(finite) == 2 and min(finite) < max(finite) / 2):
                return True
        return False

    def describe(self, values: Values) -> str:
        """What is bad about the values, to complete "The step had ..."."""
        parts = []
        for name in sorted(self.bad_names(values), reverse=True):  # Losses first.
            if math.isfinite(values[name]):
                parts.append(f"a {name} of {values[name]:.3g} (lately at most {self.highest(name):.3g})")
            else:
                parts.append(f"a {name} that is not finite")
        return " and ".join(parts)

    def state_dict(self) -> dict[str, Any]:
        """The history as JSON."""
        return {name: asdict(series) for name, series in self.series.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the history by a `state_dict`."""
        self.series = {name: Series(**series) for name, series in state.items()}

    def _is_bad(self, name: str, value: float) -> bool:
        if not math.isfinite(value):
            return True
        series = self.series.get(name)
        if series is None or len(series.recent) < LEAST_VALUES or series.spikes >= MOST_SPIKES_IN_A_ROW:
            return False
        highest = max(series.recent)
        spread = max(highest - min(series.recent), _LEAST_RANGE * abs(highest))
        return spread > 0 and value > highest + self._factor * spread

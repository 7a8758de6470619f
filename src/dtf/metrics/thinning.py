"""Fewer points for a curve, with none of its peaks lost."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Thinned(NamedTuple):
    #: Real points: the first, the last, and the lowest and the highest of each stretch.
    steps: list[float]
    values: list[float]
    #: The mean of each stretch, for smoothing.
    mean_steps: list[float]
    means: list[float]
    #: Steps whose value was not finite: at least one of each stretch that has any.
    faults: list[float]


def thin(steps: NDArray[Any], values: NDArray[Any], stretches: int) -> Thinned:
    faults = steps[is_fault := np.isinf(values)]
    if len(faults):
        places = np.flatnonzero(is_fault) * stretches // len(steps)
        faults, steps, values = faults[np.unique(places, return_index=True)[1]], steps[~is_fault], values[~is_fault]
    if len(steps) <= 2 * stretches:
        return Thinned(steps.tolist(), values.tolist(), steps.tolist(), values.tolist(), faults.tolist())
    width = -(-len(steps) // stretches)
    starts, whole = np.arange(0, len(steps), width), len(steps) // width * width
    kept = [np.array([0, len(steps) - 1])]
    for start, rows in ((0, values[:whole].reshape(-1, width)), (whole, values[whole:][None])):
        if rows.size:
            kept += [start + width * np.arange(len(rows)) + pick(rows, axis=1) for pick in (np.argmin, np.argmax)]
    at, counts = np.unique(np.concatenate(kept)), np.diff(starts, append=len(steps))
    mean_steps, means = (np.add.reduceat(it, starts) / counts for it in (steps, values))
    return Thinned(steps[at].tolist(), values[at].tolist(), mean_steps.tolist(), means.tolist(), faults.tolist())

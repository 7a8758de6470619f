"""A step's metrics from several ranks, in a form whose size does not grow with their number."""

import math
from typing import Any, NamedTuple

from dtf.metrics.values import Entry, average, pool, rounded
from dtf.rpc import tree

#: How many ranks' waits a relay passes on. Odd, so that the median is among them.
_MOST_WAITS = 9


class _Moments(NamedTuple):
    """How the values of one name are distributed over some ranks."""

    ranks: int
    least: float
    most: float
    mean: float
    #: The sum of the squared distances from the mean.
    squares: float


class StepValues(NamedTuple):
    """What some ranks have logged in a step. It travels as a list."""

    ranks: tree.Ranges
    step: int
    entries: list[Entry]
    #: The `_Moments` by name. This and `waits` are None as long as `entries` are one rank's own.
    moments: dict[str, Any] | None = None
    #: Pairs of a rank and its seconds of waiting: the shortest wait, and others that are evenly spread over the rest.
    waits: list[tuple[int, float]] | None = None


def merge_by_step(posts: list[Any]) -> list[StepValues]:
    """On a relay: one `StepValues` for each step, in the order of the steps."""
    by_step: dict[int, list[StepValues]] = {}
    for part in map(StepValues._make, posts):
        by_step.setdefault(part.step, []).append(part)
    return [_merge(by_step[step]) for step in sorted(by_step)]


def entries_in(parts: list[StepValues]) -> list[Entry]:
    """All entries, in the order of the ranks."""
    return [entry for part in sorted(parts, key=lambda part: part.ranks) for entry in part.entries]


def spread(parts: list[StepValues]) -> dict[str, list[float]]:
    """For each name whose number differs between ranks: the minimum, the maximum and the standard deviation."""
    return {
        name: [rounded(found.least), rounded(found.most), rounded(math.sqrt(found.squares / found.ranks))]
        for name, found in _moments(parts).items()
        if found.least != found.most
    }


def waits_s(parts: list[StepValues]) -> dict[int, float]:
    """By rank, how long it waited for the others. In a large job this is a sample, with the shortest wait in it."""
    found: dict[int, float] = {}
    for part in parts:
        if part.waits is not None:
            found.update(part.waits)
            continue
        for name, value, _ in part.entries:
            if name == "wait_seconds" and type(value) is float:
                found[part.ranks[0][0]] = value
    return found


def _merge(parts: list[StepValues]) -> StepValues:
    if len(parts) == 1:
        return parts[0]
    waits = sorted(waits_s(parts).items(), key=lambda pair: pair[1])
    if len(waits) > _MOST_WAITS:
        waits = [waits[(len(waits) - 1) * place // (_MOST_WAITS - 1)] for place in range(_MOST_WAITS)]
    ranks = tree.union(part.ranks for part in parts)
    return StepValues(ranks, parts[0].step, pool(entries_in(parts)), _moments(parts), waits)


def _moments(parts: list[StepValues]) -> dict[str, _Moments]:
    by_name: dict[str, list[Any]] = {}
    for part in parts:
        if part.moments is not None:
            for name, moments in part.moments.items():
                by_name.setdefault(name, []).append(moments)
            continue
        for name, value in average(part.entries).items():
            if type(value) in (int, float) and abs(value) < 1e100:
                by_name.setdefault(name, []).append((1, value, value, value, 0))
    return {name: _combine(groups) for name, groups in by_name.items()}


def _combine(groups: list[Any]) -> _Moments:
    """The total sum of squares is that within the groups plus that between their means."""
    counts, leasts, mosts, means, squares = zip(*groups, strict=True)
    least, most = min(leasts), max(mosts)
    if least == most:  # As for most names.
        return _Moments(sum(counts), least, most, least, 0)
    mean = sum(count * own for count, own in zip(counts, means, strict=True)) / sum(counts)
    between = sum(count * (own - mean) ** 2 for count, own in zip(counts, means, strict=True))
    return _Moments(sum(counts), least, most, mean, sum(squares) + between)

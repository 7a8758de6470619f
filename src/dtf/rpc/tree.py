"""The shape of the control plane's tree, and a short form for the sets of ranks that its messages name."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

#: A set of ranks, as ascending pairs [start, stop].
Ranges = list[list[int]]


def parents_of(machines: Sequence[str], fan_out: int) -> dict[int, int]:
    """The parent of every rank but 0, given each rank's machine.

    A machine's ranks form a tree below its first rank, and those first ranks form a tree below rank 0. So a rank has at
    most `fan_out` children on its own machine, and as many on others.
    """
    by_machine: dict[str, list[int]] = {}
    for rank, machine in enumerate(machines):
        by_machine.setdefault(machine, []).append(rank)
    subtrees = [*by_machine.values(), [ranks[0] for ranks in by_machine.values()]]
    parents = {}
    while subtrees:
        root, *rest = subtrees.pop()
        # A subtree takes neighbouring ranks, so that its `Ranges` stay short.
        for start, stop in pairwise(len(rest) * part // fan_out for part in range(fan_out + 1)):
            if start < stop:
                parents[rest[start]] = root
                subtrees.append(rest[start:stop])
    return parents


def only(rank: int) -> Ranges:
    """The set that holds just `rank`."""
    return [[rank, rank + 1]]


def union(sets: Iterable[Ranges]) -> Ranges:
    """The ranks that are in any of the `sets`."""
    joined: Ranges = []
    for start, stop in sorted(pair for ranges in sets for pair in ranges):
        if joined and start <= joined[-1][1]:
            joined[-1][1] = max(stop, joined[-1][1])
        else:
            joined.append([start, stop])
    return joined


def members(ranges: Ranges) -> list[int]:
    """The ranks of a set, in order."""
    return [rank for start, stop in ranges for rank in range(start, stop)]

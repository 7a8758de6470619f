"""Hierarchical reduction: a machine's ranks add up exactly, and its leader compresses for the other machines.

A leader is also called a *worker*, as in the literature on gradient compression.
"""

import itertools
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass

from dtf.comm.mesh import Axis, axis_among
from dtf.rpc import control

_numbers = itertools.count()


@dataclass(frozen=True)
class Hierarchy:
    """This rank's two groups in a hierarchical reduction, and the number of leaders (`workers`)."""

    #: The peers that share this rank's worker, which is the first.
    inside: Axis
    #: Between the workers. None on the other ranks.
    between: Axis | None
    workers: int


def arrange(lines: Sequence[Sequence[int]], *, by_machine: bool, alike: bool) -> Hierarchy:
    """Create the groups for each of `lines` of data-parallel peers. All ranks call this together.

    Where a line has only one machine, each rank is a leader. With `alike`, all lines must round the same values in
    the same way, which they do only if their ranks are grouped alike.
    """
    job = control.current()
    # Two machines can have one name, but a launcher numbers them too.
    machine = f"{socket.gethostname()} {os.environ.get('GROUP_RANK')}"
    machines = job.gather_and_broadcast("the search for machines", machine)
    patterns = [_by_machine([machines[rank] for rank in line]) for line in lines]
    if not by_machine or (alike and patterns.count(patterns[0]) < len(patterns)):
        patterns = [[[place] for place in range(len(line))] for line in lines]
    teams = [[[line[at] for at in team] for team in pattern] for line, pattern in zip(lines, patterns, strict=True)]
    workers = next(len(of_line) for line, of_line in zip(lines, teams, strict=True) if job.rank in line)
    # Groups of this model's own, since each rank takes its turns at other moments of a backward pass.
    number = next(_numbers)
    inside = axis_among([team for of_line in teams for team in of_line], f"machine {number}")
    between = axis_among([[team[0] for team in of_line] for of_line in teams], f"compression {number}")
    assert inside is not None
    return Hierarchy(inside, between, workers)


def _by_machine(machines: list[str]) -> list[list[int]]:
    found: dict[str, list[int]] = {}
    for place, machine in enumerate(machines):
        found.setdefault(machine, []).append(place)
    return list(found.values()) if len(found) > 1 else [[place] for place in range(len(machines))]

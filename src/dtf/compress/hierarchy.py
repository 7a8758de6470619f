"""Who compresses. Ranks on one machine add up exactly, and one of them, the *worker*, speaks for it to the others."""

import itertools
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass

from dtf.comm.mesh import Axis, axis_among
from dtf.compress.wire import Wire
from dtf.link import control

_numbers = itertools.count()


@dataclass(frozen=True)
class Tiers:
    #: The peers that share this rank's worker, which is the first.
    inside: Axis
    #: Between the workers. None on the other ranks.
    wire: Wire | None
    workers: int


def arrange(lines: Sequence[Sequence[int]], *, by_machine: bool, alike: bool) -> Tiers:
    """For `lines` of peers. All ranks call it together. Where a line has only one machine, each rank is a worker.

    With `alike`, lines must round the same values in the same way, which they do only with the same teams.
    """
    job = control.current()
    # Two machines can have one name, but a launcher numbers them too.
    machines = job.meet("the search for machines", f"{socket.gethostname()} {os.environ.get('GROUP_RANK')}")
    patterns = [_by_machine([machines[rank] for rank in line]) for line in lines]
    if not by_machine or (alike and patterns.count(patterns[0]) < len(patterns)):
        patterns = [[[place] for place in range(len(line))] for line in lines]
    teams = [[[line[at] for at in team] for team in it] for line, it in zip(lines, patterns, strict=True)]
    workers = next(len(it) for line, it in zip(lines, teams, strict=True) if job.rank in line)
    # Groups of this model's own, since each rank takes its turns at other moments of a backward pass.
    number = next(_numbers)
    inside = axis_among([team for of_line in teams for team in of_line], f"machine {number}")
    between = axis_among([[team[0] for team in of_line] for of_line in teams], f"compression {number}")
    assert inside is not None
    return Tiers(inside, None if between is None else Wire(between), workers)


def _by_machine(machines: list[str]) -> list[list[int]]:
    found: dict[str, list[int]] = {}
    for place, machine in enumerate(machines):
        found.setdefault(machine, []).append(place)
    return list(found.values()) if len(found) > 1 else [[place] for place in range(len(machines))]

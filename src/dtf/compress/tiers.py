"""Who compresses. Ranks on one machine add up exactly, and one of them, the *worker*, speaks for it to the others."""

import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass

from dtf.comm.mesh import Axis, axis_among
from dtf.compress.wire import Wire
from dtf.link import control


@dataclass(frozen=True)
class Tiers:
    #: The peers that share this rank's worker, which is the first.
    inside: Axis
    #: Between the workers. None on the other ranks.
    wire: Wire | None
    workers: int


def arrange(lines: Sequence[Sequence[int]], *, by_machine: bool) -> Tiers:
    """For `lines` of peers. All ranks call it together. Where a line has only one machine, each rank is a worker."""
    job = control.current()
    # Two machines can have one name, but a launcher numbers them too.
    machines = job.meet("the search for machines", f"{socket.gethostname()} {os.environ.get('GROUP_RANK')}")
    teams, leaders, workers = list[list[int]](), list[list[int]](), 0
    for line in lines:
        found: dict[str, list[int]] = {}
        for rank in line:
            found.setdefault(machines[rank], []).append(rank)
        of_line = list(found.values()) if by_machine and len(found) > 1 else [[rank] for rank in line]
        teams += of_line
        leaders.append([team[0] for team in of_line])
        workers = len(of_line) if job.rank in line else workers
    # Groups of their own, since a backward pass may use the others at any moment.
    inside, between = axis_among(teams, purpose="machine"), axis_among(leaders, purpose="compression")
    assert inside is not None
    return Tiers(inside, None if between is None else Wire(between), workers)

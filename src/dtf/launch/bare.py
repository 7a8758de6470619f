"""Ranks that srun, mpiexec or Kubeflow started directly, with no supervisor."""

import os

from dtf.cluster.network import interface_variables
from dtf.cluster.placement import Placement
from dtf.launch.boards import board_under
from dtf.launch.rendezvous import Member, rendezvous

_JOIN_S = 600


def meet_other_ranks(place: Placement, timeout_s: float) -> dict[str, str]:
    """The variables that a supervisor would have given this rank."""
    board, size = board_under(place, os.environ)
    with rendezvous(Member(size, place.rank, 1, min(timeout_s, _JOIN_S), noun="rank"), board) as seat:
        job = {"WORLD_SIZE": str(size), "MASTER_ADDR": seat.master, "MASTER_PORT": str(seat.port)}
        return {**job, **interface_variables(seat.address, os.environ)}

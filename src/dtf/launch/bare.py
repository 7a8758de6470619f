"""Ranks that meet by themselves: those that srun, mpiexec or Kubeflow started directly, and JAX's."""

import os
from contextlib import AbstractContextManager

from dtf.cluster.network import interface_variables
from dtf.cluster.placement import Placement
from dtf.launch.boards import board_under
from dtf.launch.rendezvous import rendezvous
from dtf.launch.seats import Member, Seat

_JOIN_S = 600


def seat_among_ranks(place: Placement, timeout_s: float) -> AbstractContextManager[Seat]:
    board, size = board_under(place, os.environ)
    return rendezvous(Member(size, place.rank, 1, min(timeout_s, _JOIN_S), noun="rank"), board)


def meet_other_ranks(place: Placement, timeout_s: float) -> dict[str, str]:
    """The variables that a supervisor would have given this rank."""
    with seat_among_ranks(place, timeout_s) as seat:
        job = {"WORLD_SIZE": str(seat.nodes), "MASTER_ADDR": seat.master, "MASTER_PORT": str(seat.port)}
        return {**job, **interface_variables(seat.address, os.environ)}

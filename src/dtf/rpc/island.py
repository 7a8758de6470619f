"""What a pool's worker tells the launcher and the ranks of an island about its place in a job that has rounds."""

import json
import os
from typing import NamedTuple

from dtf.rpc.channel import ISLAND_SETUP


class Seat(NamedTuple):
    """One island of a job: a set of ranks that reach each other directly."""

    #: Its number, which is never used twice in an attempt.
    island: int
    #: The name of its first worker.
    name: str
    ranks: int


class IslandSetup(NamedTuple):
    """What the ranks of an island need in order to take part in rounds."""

    #: Names this attempt's sequence of rounds.
    log: str
    seat: Seat
    #: The members of round 0.
    founders: list[Seat]
    #: The path of the worker's socket, which only the island's first machine has.
    relay: str

    @staticmethod
    def find() -> "IslandSetup | None":
        """Read it from the environment. None in a job without rounds."""
        if ISLAND_SETUP not in os.environ:
            return None
        log, seat, founders, relay = json.loads(os.environ[ISLAND_SETUP])
        return IslandSetup(log, Seat(*seat), [Seat(*founder) for founder in founders], relay)


def first_rank_and_size(seat: Seat, members: list[Seat]) -> tuple[int, int]:
    """An island's first rank in the job, and the job's size. An island that is no member borrows the last ranks."""
    size = sum(member.ranks for member in members)
    if seat in members:
        return sum(member.ranks for member in members[: members.index(seat)]), size
    return max(1, size - seat.ranks), max(size, 1)

"""What a run's metrics say of its islands."""

import time

from dtf.cluster.hosts import list_some
from dtf.comm.islands import Islands
from dtf.metrics.columns import EVENT
from dtf.metrics.values import Entry

#: With more, their times would be most of each record.
_MOST_TIMED = 32


class Logbook:
    def __init__(self, islands: Islands) -> None:
        self._islands, self._members = islands, islands.members
        self._at, self._waited_s = time.monotonic(), islands.waited_s

    def changes(self) -> list[Entry]:
        """Who has come or gone since the last call."""
        before, self._members = self._members, self._islands.members
        moves = {"joined": {*self._members} - {*before}, "left": {*before} - {*self._members}}
        words = [f"{list_some(sorted(it.name for it in seats))} {verb}" for verb, seats in moves.items() if seats]
        return [(EVENT, "; ".join(words), 1)] if words else []

    def times(self) -> list[Entry]:
        """This island's since the last call. They travel in its blob, so the wait is that of the round before."""
        islands, now = self._islands, time.monotonic()
        waited_s = islands.waited_s - self._waited_s
        seconds = {"compute_seconds": now - self._at - waited_s, "wait_seconds": waited_s}
        self._at, self._waited_s = now, islands.waited_s
        is_timed = len(islands.members) <= _MOST_TIMED
        return [(f"islands/{islands.seat.name}/{name}", round(it, 6), 1) for name, it in seconds.items() if is_timed]

"""Log lines about the traffic of a job's rounds, and metrics about its islands."""

import statistics
import time

from dtf.cluster.hosts import list_some
from dtf.compress.builtin import Sparse
from dtf.compress.codec import Compressor
from dtf.log import get_logger
from dtf.metrics.columns import EVENT
from dtf.metrics.values import Entry
from dtf.units import format_size
from dtf.wan.client import RoundClient

#: A verdict needs this many rounds and this much time.
_LEAST_ROUNDS, _LEAST_S = 10, 10.0
#: With more islands, their times would be most of each record.
_MOST_TIMED = 32

log = get_logger()


class TrafficMonitor:
    """Logs the size of the first round, and warns once if the job spends most of its time waiting for rounds."""

    def __init__(self, client: RoundClient) -> None:
        self._client, self._has_advised = client, False
        #: When the last round ended, and the time that had been waited by then.
        self._last: tuple[float, float] | None = None
        #: For each round since `_since`, the share of the time that was spent waiting. One deadline must not decide.
        self._shares, self._since = list[float](), time.monotonic()

    def after_round(self, codec: Compressor | None, sent_bytes: int) -> None:
        """Call it after a round of gradients or updates, in which this island uploaded `sent_bytes`."""
        client, now, count = self._client, time.monotonic(), len(self._client.members)
        last, self._last = self._last, (now, client.waited_s)
        if last is None:
            self._since = now
            log.info(
                "In a round, each of the %d island(s) uploads %s and downloads %s. The server takes %s and sends %s.",
                count,
                *(format_size(sent_bytes * times) for times in (1, count - 1, count, count * (count - 1))),
            )
            return
        self._shares.append((client.waited_s - last[1]) / (now - last[0]))
        if len(self._shares) < _LEAST_ROUNDS or now - self._since < _LEAST_S:
            return
        share, self._shares, self._since = statistics.median(self._shares), [], now
        if share > 0.5 and client.is_leader and not self._has_advised:
            self._has_advised = True
            advice = _advice(codec, sent_bytes)
            log.warning("This job spends %.0f%% of its time waiting for rounds. %s", 100 * share, advice)


def _advice(codec: Compressor | None, sent_bytes: int) -> str:
    if isinstance(codec, Sparse) or sent_bytes < 100_000:  # Latency costs more than these bytes.
        return "For fewer of them, raise Run's local_steps= or its batch_size=."
    return 'gradient_compression="sparse" would send a small part of the bytes. It changes the training: see its docs.'


class IslandMetrics:
    """Reports which islands joined or left, and how long this island computed and waited."""

    def __init__(self, client: RoundClient) -> None:
        self._client, self._members = client, client.members
        self._at, self._waited_s = time.monotonic(), client.waited_s

    def changes(self) -> list[Entry]:
        """An event that names the islands that joined or left since the last call, if any did."""
        before, self._members = self._members, self._client.members
        changes = {"joined": {*self._members} - {*before}, "left": {*before} - {*self._members}}
        words = [f"{list_some(sorted(seat.name for seat in seats))} {verb}" for verb, seats in changes.items() if seats]
        return [(EVENT, "; ".join(words), 1)] if words else []

    def times(self) -> list[Entry]:
        """This island's times since the last call. They travel in its blob, so the wait is the previous round's."""
        client, now = self._client, time.monotonic()
        waited_s = client.waited_s - self._waited_s
        seconds = {"compute_seconds": now - self._at - waited_s, "wait_seconds": waited_s}
        self._at, self._waited_s = now, client.waited_s
        is_timed = len(client.members) <= _MOST_TIMED
        return [
            (f"islands/{client.seat.name}/{name}", round(value, 6), 1) for name, value in seconds.items() if is_timed
        ]

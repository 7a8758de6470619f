"""What a job is told of its rounds' traffic."""

import statistics
import time

from dtf.comm.islands import Islands
from dtf.compress.builtin import Sparse
from dtf.compress.codec import Codec
from dtf.log import get_logger
from dtf.units import format_size

_LEAST_ROUNDS, _LEAST_S = 10, 10.0

log = get_logger()


class Adviser:
    def __init__(self, islands: Islands) -> None:
        self._islands, self._sent_bytes, self._has_advised = islands, 0, False
        #: When the last round ended, and the time that had been waited by then.
        self._last: tuple[float, float] | None = None
        #: For each round since `_since`, the share of the time that was spent waiting. One deadline must not decide.
        self._shares, self._since = list[float](), time.monotonic()

    def before_round(self) -> None:
        self._sent_bytes = self._islands.sent_bytes

    def after_round(self, codec: Codec | None) -> None:
        islands, now = self._islands, time.monotonic()
        sent, count = islands.sent_bytes - self._sent_bytes, len(islands.members)
        last, self._last = self._last, (now, islands.waited_s)
        if last is None:
            self._since = now
            log.info(
                "In a round, each of the %d island(s) uploads %s and downloads %s. The server takes %s and sends %s.",
                count,
                *(format_size(sent * times) for times in (1, count - 1, count, count * (count - 1))),
            )
            return
        self._shares.append((islands.waited_s - last[1]) / (now - last[0]))
        if len(self._shares) < _LEAST_ROUNDS or now - self._since < _LEAST_S:
            return
        share, self._shares, self._since = statistics.median(self._shares), [], now
        if share > 0.5 and islands.is_keeper and not self._has_advised:
            self._has_advised = True
            log.warning("This job spends %.0f%% of its time waiting for rounds. %s", 100 * share, _remedy(codec, sent))


def _remedy(codec: Codec | None, sent_bytes: int) -> str:
    if isinstance(codec, Sparse) or sent_bytes < 100_000:  # Latency costs more than these bytes.
        return "For fewer of them, raise Run's local_steps= or its batch_size=."
    return 'gradient_compression="sparse" would send a small part of the bytes. It changes the training: see its docs.'

"""Checkpoints on a pool's workers, each of which keeps and uploads only its own files."""

import math
import time
from collections import deque

from dtf.checkpoint.storage.local import LocalStorage
from dtf.rpc import control

_HOLD_S = 10.0


class PoolStorage(LocalStorage):
    """Holds one checkpoint for some seconds, whatever `keep` says.

    The workers must all link the same checkpoint before they upload it, and agree on it through the pool's server. A
    run that saves many times a second would delete each one before they have agreed.
    """

    _held_step, _held_at = -1, -math.inf

    def choose_held(self, step: int, *, is_last: bool) -> None:
        """On all ranks together, before the save of `step`. The last save ends the hold on an earlier checkpoint."""
        now = time.monotonic()
        if control.current().run_on_rank_0("a checkpoint", lambda: is_last or now - self._held_at > _HOLD_S):
            self._held_step, self._held_at = step, now

    def _expired(self, steps: deque[int]) -> list[int]:
        return [step for step in super()._expired(steps) if step != self._held_step]

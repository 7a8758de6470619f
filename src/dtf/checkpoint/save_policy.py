"""When to save, and where to. Pure: times come as arguments."""

from dataclasses import dataclass
from typing import Literal

Place = Literal["disk", "memory"]

DISK_EVERY_S = 600.0
_FIRST_SNAPSHOT_S = 5.0
_SNAPSHOT_EVERY_S = 2.0
#: The shares of the time that saving may take, counting all of its work in the background as a pause.
_DISK_SHARE = 0.02
_SNAPSHOT_SHARE = 0.01


@dataclass
class SavePolicy:
    """Says when a checkpoint on disk or a snapshot in memory is due, from when the last of each was taken."""

    #: In steps, where the user names it.
    every: int | None
    on_disk_at: float
    in_memory_at: float
    every_s: float = DISK_EVERY_S
    #: Set if the checkpoints on disk may have lost a copy with a host. The next step is then saved.
    is_overdue: bool = False

    def due(self, step: int, now: float, disk_cost_s: float, snapshot_cost_s: float | None) -> Place | None:
        """Where to save now, if at all. A cost is 0 until measured, and None if no snapshot can be taken now."""
        if self.is_for_disk(step, now, disk_cost_s):
            return "disk"
        if snapshot_cost_s is None:
            return None
        pause_s = max(_SNAPSHOT_EVERY_S, snapshot_cost_s / _SNAPSHOT_SHARE) if snapshot_cost_s else _FIRST_SNAPSHOT_S
        return "memory" if now - max(self.on_disk_at, self.in_memory_at) > pause_s else None

    def is_for_disk(self, step: int, now: float, cost_s: float) -> bool:
        """Whether a checkpoint on disk is due."""
        if self.is_overdue:
            return True
        if self.every:
            return step % self.every == 0
        return now - self.on_disk_at > max(self.every_s, cost_s / _DISK_SHARE)

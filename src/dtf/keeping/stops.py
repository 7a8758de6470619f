"""`run.stop()` holds when dtf, Slurm or a pool starts the same job again. A job that the user starts goes on."""

import os
from collections.abc import Mapping
from typing import Any

from dtf.link import control
from dtf.link.channel import POOL_JOB
from dtf.log import get_logger
from dtf.store.fence import LAUNCHED_AT

_KEY = "stopped in"
#: For a launch, a Slurm job and a pool's: the variable that names the job, and one that differs each time it starts.
_STARTS = (
    (LAUNCHED_AT, "TORCHELASTIC_RESTART_COUNT"),
    ("SLURM_JOB_ID", "SLURM_RESTART_COUNT"),
    (POOL_JOB, LAUNCHED_AT),
)


class Stop:
    """All ranks call `resume` and `state` together."""

    def __init__(self) -> None:
        #: Whether this rank's script has asked for it in the running step.
        self.is_asked = False
        #: Whether it has ended the running loop.
        self.has_come = False
        self._came_before = False

    def resume(self, loop: Mapping[str, Any] | None) -> None:
        """`loop` is from the checkpoint."""
        if loop and was_stopped(loop):
            self._came_before = is_restart(loop[_KEY], _starts())
        if self._came_before:
            get_logger().info("The script had stopped that run, so there is no step left to take.")

    def skips_loop(self) -> bool:
        """At the start of each loop: whether an earlier start of this job has been stopped in it."""
        came_before, self._came_before, self.has_come = self._came_before, False, False
        return came_before

    def state(self) -> dict[str, Any]:
        """For the loop's state in a checkpoint."""
        return {_KEY: _starts()} if self.has_come else {}


def was_stopped(loop: Mapping[str, Any]) -> bool:
    """Whether `run.stop()` made the checkpoint with this state of the loop."""
    return _KEY in loop


def this_start() -> list[list[str | None]]:
    """The job of this process, and which of its starts this is."""
    return [[*map(os.environ.get, pair)] for pair in _STARTS]


def is_restart(was: Any, now: Any) -> bool:
    """Whether two results of `this_start` are different starts of one job."""
    return any(job and job == same and start != again for (job, start), (same, again) in zip(was, now, strict=False))


def _starts() -> Any:
    return control.current().on_first("run.stop()", this_start)

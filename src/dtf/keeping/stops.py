"""`run.stop()` holds when dtf, Slurm or a pool starts the same job again. A job that the user starts goes on."""

import os
from collections.abc import Mapping
from typing import Any

from dtf.link import control
from dtf.link.channel import METRICS_COPY
from dtf.log import get_logger
from dtf.store.fence import LAUNCHED_AT

_KEY = "stopped in"


def mark() -> dict[str, Any]:
    """For the loop's state in the checkpoint of a stop. All ranks call it together."""
    return {_KEY: control.current().on_first("run.stop()", _starts)}


def holds(loop: Mapping[str, Any] | None) -> bool:
    """`loop` is from the checkpoint. All ranks call it together."""
    if not loop or _KEY not in loop:
        return False
    pairs = zip(loop[_KEY], mark()[_KEY], strict=False)
    if is_same_job := any(job and job == now and start != again for (job, start), (now, again) in pairs):
        get_logger().info("The script had stopped that run, so there is no step left to take.")
    return is_same_job


def _starts() -> list[list[str | None]]:
    """For a launch, a Slurm job and a pool's: what names the job, and what differs each time that it starts."""
    names = [(LAUNCHED_AT, "TORCHELASTIC_RESTART_COUNT"), ("SLURM_JOB_ID", "SLURM_RESTART_COUNT")]
    names += [("TORCHELASTIC_RUN_ID", LAUNCHED_AT)] * (METRICS_COPY in os.environ)
    return [[os.environ.get(name) for name in pair] for pair in names]

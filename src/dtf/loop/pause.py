"""Pausing a run at an exact step, as a sweep asks, so that it can go on later as if it had never stopped."""

import math
import os
import re
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import NoReturn

import psutil

from dtf import renames
from dtf.errors import UsageError
from dtf.log import get_logger
from dtf.record.reader import PAUSED
from dtf.rpc import control
from dtf.rpc.channel import send_to_supervisor_and_wait

#: A variable of the ranks: a number of steps, such as 100, or a share of the run's steps, such as 20%.
PAUSE_AT = "DTF_PAUSE_AT"
#: Of a paused script that another program has started, so that `python train.py && python test.py` ends there too.
_WRAPPED_EXIT_CODE = 76


def parse(text: str) -> int | Fraction:
    """A number of steps, or for a percentage the share of the run."""
    if re.fullmatch(r"[0-9]{1,15}", text) and int(text):
        return int(text)
    if re.fullmatch(r"[0-9]{1,2}(\.[0-9]{1,9})?%", text) and (share := Fraction(text[:-1]) / 100):
        return share
    raise UsageError(f"A run pauses after a number of steps, such as 100, or at a share, such as 20%, not at {text!r}.")


def step_to_pause_at(steps: int | None) -> int | None:
    """After how many of its `steps` this run pauses. None if it is to run to its end."""
    if not (text := os.environ.get(PAUSE_AT)):
        return None
    if isinstance(step := parse(text), Fraction):
        if steps is None:
            raise UsageError(
                f"This run cannot pause at {text}, as its length is not known. "
                "Give Run steps=, or give the sweep its --rungs in steps."
            )
        step = max(1, math.ceil(step * steps))
    return step if steps is None or step < steps else None


def note_going_on(directory: Path) -> None:
    """Record that the run is not paused."""
    if control.current().rank == 0:
        with suppress(OSError):
            renames.pinned(directory / PAUSED).unlink()


def exit_paused(directory: Path, done: int) -> NoReturn:
    """On all ranks, after the save: end the script, so that the code after its loop does not run."""
    control.current().run_on_rank_0("the pause", lambda: renames.pinned(directory / PAUSED).write_text(str(done)))
    get_logger().info("Paused after step %d.", done)
    send_to_supervisor_and_wait({"kind": "paused", "rank": control.current().rank})
    raise SystemExit(0 if _is_the_whole_command() else _WRAPPED_EXIT_CODE)


def _is_the_whole_command() -> bool:
    """Whether the outermost launcher has started this process itself. Any program in between has the variable too."""
    with suppress(psutil.Error, OSError):
        return "DTF_CHANNEL" in os.environ and "DTF_CHANNEL" not in psutil.Process(os.getppid()).environ()
    return False

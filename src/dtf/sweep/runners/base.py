"""What a sweep needs of a place where trials run."""

import os
import signal
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from dtf.sweep.halving import Trial

#: Whatever finds a trial's job again, as JSON.
JobHandle = dict[str, Any]
#: The launcher exits with these after a signal, or ahead of a time limit.
_INTERRUPTED = (os.EX_TEMPFAIL, 128 + signal.SIGTERM, 128 + signal.SIGINT, 128 + signal.SIGUSR1)


@dataclass(frozen=True)
class Order:
    """One start of a trial."""

    trial: Trial
    #: For the trial's files.
    folder: Path
    #: The user's command, with the trial's values.
    command: list[str]
    variables: dict[str, str]
    #: The same whenever this start is tried again, and never for another.
    key: str


@dataclass(frozen=True)
class Ending:
    """How a trial's job has ended. One that is `lost` is worth another start."""

    how: Literal["exited", "lost", "cancelled"]
    code: int | None = None
    reason: str = ""

    @staticmethod
    def with_code(code: int, reason: str = "") -> "Ending":
        """The ending of a launcher that has exited with that code."""
        return Ending("lost" if code in _INTERRUPTED else "exited", code, reason or f"exit code {code}")


class Runner:
    """Starts trials, and finds out when they have ended, even those that an earlier `dtf sweep` has started."""

    #: local, slurm, pbs, or a pool's address.
    place: str
    #: How many trials may run at once.
    slots: int
    #: How long to wait before the next call of `poll`.
    pause_s = 1.0

    def start(self, orders: Sequence[Order]) -> Iterator[dict[int, JobHandle]]:
        """Start the trials. Yields their jobs by trial number as they are made, for the caller to record at once."""
        raise NotImplementedError

    def poll(self, running: Sequence[Order]) -> dict[int, Ending]:
        """The endings of those trials that have ended, by number. Their files are then in their folders."""
        raise NotImplementedError

    def leave(self, running: Sequence[Order]) -> bool:
        """The sweep ends early. Returns whether the trials have been stopped; if not, says how to stop them."""
        raise NotImplementedError

"""Reads run.jsonl, and the launcher's logs of failures and restarts.

Each line of run.jsonl is an event with its time. A "start" begins a process's work on the run, and has the `cause` if
that is a restart. A "setup" says what the run was given. An "end" says `how` the start ended. The
file only grows, so any rank can add to it, and a kill can damage no more than its last line.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from dtf.cluster.programs import exception_in

NAME = "run.jsonl"
VERSION = 1
#: Written by the launcher: why its last failed launch failed, and its notes on restarts.
FAILURE_PATH, RESTARTS_PATH = "logs/failure.log", "logs/restarts.log"
#: "exited" is an exit with no error, by a script that has not said whether its loop was over.
How = Literal["finished", "paused", "stopped", "failed", "exited"]
#: In the directory of a run that a sweep has paused.
PAUSED = ".paused"
KILLED = "It ended without a word, as when it is killed or its machine goes down."
_RESTART_NOTE = re.compile(r"(?m)^\d{4}-\d\d-\d\d \S+ (.*(?:Starting again \(.*?\)\.|Going on with .*))")


class Ending(NamedTuple):
    """How a start ended. `text` is a failure's summary and traceback, or the reason for a stop."""

    how: How
    time: float
    text: str = ""

    @property
    def in_short(self) -> str:
        """The text in one line."""
        summary, exception = self.text.partition("\n")[0], exception_in(self.text)
        return f"{summary.rstrip('.')}: {exception}" if exception else summary


@dataclass
class Restart:
    """A start that followed a failure, a stop or a kill."""

    time: float
    cause: str
    #: The first step that it took, once it has taken one.
    step: int | None = None


@dataclass
class RunRecord:
    """What is known of a run's starts. It is empty for a run from before dtf kept this file."""

    #: Of the last start that took a step: `command`, `arguments`, `config`, `settings`, `git` and `versions`.
    setup: dict[str, Any] = field(default_factory=dict)
    first_started: float | None = None
    last_started: float | None = None
    restarts: list[Restart] = field(default_factory=list)
    #: Of the last start. None while it goes on, or if it was killed.
    ending: Ending | None = None

    @property
    def has_failed(self) -> bool:
        """Whether the last start has failed."""
        return self.ending is not None and self.ending.how == "failed"

    def add(self, event: Any) -> None:
        """Take in one line. Unknown events are passed over."""
        match event:
            case {"event": "start", "time": float(time)}:
                self.first_started, self.last_started, self.ending = self.first_started or time, time, None
                if isinstance(cause := event.get("cause"), str):
                    self.restarts.append(Restart(time, cause))
            case {"event": "setup", "setup": dict(setup)}:
                self.setup = setup
                if self.restarts and self.restarts[-1].time == self.last_started and type(event.get("step")) is int:
                    self.restarts[-1].step = event["step"]
            # The first failure is the cause of what follows on other ranks.
            case {"event": "end", "time": float(time), "how": how, "text": str(text)} if not self.has_failed:
                self.ending = Ending(how, time, text)


def read(directory: Path) -> RunRecord:
    """The record in a run's directory."""
    record = RunRecord()
    with suppress(OSError), (directory / NAME).open("rb") as file:
        for line in file:
            with suppress(ValueError, RecursionError):
                record.add(json.loads(line))
    return record


def launcher_failure(directory: Path, since: float) -> Ending | None:
    """The failure that ended a launch after that time. The launcher knows which rank's error came first."""
    with suppress(OSError):
        if (failed_at := (path := directory / FAILURE_PATH).stat().st_mtime) >= since:
            return Ending("failed", failed_at, path.read_text("utf-8", "replace"))
    return None


def launcher_restart(directory: Path, since: float) -> str | None:
    """Why the launcher last restarted the ranks, if it has noted anything after that time."""
    with suppress(OSError):
        if (path := directory / RESTARTS_PATH).stat().st_mtime >= since:
            return next(reversed(_RESTART_NOTE.findall(path.read_text("utf-8", "replace"))), None)
    return None

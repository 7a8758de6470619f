"""Whether a job that has failed starts again, and what that has cost. Pure: events and times come as arguments."""

import re
from dataclasses import dataclass
from signal import SIGINT, SIGTERM, SIGUSR1
from typing import Any

#: Where the user names no number: this many for a script that resumes, counted anew after each checkpoint.
BY_DEFAULT = 3


@dataclass(frozen=True)
class Failure:
    #: Such as "Rank 1 on host failed with exit code 7".
    summary: str
    code: int
    #: The end of the rank's stderr.
    error: str = ""
    #: Whether `error` is a reaction to the loss of another rank.
    secondary: bool = False
    #: How long before it was reported it began. An age, because machines' clocks differ.
    age_s: float = 0.0
    rank: int | None = None
    #: The step that the rank was in, if it lived to say so. One that a signal killed did not.
    step: int | None = None

    @property
    def exception(self) -> str:
        """The line of its traceback that names it; empty if there is none."""
        text = re.sub(r"(?m)^\[rank\d+\]: ?", "", self.error)
        _, traced, rest = text.rpartition("Traceback (most recent call last):")
        return next((line[:300] for line in rest.splitlines() if traced and line and not line.startswith(" ")), "")

    @property
    def is_deliberate(self) -> bool:
        """An exit of the script's own choosing, a signal to leave, or a mistake that dtf has pointed out."""
        if self.exception:
            return self.exception.startswith(("dtf.errors.UsageError", "KeyboardInterrupt"))
        return (self.code < 128 and not self.secondary) or self.code - 128 in (SIGTERM, SIGINT, SIGUSR1)


class Restarts:
    """Rank 0 tells it that it has `resumed`, is `saving` to disk, or has `saved`."""

    def __init__(self, most: int | None) -> None:
        self._most = most
        self._used = self._furthest = 0
        self._resumes = self._is_saving = False
        self._last_error: tuple[int, int, str] | None = None
        #: When the job was in the state from which it would go on, and whether it is on its way back there.
        self._safe_at: float | None = None
        self._is_recovering = False
        #: Whether this launch has left a checkpoint for the next.
        self.has_saved = False

    def note(self, event: dict[str, Any], now: float) -> str | None:
        """Returns a line for the run's log, if there is news."""
        self._is_saving = event["kind"] == "saving"
        if event["kind"] == "saved":
            self._safe_at, self.has_saved = now - event["age_s"], self.has_saved or event["is_durable"]
            if self._most is None and event["step"] > self._furthest:
                self._used = 0
            self._furthest = max(self._furthest, event["step"])
        if event["kind"] != "resumed":
            return None
        since = self._safe_at if self._is_recovering else None
        self._resumes, self._safe_at, self._is_recovering = event["restartable"], now, False
        if since is not None and self._furthest and not event["step"]:
            return f"Back at step 0, though step {self._furthest} was saved. Name the same directory on each start."
        if since is not None:
            return f"Back at step {event['step']}; {now - since:.1f} s were lost, with the steps to take again."
        return None

    def would_restart(self, failure: Failure) -> bool:
        return self._refusal(failure) is None

    def is_in_a_hurry(self, failure: Failure) -> bool:
        """Whether the other ranks have nothing left to do but make way for the next attempt."""
        return self._resumes and not self._is_saving and self.would_restart(failure)

    def judge(self, failure: Failure) -> tuple[bool, str | None]:
        """Whether to start again, and what to say of that."""
        if (refusal := self._refusal(failure)) is not None:
            return False, refusal or None
        self._last_error = _identity(failure) or self._last_error
        self._used, self._is_recovering, self._is_saving = self._used + 1, True, False
        where = "" if failure.step is None else f" in step {failure.step}"
        cause = failure.exception and f": {failure.exception.rstrip('.')}"
        return True, f"{failure.summary}{where}{cause}. Starting again (restart {self._used} of {self._allowed})."

    @property
    def _allowed(self) -> int:
        return BY_DEFAULT * self._resumes if self._most is None else self._most

    def _refusal(self, failure: Failure) -> str | None:
        """Empty where it needs no explaining."""
        if not self._allowed or (self._most is None and failure.is_deliberate):
            return ""
        if self._last_error and _identity(failure) == self._last_error:
            return f"The same error came twice in step {failure.step}, so a restart would not mend it."
        if self._used == self._allowed:
            return f"Giving up after {self._used} restart(s). To allow more: --max-restarts."
        return None


def _identity(failure: Failure) -> tuple[int, int, str] | None:
    """Numbers are left out, as addresses and amounts of free memory differ from one time to the next."""
    if failure.step is None or failure.secondary:
        return None
    return failure.step, failure.code, re.sub(r"0x[0-9a-f]+|[\d.]+", "", failure.exception)

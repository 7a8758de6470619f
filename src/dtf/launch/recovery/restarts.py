"""Whether a job that has failed starts again, and what that has cost. Pure: events and times come as arguments."""

import re
from copy import copy
from dataclasses import dataclass
from signal import SIGINT, SIGTERM, SIGUSR1
from typing import Any

from dtf.cluster.programs import exception_in

#: Where the user names no number: this many for a script that resumes, counted anew after each checkpoint.
BY_DEFAULT = 3
_TOLD = ("_used", "_furthest", "_durable", "_last_error", "_is_recovering", "resumes", "has_saved", "is_warned")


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
    #: Whether we ended it. `error` is then its stack.
    hung: bool = False
    #: Whether no restart could mend it.
    is_final: bool = False

    @property
    def exception(self) -> str:
        return exception_in(self.error)

    @property
    def advice(self) -> str:
        return " If it was only slow, raise --hang-timeout." * (self.hung and self.step is not None)

    @property
    def is_deliberate(self) -> bool:
        """An exit of the script's own choosing, a signal to leave, or a mistake or a full disk that dtf reports."""
        if self.hung:
            return False
        if self.exception:
            return self.exception.startswith(("dtf.errors.UsageError", "dtf.errors.DiskFull", "KeyboardInterrupt"))
        return (self.code < 128 and not self.secondary) or self.code - 128 in (SIGTERM, SIGINT, SIGUSR1)


class Restarts:
    """Rank 0 tells it that it has `resumed` a run, is `saving` it to disk, or has `saved` it."""

    def __init__(self, most: int | None) -> None:
        self._most = most
        self._used = 0
        #: By run: the furthest step that has been saved anywhere, and the last that is known to be on a disk.
        self._furthest: dict[str, int] = {}
        self._durable: dict[str, int] = {}
        #: The second of those as another machine left it, until this one keeps the state itself.
        self._inherited: dict[str, int] = {}
        self._last_error: list[Any] | None = None
        #: When the job was in the state from which it would go on, and whether it is on its way back there.
        self._safe_at: float | None = None
        self._is_recovering = self._is_saving = self._keeps_state = self._began_anew = False
        self.resumes = False
        #: Whether this launch has left a checkpoint for the next.
        self.has_saved = False
        #: Of its time limit.
        self.is_warned = False

    def tell(self, now: float) -> dict[str, Any]:
        """As JSON, for a machine that may have to take over."""
        safe_at = None if self._safe_at is None else self._safe_at - now
        return {name: copy(vars(self)[name]) for name in _TOLD} | {"_safe_at": safe_at}

    def learn(self, told: dict[str, Any], now: float) -> None:
        vars(self).update({name: told[name] for name in _TOLD})
        self._safe_at = None if told["_safe_at"] is None else told["_safe_at"] + now
        self._inherited, self._keeps_state = dict(self._durable), False

    def regroup(self) -> None:
        self._is_recovering, self._is_saving = True, False

    def begin(self) -> bool:
        """Before an attempt of an elastic job. Returns whether it was this machine that saved last."""
        if self._keeps_state:
            self._inherited = {}
        return self._keeps_state

    def loss(self, resumed: dict[str, Any]) -> str | None:
        """Why the job must not go on from where it has resumed."""
        saved = self._inherited.get(resumed["run"], 0)
        if not resumed["is_durable"] or resumed["step"] >= saved:
            return None
        return (
            f"The checkpoint of step {saved} was lost with the first machine, and the others have "
            f"{f'only step {step}' if (step := resumed['step']) else 'no copy'}. None of them holds all of a sharded "
            "model. Start again with that machine, and put the run's directory on a shared file system or in "
            "object storage"
        )

    def note(self, event: dict[str, Any], now: float) -> str | None:
        """Returns a line for the run's log, if there is news."""
        self._is_saving = event["kind"] == "saving"
        if self._is_saving:
            return None
        run, step, furthest = event["run"], event["step"], self._furthest.get(event["run"], 0)
        if event["is_durable"]:
            self._durable[run] = step
        if event["kind"] == "saved":
            self._safe_at, self.has_saved = now - event["age_s"], self.has_saved or event["is_durable"]
            self._furthest[run], self._keeps_state = max(furthest, step), True
            if self._most is None and step > furthest and not self._began_anew:
                self._used = 0
            return None
        since = self._safe_at if self._is_recovering else None
        self.resumes, self._safe_at, self._is_recovering = event["restartable"], now, False
        if since is None:
            return None
        saved = max(self._furthest.values(), default=0)
        self._began_anew = not step and saved > 0 and run not in self._furthest
        if self._began_anew:
            return f"Back at step 0, though step {saved} was saved. Name the same directory on each start."
        return f"Back at step {step}; {now - since:.1f} s were lost, with the steps to take again."

    @property
    def are_possible(self) -> bool:
        return self._allowed > 0

    def would_restart(self, failure: Failure) -> bool:
        return self._refusal(failure) is None

    @property
    def is_in_a_hurry(self) -> bool:
        """Whether, ahead of a restart, the ranks have nothing left to do but make way."""
        return self.resumes and not self._is_saving

    def judge(self, failure: Failure) -> tuple[bool, str | None]:
        """Whether to start again, and what to say of that."""
        if (refusal := self._refusal(failure)) is not None:
            return False, refusal or None
        self._last_error = _identity(failure) or self._last_error
        self._used += 1
        self.regroup()
        where = "" if failure.step is None or failure.hung else f" in step {failure.step}"
        cause = failure.exception and f": {failure.exception.rstrip('.')}"
        said = f"{failure.summary}{where}{cause}. Starting again (restart {self._used} of {self._allowed})."
        return True, f"{said}{failure.advice} {failure.error if failure.hung else ''}".rstrip()

    @property
    def _allowed(self) -> int:
        return BY_DEFAULT * self.resumes if self._most is None else self._most

    def _refusal(self, failure: Failure) -> str | None:
        """Empty where it needs no explaining."""
        if failure.is_final or not self._allowed or (self._most is None and failure.is_deliberate):
            return ""
        if self._last_error and _identity(failure) == self._last_error:
            return f"The same error came twice in step {failure.step}, so a restart would not mend it."
        if self._used == self._allowed:
            return f"Giving up after {self._used} restart(s). To allow more: --max-restarts."
        return None


def _identity(failure: Failure) -> list[Any] | None:
    """Numbers are left out, as addresses and amounts of free memory differ from one time to the next."""
    if failure.step is None or failure.secondary:
        return None
    return [failure.step, failure.code, re.sub(r"0x[0-9a-f]+|[\d.]+", "", failure.exception)]

"""Which trial runs next, and how the trials rank. Pure: results come as arguments.

Early stopping is successive halving. All trials train to the first rung and pause there. The best of them go on to the
next rung, and so on, until the last few train to their end. A rung is judged only once all its trials have come to it,
so the outcome does not depend on where the trials ran, or in which order they ended.
"""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

State = Literal["waiting", "running", "paused", "done", "failed"]
#: A trial fails once this many of its starts in a row have been lost without getting further.
MOST_LOSSES = 3


@dataclass
class Trial:
    """One setting of the parameters, and how far its run has come."""

    number: int
    params: dict[str, str]
    #: Its run's directory, from the sweep's.
    directory: str
    state: State = "waiting"
    #: The metric and the finished steps, when it last paused or ended.
    value: float | None = None
    step: int | None = None
    #: The index of the rung that it trains to, or is paused at. Past the last rung, it trains to its end.
    rung: int = 0
    #: The metric at each rung that it has come to.
    values: list[float] = field(default_factory=list)
    starts: int = 0
    losses: int = 0
    #: Why it has failed.
    reason: str = ""
    #: While it is running: whatever its runner needs in order to find it again, as JSON.
    job: dict[str, Any] | None = None

    @property
    def name(self) -> str:
        """Also the name of its folder in the sweep's directory."""
        return f"trial-{self.number:03}"


@dataclass(frozen=True)
class Result:
    """How one start of a trial has ended."""

    #: It is `stopped` together with the sweep, and `lost` through no known fault of its own, as with its machine.
    how: Literal["done", "paused", "failed", "stopped", "lost"]
    value: float | None = None
    step: int | None = None
    reason: str = ""


class SuccessiveHalving:
    """The state machine of a sweep. With no rungs, every trial runs to its end."""

    def __init__(self, trials: list[Trial], total: int, mode: str, rungs: list[str], reduction_factor: int) -> None:
        """`trials` are those that have been chosen so far, of `total`. One in `reduction_factor` passes each rung."""
        self.trials, self.total, self._mode = trials, total, mode
        #: The rungs at which there is a choice to make, and how many trials pass each.
        self.rungs: list[str] = []
        self._quotas: list[int] = []
        left = total
        for rung in rungs:
            if left > 1:
                left = math.ceil(left / reduction_factor)
                self.rungs.append(rung)
                self._quotas.append(left)

    @property
    def is_over(self) -> bool:
        """Whether there is nothing left to run."""
        return self._is_idle and not self._to_promote()

    def in_state(self, *states: State) -> list[Trial]:
        """The trials that are in one of these states."""
        return [trial for trial in self.trials if trial.state in states]

    def pause_at(self, trial: Trial) -> str | None:
        """Where the trial is to pause next. None if it is to run to its end."""
        return self.rungs[trial.rung] if trial.rung < len(self.rungs) else None

    def lacking(self, slots: int) -> int:
        """How many more trials must be chosen to keep that many slots busy."""
        return max(0, min(self.total - len(self.trials), slots - len(self.in_state("waiting", "running"))))

    def add(self, params: dict[str, str]) -> None:
        """Take in a new trial."""
        trial = Trial(len(self.trials), params, "")
        trial.directory = trial.name
        self.trials.append(trial)

    def promote(self) -> list[Trial]:
        """Once no trial is waiting or running: let the best paused ones go on, and return them."""
        promoted = self._to_promote() if self._is_idle else []
        for trial in promoted:
            trial.state, trial.rung = "waiting", trial.rung + 1
        return promoted

    def to_start(self, slots: int) -> list[Trial]:
        """The trials to start now, if at most `slots` may run at once."""
        return self.in_state("waiting")[: max(0, slots - len(self.in_state("running")))]

    def note_start(self, trial: Trial, job: dict[str, Any]) -> None:
        """Take in that a waiting trial has been started."""
        trial.state, trial.job, trial.starts = "running", job, trial.starts + 1

    def note_result(self, trial: Trial, result: Result) -> None:
        """Take in that a running trial has ended."""
        if (result.step or 0) > (trial.step or 0):
            trial.losses = 0
        elif result.how == "lost":
            trial.losses += 1
        trial.job, trial.step = None, max(trial.step or 0, result.step or 0) or None
        if result.how == "stopped" or (result.how == "lost" and trial.losses < MOST_LOSSES):
            trial.state = "waiting"
        elif result.how == "lost":
            self._fail(trial, f"{MOST_LOSSES} starts in a row got no further. The last: {result.reason}")
        elif result.how == "failed" or result.value is None or not math.isfinite(result.value):
            self._fail(trial, result.reason or "its metric is not a finite number")
        else:
            trial.state, trial.value, trial.step = result.how, result.value, result.step
            trial.values.append(result.value)

    def ranked(self) -> list[Trial]:
        """Best first: those that are done, then the others by how many rungs they have come to, and failures last."""

        def key(trial: Trial) -> tuple[bool, bool, int, float]:
            rungs = 0 if trial.state in ("done", "failed") else len(trial.values)
            value = trial.value or 0.0
            return trial.state == "failed", trial.state != "done", -rungs, value if self._mode == "min" else -value

        return sorted(self.trials, key=key)

    @property
    def _is_idle(self) -> bool:
        return len(self.trials) == self.total and not self.in_state("waiting", "running")

    def _to_promote(self) -> list[Trial]:
        """The best trials at the first rung with places left. A trial that fails later gives its place to the next."""
        alive = [trial for trial in self.ranked() if trial.state != "failed"]
        for rung, quota in enumerate(self._quotas):
            places = quota - len([trial for trial in alive if trial.rung > rung])
            paused = [trial for trial in alive if trial.state == "paused" and trial.rung == rung]
            if places > 0 and paused:
                return paused[:places]
        return []

    @staticmethod
    def _fail(trial: Trial, reason: str) -> None:
        trial.state, trial.value, trial.reason = "failed", None, reason

"""Whether a job that has failed starts again, and what that has cost. Pure: events and times come as arguments."""

import re
from copy import copy
from dataclasses import asdict, dataclass
from signal import SIGINT, SIGTERM, SIGUSR1
from typing import Any, cast

from dtf.cluster.programs import exception_in
from dtf.launch.messages import FailureFields, JobStateFields
from dtf.rpc.channel import Progress, Resumed, Saved

#: Where the user names no number: this many for a script that resumes, counted anew after each checkpoint.
DEFAULT_RESTARTS = 3
_PERMANENT_ERRORS = ("dtf.errors.UsageError", "dtf.errors.DiskFull", "dtf.errors.Diverged", "KeyboardInterrupt")
#: A host keeps failing if two failures within this time are its own.
_KEEPS_FAILING_S = 3600.0
_TIMED_CHECKPOINTS = 5
#: The attributes of a RestartPolicy that another machine needs in order to take over.
_SHARED_STATE = (
    "_used",
    "_furthest",
    "_durable",
    "_last_error",
    "_is_recovering",
    "checkpoints_s",
    "snapshot_s",
    "resumes",
    "has_saved",
    "is_warned",
)


@dataclass(frozen=True)
class Failure:
    """Why a rank, or a machine, ended badly."""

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
    #: Whether the rank has been shown to compute wrongly.
    is_faulty: bool = False

    def to_json(self) -> FailureFields:
        return cast(FailureFields, asdict(self))

    @property
    def exception(self) -> str:
        """The line of `error` that names the exception, or "".

        It is read from stderr because a rank cannot always report it: the script may not use dtf, may fail before it
        has called dtf, or may print a traceback and exit by itself.
        """
        return exception_in(self.error)

    @property
    def advice(self) -> str:
        """A sentence to add to the error message, or ""."""
        return " If it was only slow, raise --hang-timeout." if self.hung and self.step is not None else ""

    @property
    def is_deliberate(self) -> bool:
        """Whether it is an exit of the script's own choosing, a signal, or an error that a restart would repeat."""
        if self.hung or self.is_faulty:
            return False
        if self.exception:
            return self.exception.startswith(_PERMANENT_ERRORS)
        return (self.code < 128 and not self.secondary) or self.code - 128 in (SIGTERM, SIGINT, SIGUSR1)


class RestartPolicy:
    """Decides whether a failed job restarts, from its failures so far and from rank 0's news of checkpoints."""

    def __init__(self, max_restarts: int | None) -> None:
        """With None, a script that resumes gets DEFAULT_RESTARTS, and any other gets none."""
        self._max_restarts = max_restarts
        self._used = 0
        #: By run: the furthest step that has been saved anywhere, and the last that is known to be on a disk.
        self._furthest: dict[str, int] = {}
        self._durable: dict[str, int] = {}
        #: `_durable` as another machine left it, until this machine has saved.
        self._inherited: dict[str, int] = {}
        self._last_error: list[Any] | None = None
        #: When the job was in the state from which it would go on, and whether it is on its way back there.
        self._safe_at: float | None = None
        self._is_recovering = self._is_saving = self._began_anew = False
        #: By host: when a failure was last its own.
        self._failed_at: dict[str, float] = {}
        #: What the last few checkpoints and the last snapshot have taken to save.
        self.checkpoints_s: list[float] = []
        self.snapshot_s: float | None = None
        #: Whether the script resumes from its checkpoints.
        self.resumes = False
        #: Whether this launch has left a checkpoint for the next.
        self.has_saved = False
        #: Whether the job has been told that its time limit is near.
        self.is_warned = False

    def state_dict(self, now: float) -> dict[str, Any]:
        """The state as JSON, for a machine that may have to take over."""
        safe_at = None if self._safe_at is None else self._safe_at - now
        failed_at = {host: at - now for host, at in self._failed_at.items()}
        shared = {name: copy(vars(self)[name]) for name in _SHARED_STATE}
        return shared | {"_safe_at": safe_at, "_failed_at": failed_at}

    def load_state_dict(self, state: dict[str, Any], now: float) -> None:
        """Take over another machine's `state_dict`."""
        vars(self).update({name: state[name] for name in _SHARED_STATE})
        self._safe_at = None if state["_safe_at"] is None else state["_safe_at"] + now
        self._failed_at = {host: at + now for host, at in state["_failed_at"].items()}
        self._inherited = dict(self._durable)

    def regroup(self) -> None:
        """Note that the ranks are about to start again."""
        self._is_recovering, self._is_saving = True, False

    def lost_checkpoint(self, resumed: Resumed) -> str | None:
        """An error message if the job has resumed from before a checkpoint that another machine had saved."""
        saved = self._inherited.get(resumed["run"], 0)
        if not resumed["is_durable"] or resumed["step"] >= saved:
            return None
        return (
            f"The checkpoint of step {saved} was lost with the machines that kept it, and the others have "
            f"{f'only step {step}' if (step := resumed['step']) else 'no copy'}. Start again with those machines, and "
            "put the run's directory on a shared file system or in object storage"
        )

    def record(self, event: Resumed | Progress | Saved, now: float) -> str | None:
        """Take in that rank 0 has resumed, is saving, or has saved. Returns a line for the log, if there is news."""
        self._is_saving = event["kind"] == "saving"
        if event["kind"] != "resumed" and event["kind"] != "saved":
            return None
        run, step, furthest = event["run"], event["step"], self._furthest.get(event["run"], 0)
        if event["is_durable"]:
            self._durable[run] = step
        if event["kind"] == "saved":
            if event["is_durable"]:
                self.checkpoints_s = [*self.checkpoints_s, event["age_s"]][-_TIMED_CHECKPOINTS:]
            else:
                self.snapshot_s = event["age_s"]
            self._safe_at, self.has_saved = now - event["age_s"], self.has_saved or event["is_durable"]
            self._furthest[run], self._inherited = max(furthest, step), {}
            if self._max_restarts is None and step > furthest and not self._began_anew:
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

    def would_restart(self, failure: Failure, *, is_elsewhere: bool = False) -> bool:
        """What `decide` would answer, without counting a restart."""
        return self._refusal(failure, is_elsewhere=is_elsewhere) is None

    def blame(self, host: str, now: float) -> bool:
        """Record a failure of that host's own, and return whether the host keeps failing."""
        keeps_failing = host in self._failed_at and now - self._failed_at[host] < _KEEPS_FAILING_S
        self._failed_at[host] = now
        return keeps_failing

    @property
    def can_kill_at_once(self) -> bool:
        """Whether the ranks can be killed for a restart without loss: they resume, and are not saving."""
        return self.resumes and not self._is_saving

    def decide(self, failure: Failure, *, is_elsewhere: bool = False) -> tuple[bool, str | None]:
        """Whether to restart, and what to tell the user. A restart is counted.

        With `is_elsewhere` another host takes the failed one's place, so even an error that has come twice may go away.
        """
        if (refusal := self._refusal(failure, is_elsewhere=is_elsewhere)) is not None:
            return False, refusal or None
        self._last_error = _signature(failure) or self._last_error
        self._used += 1
        self.regroup()
        where = "" if failure.step is None or failure.hung or failure.is_faulty else f" in step {failure.step}"
        cause = failure.exception and f": {failure.exception.rstrip('.')}"
        message = f"{failure.summary}{where}{cause}. Starting again (restart {self._used} of {self.allowed})."
        return True, f"{message}{failure.advice} {failure.error if failure.hung else ''}".rstrip()

    @property
    def allowed(self) -> int:
        """How many restarts the job may have."""
        if self._max_restarts is not None:
            return self._max_restarts
        return DEFAULT_RESTARTS if self.resumes else 0

    def _refusal(self, failure: Failure, *, is_elsewhere: bool) -> str | None:
        """Why not to restart: None if it may, and "" where that needs no explaining."""
        if failure.is_final or not self.allowed or (self._max_restarts is None and failure.is_deliberate):
            return ""
        if self._last_error and _signature(failure) == self._last_error and not is_elsewhere:
            return f"The same error came twice in step {failure.step}, so a restart would not mend it."
        if self._used == self.allowed:
            return f"Giving up after {self._used} restart(s). To allow more: --max-restarts."
        return None


@dataclass
class JobState:
    """The state of a launch that outlasts restarts. Each machine of an elastic job has a copy, so any can take over."""

    restarts: RestartPolicy
    #: When the job first formed, in seconds since 1970, which also names the launch. 0 until then.
    launched_at: float = 0.0
    job_id: str | None = None
    run_dir: str | None = None
    attempt: int = 0
    #: How many of its machines should come if the job regroups.
    survivors: int = 0
    #: The host of machine 0, until that has said why the job regroups.
    first: str | None = None

    def state_dict(self, now: float) -> JobStateFields:
        """The state as JSON, for another machine."""
        return cast(JobStateFields, {**vars(self), "restarts": self.restarts.state_dict(now)})

    def load_state_dict(self, state: JobStateFields, now: float) -> None:
        """Take over another machine's `state_dict`."""
        vars(self).update({**state, "restarts": self.restarts})
        self.restarts.load_state_dict(state["restarts"], now)

    def is_behind(self, state: JobStateFields) -> bool:
        """Whether `state` is of a later launch or attempt."""
        return (self.launched_at, self.attempt) < (state["launched_at"], state["attempt"])


def _signature(failure: Failure) -> list[Any] | None:
    """What two failures share if they are one bug. Numbers are left out, as addresses and free memory vary."""
    if failure.step is None or failure.secondary or failure.is_faulty:
        return None
    return [failure.step, failure.code, re.sub(r"0x[0-9a-f]+|[\d.]+", "", failure.exception)]

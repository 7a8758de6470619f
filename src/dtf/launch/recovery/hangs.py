"""Whether a job hangs, and on which rank. Pure: the ranks' statuses and the time come as arguments."""

from dtf.launch.messages import Hung, RankStatus
from dtf.rpc.channel import Activity

#: A rank that has been stopped for this long hangs.
_STOPPED_S = 5.0
#: A pause counts as a hang only if it lasts this many usual steps.
_STEPS = 10
#: Each reason for doubt multiplies the timeout by this.
_DOUBT = 4
#: The rank to blame is the one whose activity comes first here.
_SUSPECTS: list[Activity] = ["stopped", "idle", "spinning", "waiting", "exchanging"]


class HangDetector:
    """Finds the rank that a job hangs on.

    A job hangs once no rank has worked for the longest of `min_timeout_s`, ten steps, and three times the longest pause
    that the job has recovered from.
    """

    def __init__(self, min_timeout_s: float, beat_s: float = 1.0) -> None:
        self._min_timeout_s, self._beat_s = min_timeout_s, beat_s
        self._longest_pause_s = 0.0
        self._hung_in: int | None = None
        #: Whether the last hang was one rank's fault. If all ranks were waiting, it may have been anyone's.
        self.has_culprit = True
        self.reset()

    def reset(self) -> None:
        """Start over, for a new attempt."""
        self._statuses: dict[int, tuple[float, list[RankStatus]]] = {}
        self._stopped_s: dict[int, float] = {}
        self._pause_s = self._clock = 0.0
        self._checked_at: float | None = None

    def update(self, node: int, statuses: list[RankStatus]) -> None:
        """Record the statuses of a machine's running ranks."""
        self._statuses[node] = self._clock, statuses

    @property
    def step_s(self) -> float:
        """What a step usually takes on the slowest rank; 0 until one has been timed."""
        return max((status.step_s for _, statuses in self._statuses.values() for status in statuses), default=0.0)

    def check(self, now: float) -> Hung | None:
        """The rank to blame, if the job hangs."""
        if self._checked_at is not None and now - self._checked_at < self._beat_s / 2:
            return None
        # A scheduler that suspends a job stops us too, and that time must not count.
        span_s = 0.0 if self._checked_at is None else min(now - self._checked_at, 2 * self._beat_s)
        self._checked_at, self._clock = now, self._clock + span_s
        statuses = [status for _, statuses in self._statuses.values() for status in statuses]
        is_silent = any(statuses and self._clock - at > 3 * self._beat_s for at, statuses in self._statuses.values())
        if not self._min_timeout_s or not statuses or is_silent:  # A silent machine is lost, not hung.
            self._pause_s = 0.0
            return None
        stopped = [status.rank for status in statuses if status.activity == "stopped"]
        self._stopped_s = {rank: self._stopped_s.get(rank, 0.0) + span_s for rank in stopped}
        for rank, stopped_s in self._stopped_s.items():
            if stopped_s >= min(_STOPPED_S, self._min_timeout_s):
                self.has_culprit = True
                what = f"has been stopped for {stopped_s:.0f} s, as by SIGSTOP"
                return {"kind": "hung", "rank": rank, "step": None, "what": what}
        activities = {status.activity for status in statuses}
        # The traffic may be another program's, so it counts only if no rank keeps the others waiting.
        if "working" in activities or activities - {"waiting"} == {"exchanging"}:
            self._longest_pause_s, self._pause_s = max(self._longest_pause_s, self._pause_s), 0.0
            return None
        self._pause_s += span_s
        suspect = min(statuses, key=lambda status: (_SUSPECTS.index(status.activity), status.step or 0, status.rank))
        if stopped or self._pause_s < self._timeout_s(statuses, suspect):
            return None
        self._hung_in = suspect.step
        what = f"has made no progress for {self._pause_s:.0f} s"
        self.has_culprit = suspect.activity != "waiting" or len(statuses) == 1
        if not self.has_culprit:
            what += ", like all the others,"
        return {"kind": "hung", "rank": suspect.rank, "step": suspect.step, "what": what}

    def _timeout_s(self, statuses: list[RankStatus], suspect: RankStatus) -> float:
        step_s = self.step_s
        doubts = [not step_s, any(status.activity == "spinning" for status in statuses), suspect.step == self._hung_in]
        return max(self._min_timeout_s * float(_DOUBT ** sum(doubts)), _STEPS * step_s, 3 * self._longest_pause_s)

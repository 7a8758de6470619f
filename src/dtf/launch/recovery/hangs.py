"""Whether a job hangs, and on which rank. Pure: the ranks' signs and the time come as arguments."""

from typing import Any, NamedTuple

from dtf.link.pulse import Activity

_STOPPED_S = 5.0
_STEPS = 10
#: Each reason for doubt multiplies the patience by this.
_DOUBT = 4
_SUSPECTS: list[Activity] = ["stopped", "idle", "spinning", "waiting", "exchanging"]


class Sign(NamedTuple):
    rank: int
    activity: Activity
    #: None outside a loop.
    step: int | None = None
    #: What its steps usually take; 0 during the first.
    step_s: float = 0.0


class Hangs:
    """A job hangs once no rank has worked for `least_s`, ten steps, and thrice the longest pause that it got over."""

    def __init__(self, least_s: float, beat_s: float = 1.0) -> None:
        self._least_s, self._beat_s = least_s, beat_s
        self._longest_pause_s = 0.0
        self._hung_in: int | None = None
        self.begin()

    def begin(self) -> None:
        self._signs: dict[int, tuple[float, list[Sign]]] = {}
        self._stopped_s: dict[int, float] = {}
        self._pause_s = self._clock = 0.0
        self._looked_at: float | None = None

    def hear(self, node: int, signs: list[Sign]) -> None:
        """The signs of a machine's running ranks."""
        self._signs[node] = self._clock, signs

    def look(self, now: float) -> dict[str, Any] | None:
        """The rank to blame, if the job hangs: its `rank`, its `step`, and `what` is wrong with it."""
        if self._looked_at is not None and now - self._looked_at < self._beat_s / 2:
            return None
        # A scheduler that suspends a job stops us too, and that time must not count.
        span_s = 0.0 if self._looked_at is None else min(now - self._looked_at, 2 * self._beat_s)
        self._looked_at, self._clock = now, self._clock + span_s
        signs = [sign for _, signs in self._signs.values() for sign in signs]
        is_unheard = any(signs and self._clock - at > 3 * self._beat_s for at, signs in self._signs.values())
        if not self._least_s or not signs or is_unheard:  # A silent machine is lost, not hung.
            self._pause_s = 0.0
            return None
        stopped = [sign.rank for sign in signs if sign.activity == "stopped"]
        self._stopped_s = {rank: self._stopped_s.get(rank, 0.0) + span_s for rank in stopped}
        for rank, stopped_s in self._stopped_s.items():
            if stopped_s >= min(_STOPPED_S, self._least_s):
                return {"rank": rank, "step": None, "what": f"has been stopped for {stopped_s:.0f} s, as by SIGSTOP"}
        activities = {sign.activity for sign in signs}
        # The traffic may be another program's, so it counts only if no rank keeps the others waiting.
        if "working" in activities or activities - {"waiting"} == {"exchanging"}:
            self._longest_pause_s, self._pause_s = max(self._longest_pause_s, self._pause_s), 0.0
            return None
        self._pause_s += span_s
        suspect = min(signs, key=lambda sign: (_SUSPECTS.index(sign.activity), sign.step or 0, sign.rank))
        if stopped or self._pause_s < self._patience_s(signs, suspect):
            return None
        self._hung_in = suspect.step
        what = f"has made no progress for {self._pause_s:.0f} s"
        what += ", like all the others," * (suspect.activity == "waiting" and len(signs) > 1)
        return {"rank": suspect.rank, "step": suspect.step, "what": what}

    def _patience_s(self, signs: list[Sign], suspect: Sign) -> float:
        step_s = max(sign.step_s for sign in signs)
        doubts = [not step_s, any(sign.activity == "spinning" for sign in signs), suspect.step == self._hung_in]
        return max(self._least_s * float(_DOUBT ** sum(doubts)), _STEPS * step_s, 3 * self._longest_pause_s)

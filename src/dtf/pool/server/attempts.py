"""Decides how an attempt at a job ends, from the state of its tasks. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from dtf.pool.protocol.base import Stage
from dtf.pool.protocol.workers import Ending

#: A job that crashes its workers must not be retried on them for ever.
MOST_LOSSES = 5
#: A job that has saved nothing gives up a worker after this many of its transient faults, which take 13 minutes.
MOST_FAULTS = 10
_LONGEST_PAUSE_S = 300


@dataclass(frozen=True)
class TaskStatus:
    """The state of one machine's task. In a list of them, the first runs rank 0 and has the job's files."""

    worker: str
    stage: Stage
    ending: Ending | None = None
    is_silent: bool = False

    @property
    def has_finished(self) -> bool:
        return self.ending is not None and self.ending.how == "finished"


@dataclass(frozen=True)
class Decision:
    """The job's next state. `is_loss` says whether the attempt counts towards `MOST_LOSSES`."""

    #: stranded: its workers are silent but may still be training, so it is moved only if it can start elsewhere.
    state: Literal["running", "stranded", "queued", "done", "failed", "cancelled"]
    why: str | None = None
    exit_code: int | None = None
    is_loss: bool = False


def must_stop(statuses: Sequence[TaskStatus], is_cancelled: bool) -> bool:
    """Whether the tasks that still run must be told to stop."""
    return is_cancelled or any(status.ending and not status.has_finished for status in statuses)


def is_breaking_off(statuses: Sequence[TaskStatus], is_cancelled: bool) -> bool:
    """Whether the job will go back to the queue once its other tasks have stopped."""
    if is_cancelled or not must_stop(statuses, is_cancelled):
        return False
    return not statuses[0].has_finished and first_cause(statuses)[1].how != "failed"


def may_start(statuses: Sequence[TaskStatus]) -> bool:
    """Whether every task is ready, so that all may start."""
    return all(status.stage != "preparing" for status in statuses)


def blocks_the_others(status: TaskStatus, statuses: Sequence[TaskStatus]) -> bool:
    """Whether to give up a silent machine at once: it has not begun, so nothing is lost, and others wait."""
    others_wait = not all(other.is_silent for other in statuses)
    return status.is_silent and status.stage in ("preparing", "ready") and others_wait


def decide(statuses: Sequence[TaskStatus], is_cancelled: bool, losses: int) -> Decision:
    """Decide the job's next state. `losses` counts the earlier attempts in a row that broke off with nothing saved."""
    silent = [status.worker for status in statuses if status.is_silent and not status.ending]
    silence = f"no word from {', '.join(silent)}" if silent else None
    if any(not status.ending and not status.is_silent for status in statuses):
        return Decision("running", silence)
    if statuses[0].has_finished:  # Rank 0's machine finishes only when every rank has.
        unsure = [status for status in statuses if not status.has_finished]
        if not unsure:
            return Decision("done", exit_code=0)
        worker, cause = first_cause(unsure)
        why = cause.text.rstrip(".") or "it was lost"
        return Decision("done", f"The files that were written on {worker} may be missing ({why}).", 0)
    if is_cancelled:
        return Decision("cancelled")
    if not must_stop(statuses, is_cancelled):
        return Decision("stranded", silence)
    worker, cause = first_cause(statuses)
    if cause.how == "failed":
        return Decision("failed", cause.text, cause.code or 1)
    if cause.how in ("left", "unfit") or cause.is_transient:
        return Decision("queued", f"{worker}: {cause.text}")
    return after_loss(f"{worker} was lost" if cause.how == "lost" else f"{worker}: {cause.text}", losses)


def first_cause(statuses: Sequence[TaskStatus]) -> tuple[str, Ending]:
    """The worker and the ending that most likely broke the attempt. Other tasks may only have missed that worker."""
    endings = [
        (status.worker, status.ending or Ending(how="lost")) for status in statuses if status.ending or status.is_silent
    ]
    order = ("left", "unfit", "lost", "failed", "broken", "finished")
    return min(endings, key=lambda pair: order.index(pair[1].how))


def avoidance(before: Any, why: str, ending: Ending, *, has_saved: bool, now: float) -> str | dict[str, Any]:
    """A worker's next entry in `Job.avoids`: a pause that doubles after each transient fault, or a final reason."""
    faults = before["faults"] + 1 if isinstance(before, dict) else 1
    if not ending.is_transient or (faults >= MOST_FAULTS and not has_saved):
        return why
    return {"why": why, "faults": faults, "until": now + min(2**faults, _LONGEST_PAUSE_S)}


def given_up(avoids: dict[str, Any]) -> dict[str, str]:
    """The workers that will not get the job again, each with the reason."""
    return {worker: entry for worker, entry in avoids.items() if isinstance(entry, str)}


def paused(avoids: dict[str, Any], now: float) -> dict[str, str]:
    """The workers that will get the job again after a pause, each with the reason."""
    return {
        worker: entry["why"] for worker, entry in avoids.items() if isinstance(entry, dict) and now < entry["until"]
    }


def after_loss(why: str, losses: int) -> Decision:
    """Queue the job again after an attempt broke off, or fail it if that has happened too often."""
    if losses + 1 >= MOST_LOSSES:
        return Decision("failed", f"The job broke off {MOST_LOSSES} times in a row with nothing saved. Last: {why}", 1)
    return Decision("queued", why, is_loss=True)

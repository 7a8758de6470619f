"""When a job has to start saving, so that it is done before the scheduler's time limit."""

#: How long before its limit a job saves if no save has been timed. A short job gets a quarter of its limit.
_UNMEASURED_S = 300
#: For signals to arrive and processes to end.
_SLACK_S = 60
#: A save that is under way has to finish, then comes the last one, and its shares may be gathered on one host.
_SAVES = 3


def default_warning_s(limit_s: int | None) -> int:
    """How long before its time limit a job is told to save, whatever its saves take."""
    return min(_UNMEASURED_S, limit_s // 4) if limit_s else _UNMEASURED_S


def warning_s(limit_s: int, step_s: float, checkpoint_s: float | None, snapshot_s: float | None) -> float:
    """How long before its time limit a job has to save, given what a step and each kind of save have taken.

    It is at most half of the limit, so that a job which is requeued always gets further.
    """
    slack_s = default_warning_s(limit_s) if checkpoint_s is None else min(_SLACK_S, limit_s / 4)
    return min(slack_s + 2 * step_s + _SAVES * (checkpoint_s or snapshot_s or 0), limit_s / 2)

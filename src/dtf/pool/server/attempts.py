"""What becomes of one attempt at a job, given what its machines have said. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from dtf.pool.protocol.base import Stage
from dtf.pool.protocol.workers import Ending

#: A job that takes its workers down with it must not go round them for ever.
MOST_LOSSES = 5


@dataclass(frozen=True)
class Part:
    """A machine's. The first runs rank 0, and has the job's files."""

    worker: str
    stage: Stage
    ending: Ending | None = None
    is_silent: bool = False


@dataclass(frozen=True)
class Verdict:
    #: stranded: it may well be training out of our sight, so it stays unless it can start elsewhere.
    state: Literal["running", "stranded", "queued", "done", "failed", "cancelled"]
    why: str | None = None
    exit_code: int | None = None
    is_loss: bool = False


def must_stop(parts: Sequence[Part], is_cancelled: bool) -> bool:
    return is_cancelled or any(part.ending and part.ending.how != "finished" for part in parts)


def may_go(parts: Sequence[Part]) -> bool:
    return all(part.stage != "preparing" for part in parts)


def blocks_the_others(part: Part, parts: Sequence[Part]) -> bool:
    """A silent machine is given up at once if it has not begun, as nothing is lost and the others wait for it."""
    return part.is_silent and part.stage in ("preparing", "ready") and not all(it.is_silent for it in parts)


def judge(parts: Sequence[Part], is_cancelled: bool, losses: int) -> Verdict:
    silent = [part.worker for part in parts if part.is_silent and not part.ending]
    no_word = f"no word from {', '.join(silent)}" if silent else None
    if any(not part.ending and not part.is_silent for part in parts):
        return Verdict("running", no_word)
    if parts[0].ending and parts[0].ending.how == "finished":  # It has heard that every rank has.
        return Verdict("done", exit_code=0)
    if is_cancelled:
        return Verdict("cancelled")
    if not must_stop(parts, is_cancelled):
        return Verdict("stranded", no_word)
    worker, cause = first_cause(parts)
    if cause.how == "failed":
        return Verdict("failed", cause.text, cause.code or 1)
    if cause.how in ("left", "unfit"):
        return Verdict("queued", f"{worker}: {cause.text}")
    return after_loss(f"{worker} was lost" if cause.how == "lost" else f"{worker}: {cause.text}", losses)


def first_cause(parts: Sequence[Part]) -> tuple[str, Ending]:
    """With its worker. Whatever the others say, they may only have missed the one that went."""
    endings = [(it.worker, it.ending or Ending(how="lost")) for it in parts if it.ending or it.is_silent]
    order = ("left", "unfit", "lost", "failed", "broken", "finished")
    return min(endings, key=lambda it: order.index(it[1].how))


def after_loss(why: str, losses: int) -> Verdict:
    if losses + 1 >= MOST_LOSSES:
        return Verdict("failed", f"The job broke off {MOST_LOSSES} times in a row with nothing saved. Last: {why}", 1)
    return Verdict("queued", why, is_loss=True)

"""Pipeline schedules: the order of a rank's passes and transfers. Stage s is on rank s % ranks.

GPipe is from Huang et al. (2019), 1F1B from PipeDream (Narayanan et al., 2019), and interleaved 1F1B from Megatron-
LM (Narayanan et al., 2021).
"""

import functools
from collections import deque
from typing import NamedTuple

#: How long a pass is taken to last. Other times make ranks wait longer for each other, but never for ever.
FORWARD_TICKS, BACKWARD_TICKS = 1, 2


class Action(NamedTuple):
    """A forward or backward pass of one micro-batch through one stage."""

    forward: bool
    stage: int
    micro_batch: int

    def next(self) -> "Action":
        """The pass that takes this one's result. Its stage may not exist."""
        return self._replace(stage=self.stage + 1 if self.forward else self.stage - 1)

    def previous(self) -> "Action":
        """The pass whose result this one takes. Its stage may not exist."""
        return self._replace(stage=self.stage - 1 if self.forward else self.stage + 1)


class Exchange(NamedTuple):
    """Transfers that a rank starts together. Each is named by the pass that takes its tensor."""

    send: Action | None
    receives: tuple[Action, ...]


def default_micro_batch(batch_size: int, data_size: int, ranks: int) -> int:
    """The size that gives four micro-batches for each pipeline rank, so the bubble is under a fifth of a step."""
    return max(1, batch_size // (4 * ranks * data_size))


def actions(schedule: str, rank: int, ranks: int, stages: int, micro_batches: int) -> list[Action]:
    """One rank's passes for a step."""
    rounds = stages // ranks
    # Interleaving takes micro-batches in groups of `ranks`. A short last group is planned whole, and then thinned.
    planned = -(-micro_batches // ranks) * ranks
    turns = [
        (turn, first + offset)
        for first in range(0, planned, ranks)
        for turn in range(rounds)
        for offset in range(ranks)
    ]
    forwards = [Action(True, turn * ranks + rank, number) for turn, number in turns]
    backwards = [Action(False, (rounds - 1 - turn) * ranks + rank, number) for turn, number in turns]
    later = ranks - 1 - rank
    warmup = len(turns) if schedule == "gpipe" else later if rounds == 1 else 2 * later + (rounds - 1) * ranks
    steady = [action for pair in zip(forwards[warmup:], backwards, strict=False) for action in pair]
    order = forwards[:warmup] + steady + backwards[len(steady) // 2 :]
    return [action for action in order if action.micro_batch < micro_batches]


@functools.lru_cache(maxsize=16)
def program(schedule: str, rank: int, ranks: int, stages: int, micro_batches: int) -> tuple[Action | Exchange, ...]:
    """One rank's passes for a step, with its transfers between them, in an order that cannot deadlock.

    Every rank simulates the whole pipeline on one clock. A tensor moves at the first tick at which neither its sender
    nor its receiver computes, and the sender starts no pass until then. A rank's transfers of one tick are one
    exchange. So the earliest unfinished exchange always finds its peers at the same tick, even if every send blocks
    until it is received, and a host waits for its whole device at any point.
    """
    left = [deque(actions(schedule, other, ranks, stages, micro_batches)) for other in range(ranks)]
    busy_until, now = [0] * ranks, 0
    unsent: dict[int, Action] = {}
    arrived: set[Action] = set()
    steps: list[Action | Exchange] = []
    while unsent or any(left):
        idle = {other for other in range(ranks) if busy_until[other] <= now}
        moving = {sender: taker for sender, taker in unsent.items() if {sender, taker.stage % ranks} <= idle}
        receives = tuple(taker for taker in moving.values() if taker.stage % ranks == rank)
        if rank in moving or receives:
            steps.append(Exchange(moving.get(rank), receives))
        arrived.update(unsent.pop(sender) for sender in moving)
        for other in sorted(idle - unsent.keys()):
            if not left[other] or (left[other][0] not in arrived and 0 <= left[other][0].previous().stage < stages):
                continue
            action = left[other].popleft()
            busy_until[other] = now + (FORWARD_TICKS if action.forward else BACKWARD_TICKS)
            if 0 <= action.next().stage < stages:
                unsent[other] = action.next()
            if other == rank:
                steps.append(action)
        now += 1
    return tuple(steps)

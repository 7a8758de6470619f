"""The order in which a rank works through its micro-batches. Stage s is on rank s % ranks."""

from typing import NamedTuple


class Action(NamedTuple):
    forward: bool
    stage: int
    micro_batch: int


def default_micro_batch(batch_size: int, replicas: int, ranks: int) -> int:
    """Four for each of a pipeline's ranks, which then wait for under a fifth of the step."""
    return max(1, batch_size // (4 * ranks * replicas))


def actions(schedule: str, rank: int, ranks: int, stages: int, micro_batches: int) -> list[Action]:
    """Between two ranks, and in each direction, things are received in the order in which they were sent."""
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
    ahead = len(turns) if schedule == "gpipe" else later if rounds == 1 else 2 * later + (rounds - 1) * ranks
    steady = [action for pair in zip(forwards[ahead:], backwards, strict=False) for action in pair]
    order = forwards[:ahead] + steady + backwards[len(steady) // 2 :]
    return [action for action in order if action.micro_batch < micro_batches]

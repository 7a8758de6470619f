"""Pipeline schedules: the order of a rank's forward and backward passes. Stage s is on rank s % ranks.

GPipe is from Huang et al. (2019), 1F1B from PipeDream (Narayanan et al., 2019), and interleaved 1F1B from Megatron-
LM (Narayanan et al., 2021).
"""

from typing import NamedTuple


class Action(NamedTuple):
    """A forward or backward pass of one micro-batch through one stage."""

    forward: bool
    stage: int
    micro_batch: int


def default_micro_batch(batch_size: int, data_size: int, ranks: int) -> int:
    """The size that gives four micro-batches for each pipeline rank, so the bubble is under a fifth of a step."""
    return max(1, batch_size // (4 * ranks * data_size))


def actions(schedule: str, rank: int, ranks: int, stages: int, micro_batches: int) -> list[Action]:
    """One rank's passes for a step. Between two ranks, in each direction, tensors are received in the order sent."""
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

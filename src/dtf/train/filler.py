"""Micro-batches of no weight, for layouts in which no rank can sit a pass out."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch.distributed as dist

from dtf.comm.group import of_island
from dtf.comm.world import island
from dtf.link import control
from dtf.parallel.replica import Replica
from dtf.train.data import MicroBatch


def filled(micro_batches: list[MicroBatch]) -> list[MicroBatch]:
    """With as much filler as makes every rank's list equally long. All ranks call this together."""
    world = island()

    def count(counts: list[int]) -> list[int]:
        return [min(counts), max(counts), counts.index(max(counts))]

    fewest, most, fullest = control.current().meet("the start of an inner loop", len(micro_batches), count)
    sample: list[Any] = [micro_batches[-1].data if micro_batches else None]
    if most and not fewest:
        dist.broadcast_object_list(sample, fullest, of_island(), device=world.device)
    return micro_batches + [MicroBatch(-1, 0, sample[0]) for _ in range(most - len(micro_batches))]


def traceless(batch: MicroBatch, replicas: Sequence[Replica]) -> ExitStack:
    """A context after which filler has left no trace in the models' buffers."""
    stack = ExitStack()
    for replica in () if batch.samples else replicas:
        stack.enter_context(replica.buffers.unchanged())
    return stack

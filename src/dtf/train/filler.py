"""Filler: micro-batches of weight 0, for layouts in which every rank must run each forward and backward pass."""

from collections.abc import Sequence
from contextlib import ExitStack

from dtf.comm import messages
from dtf.comm.batches import copy_batch
from dtf.comm.fields import as_fields, from_fields
from dtf.comm.group import of_island
from dtf.comm.world import island
from dtf.data.sources import MicroBatch, RankBatch
from dtf.parallel.ddp.grad_sync import GradSync
from dtf.rpc import control


def pad(micro_batches: list[MicroBatch], rank_batch: RankBatch) -> list[MicroBatch]:
    """Add filler until every rank's list is equally long. All ranks call this together.

    Filler repeats one of the step's own micro-batches, so it reaches no layer that the step leaves unused.
    """
    world = island()

    def count(sent: list[list[int]]) -> list[int]:
        """The fewest micro-batches of any rank, the values of the rank that has the most, and that rank."""
        return [min(sent)[0], *max(sent, key=lambda counts: (counts[1:4], -counts[4]))[1:]]

    own = micro_batches[-1] if micro_batches else MicroBatch(-1, 0, None)
    mine, data = [len(micro_batches), len(micro_batches), own.place, own.samples, world.rank], own.data
    fewest, most, place, samples, fullest = control.current().reduce_and_broadcast(
        "the start of an inner loop", mine, count, list
    )
    if most and not fewest:
        if rank_batch.load_filler is None:  # A stream's samples may all be on other ranks.
            fields = as_fields(data) if world.rank == fullest else None
            data = from_fields(messages.broadcast(fields, fullest, of_island(), world.device))
        elif not micro_batches:
            data = rank_batch.load_filler(range(place, place + samples))
    return micro_batches + [MicroBatch(-1, 0, copy_batch(data)) for _ in range(most - len(micro_batches))]


def preserving_buffers(batch: MicroBatch, grad_syncs: Sequence[GradSync]) -> ExitStack:
    """Undo what filler does to the models' buffers, and count any other micro-batch's load on the experts."""
    stack = ExitStack()
    for grad_sync in () if batch.samples else grad_syncs:
        stack.enter_context(grad_sync.buffers.unchanged())
    if batch.samples and (experts := grad_syncs[0].parallel_state.experts) is not None:
        stack.enter_context(experts.dispatcher.load.counting())
    return stack

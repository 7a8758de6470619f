"""Filler: micro-batches of weight 0, for layouts in which every rank must run each forward and backward pass."""

import dataclasses
import sys
from collections import UserDict
from collections.abc import Sequence
from contextlib import ExitStack
from operator import attrgetter
from typing import Any

from dtf.comm import messages
from dtf.comm.batches import copy_batch
from dtf.comm.group import of_island
from dtf.comm.world import island
from dtf.data.sources import MicroBatch, RankBatch
from dtf.errors import DtfError
from dtf.parallel.ddp.grad_sync import GradSync
from dtf.rpc import control


def pad(micro_batches: list[MicroBatch], rank_batch: RankBatch) -> list[MicroBatch]:
    """Add filler until every rank's list is equally long. All ranks call this together.

    Filler repeats one of the step's own micro-batches, so it reaches no layer that the step leaves unused.
    """
    world = island()

    def count(sent: list[list[int]]) -> list[int]:
        """The fewest micro-batches of any rank, the values of the rank that has the most, and that rank."""
        return [min(sent)[0], *max(sent), sent.index(max(sent))]

    own = micro_batches[-1] if micro_batches else MicroBatch(-1, 0, None)
    mine, data = [len(micro_batches), own.place, own.samples], own.data
    fewest, most, place, samples, fullest = control.current().gather_and_broadcast(
        "the start of an inner loop", mine, count
    )
    if most and not fewest:
        if rank_batch.load_filler is None:  # A stream's samples may all be on other ranks.
            fields = _as_fields(data) if world.rank == fullest else None
            data = _from_fields(messages.broadcast(fields, fullest, of_island(), world.device))
        elif not micro_batches:
            data = rank_batch.load_filler(range(place, place + samples))
    return micro_batches + [MicroBatch(-1, 0, copy_batch(data)) for _ in range(most - len(micro_batches))]


def preserving_buffers(batch: MicroBatch, grad_syncs: Sequence[GradSync]) -> ExitStack:
    """A context that undoes what a filler micro-batch does to the models' buffers."""
    stack = ExitStack()
    for grad_sync in () if batch.samples else grad_syncs:
        stack.enter_context(grad_sync.buffers.unchanged())
    return stack


def _as_fields(value: Any) -> Any:
    """A batch in plain containers. A dataclass, named tuple or UserDict becomes its class's name and its fields."""
    kind = type(value)
    if dataclasses.is_dataclass(kind):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}
    elif _is_record(kind):
        fields = dict(value) if isinstance(value, UserDict) else value._asdict()
    elif isinstance(value, dict):
        return {key: _as_fields(item) for key, item in value.items()}
    else:
        return kind(map(_as_fields, value)) if kind in (list, tuple) else value
    return {"$class": [kind.__module__, kind.__qualname__], "fields": _as_fields(fields)}


def _from_fields(node: Any) -> Any:
    if not isinstance(node, dict):
        return type(node)(map(_from_fields, node)) if isinstance(node, list | tuple) else node
    if "$class" not in node:
        return {key: _from_fields(item) for key, item in node.items()}
    (module, name), fields = node["$class"], _from_fields(node["fields"])
    if "<locals>" in name or module not in sys.modules or not _is_record(kind := attrgetter(name)(sys.modules[module])):
        raise DtfError(f"This rank cannot find {name}, the class of a batch. Import it at the top of the script.")
    if issubclass(kind, tuple):
        return tuple.__new__(kind, fields.values())
    if issubclass(kind, UserDict):
        return kind(fields)
    record = object.__new__(kind)
    for key, item in fields.items():
        object.__setattr__(record, key, item)
    return record


def _is_record(kind: Any) -> bool:
    is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
    return is_named_tuple or dataclasses.is_dataclass(kind) or issubclass(kind, UserDict)

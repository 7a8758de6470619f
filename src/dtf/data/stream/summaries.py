"""Summaries of a stream's samples, by which a resume checks that it reads what the run had read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import torch

from dtf.data.fingerprint import MOST_FIELDS, are_different, summarised_fields

#: One sample of each step is summarised, so only about this many values of a large array are.
_MOST_VALUES = 2048

Summary = dict[str, Any]


def summarise(sample: Any) -> Summary:
    """A digest of each field, or for real values a few numbers with a tolerance; empty for an unreadable sample."""
    try:
        return dict(islice(summarised_fields(_subsampled(sample), ""), MOST_FIELDS))
    except (TypeError, ValueError, RuntimeError):  # Such as a sparse tensor.
        return {}


def unequal_fields(one: list[Summary], other: list[Summary]) -> frozenset[str]:
    """The fields that differ at all between two readings on one machine."""
    pairs = zip(one, other, strict=False)
    return frozenset(name for a, b in pairs for name in a.keys() | b if a.get(name) != b.get(name))


@dataclass
class Comparison:
    """The stored summaries that a resume has passed, each paired with the summary of the sample that it read there."""

    pairs: list[tuple[Summary, Summary]] = field(default_factory=list)
    #: Whether the resume reached the checkpoint's position, and the epoch ended there if it had in the run.
    has_arrived: bool = False

    def differing_fields(self) -> set[str]:
        """The fields that differ by more than two machines would, in any sample."""
        return {
            name
            for was, now in self.pairs
            for name in was.keys() | now
            if name not in was or name not in now or are_different(was[name], now[name])
        }

    def has_same_order(self) -> bool:
        """Whether some field that tells the samples apart is unchanged in all of them."""
        stored = [was for was, _ in self.pairs]
        return self.has_arrived and bool(unequal_fields(stored, stored[1:]) - self.differing_fields())

    def has_same_samples(self, random_fields: frozenset[str] | None) -> bool:
        """Whether the samples match, apart from `random_fields`. If those are unknown, the same order is enough."""
        if self.has_arrived and self.differing_fields() <= (random_fields or frozenset()):
            return True
        return random_fields is None and self.has_same_order()


def _subsampled(value: Any) -> Any:
    """The sample with each large array cut down to a few thousand of its values."""
    if isinstance(value, Mapping):
        return {key: _subsampled(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        is_numbers = all(isinstance(item, int | float) for item in value[:MOST_FIELDS])
        return value if is_numbers else [_subsampled(item) for item in value[:MOST_FIELDS]]
    if not (isinstance(value, torch.Tensor) or hasattr(value, "__array_interface__")):
        return value
    array: Any = value.detach() if isinstance(value, torch.Tensor) else np.asarray(value)
    values = array.reshape(-1)
    if len(values) <= 2 * _MOST_VALUES:
        return value
    values = values[:: len(values) // _MOST_VALUES | 1]  # An odd stride does not stay in one column of an image.
    return values[None] if array.ndim > 1 else values

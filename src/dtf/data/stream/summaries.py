"""A few numbers for each field of a stream's sample, and their comparison with those that a run has stored."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import torch

from dtf.keeping.fingerprint import MOST_FIELDS, are_different, summarised_fields

#: One sample of each step is summarised, so only about this many values of a large array are.
_VALUES = 2048

Summary = dict[str, Any]


def summarise(sample: Any) -> Summary:
    """The digest of each field, or for real values a summary with a tolerance; empty if the sample cannot be read."""
    try:
        return dict(islice(summarised_fields(_thinned(sample), ""), MOST_FIELDS))
    except (TypeError, ValueError, RuntimeError):  # Such as a sparse tensor.
        return {}


def unequal_fields(one: list[Summary], other: list[Summary]) -> frozenset[str]:
    """With no tolerance, for two readings on one machine."""
    pairs = zip(one, other, strict=False)
    return frozenset(name for a, b in pairs for name in a.keys() | b if a.get(name) != b.get(name))


@dataclass
class Comparison:
    """The stored samples that a reading came by, each with the one that it gave there."""

    pairs: list[tuple[Summary, Summary]] = field(default_factory=list)
    #: Whether the reading got to its goal, and ended there if the run's had.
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
        """Whether a field that tells samples apart is as it was in all of them."""
        stored = [was for was, _ in self.pairs]
        return self.has_arrived and bool(unequal_fields(stored, stored[1:]) - self.differing_fields())

    def has_same_samples(self, random_fields: frozenset[str] | None) -> bool:
        """Apart from `random_fields`. Where those are not known, the same order is enough."""
        if self.has_arrived and self.differing_fields() <= (random_fields or frozenset()):
            return True
        return random_fields is None and self.has_same_order()


def _thinned(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _thinned(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        is_numbers = all(isinstance(item, int | float) for item in value[:MOST_FIELDS])
        return value if is_numbers else [_thinned(item) for item in value[:MOST_FIELDS]]
    if not (isinstance(value, torch.Tensor) or hasattr(value, "__array_interface__")):
        return value
    array: Any = value.detach() if isinstance(value, torch.Tensor) else np.asarray(value)
    values = array.reshape(-1)
    if len(values) <= 2 * _VALUES:
        return value
    values = values[:: len(values) // _VALUES | 1]  # An odd stride does not stay in one column of an image.
    return values[None] if array.ndim > 1 else values

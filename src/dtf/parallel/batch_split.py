"""Cutting a collated batch into the ranks' parts, along the dimension that holds its samples."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from dtf.comm import generators
from dtf.comm.batches import count_samples, tensors_in
from dtf.errors import UsageError

#: For each field of a batch, in its structure: the dimension that holds the samples, or None if all share the field.
Dims = Any


class _Uncuttable(Exception):
    """A field has no one entry for each sample."""


class MeasuringCollate:
    """A loader's `collate_fn` that also gives the number of samples and the batch's `Dims`.

    Those dimensions are the ones that grow by one when a sample is repeated. If a field grows otherwise, as joined
    tokens or graphs do, the batch cannot be cut, and this gives its samples instead of the `Dims`.
    """

    def __init__(self, collate: Callable[[list[Any]], Any]) -> None:
        self._collate = collate
        self._dims: Dims = None
        self._can_cut = True

    def __call__(self, samples: list[Any]) -> tuple[Any, int, Dims, list[Any] | None]:
        if self._can_cut and self._dims is None:
            try:
                self._dims = _growing(self._probe(samples), self._probe([*samples, samples[0]]), len(samples))
            except _Uncuttable:
                self._can_cut = False
        if self._can_cut:
            return self._collate(samples), len(samples), self._dims, None
        return None, len(samples), None, samples

    def _probe(self, samples: list[Any]) -> Any:
        with generators.preserved():
            return self._collate([copy.deepcopy(sample) for sample in samples])


def measure(batch: Any, batch_dim: int | None) -> tuple[int, Dims]:
    """The length and `Dims` of a ready-made batch. There are no `Dims` unless exactly one way to read it is likely."""
    doubted: list[int] = []

    def readings(field: Any) -> dict[int, Dims] | None:
        """By the number of samples that `field` would then hold, the likeliest first. None if it holds none."""
        if isinstance(field, Mapping):
            return _in_common({key: readings(item) for key, item in field.items()})
        if not isinstance(field, list | tuple):
            return _readings_of_array(_shape(field), batch_dim or 0)
        as_fields = _in_common(dict(enumerate(map(readings, field)))) or {}
        found: dict[int, Dims] = {samples: list(dims.values()) for samples, dims in as_fields.items()}
        if found and batch_dim is None and isinstance(field, list) and _may_be_samples(field):
            doubted.extend(found)
        return found if found and isinstance(field, tuple) else found | {len(field): found.get(len(field), 0)}

    found = readings(batch) or {}
    if (samples := next(iter(found), count_samples(batch))) is None:
        raise UsageError(f"model.shard cannot count the samples in a {type(batch).__name__}. Yield batches.")
    is_outer_list = isinstance(batch, list) and found.get(samples) == 0 and not _are_alike(batch)
    return samples, None if samples in doubted or is_outer_list else found.get(samples)


def cut(batch: Any, dims: Dims, samples: int, part: range) -> Any:
    """The samples `part` of a batch that has so many `samples`, along its `dims`."""
    if isinstance(dims, dict):
        return {key: cut(item, dims.get(key), samples, part) for key, item in batch.items()}
    if isinstance(dims, list):
        items = [cut(item, dim, samples, part) for item, dim in zip(batch, dims, strict=True)]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if dims is None:
        return batch
    if _shape(batch)[dims : dims + 1] != (samples,):
        raise UsageError(f"A field of shape {list(_shape(batch))} does not hold the batch's {samples} samples.")
    span = slice(part.start, part.stop)
    return batch[(*[slice(None)] * dims, span)] if dims else batch[span]


def _growing(fewer: Any, more: Any, samples: int) -> Dims:
    if isinstance(fewer, Mapping):
        return {key: _growing(item, more[key], samples) for key, item in fewer.items()}
    if isinstance(fewer, list | tuple) and len(fewer) == len(more):
        return [_growing(*pair, samples) for pair in zip(fewer, more, strict=True)]
    if not isinstance(fewer, torch.Tensor | np.ndarray | list | tuple):
        if fewer is None or (isinstance(fewer, str | int | float) and fewer == more):
            return None
        raise _Uncuttable
    before, after = _shape(fewer), _shape(more)
    if len(before) != len(after):
        raise _Uncuttable
    changes = [dim for dim in range(len(before)) if before[dim] != after[dim]]
    if not changes and (fewer == more).all():
        return None
    if len(changes) != 1 or (before[changes[0]], after[changes[0]]) != (samples, samples + 1):
        raise _Uncuttable
    return changes[0]


def _readings_of_array(shape: tuple[int, ...], batch_dim: int) -> dict[int, Dims] | None:
    if not shape:
        return None
    found = {shape[batch_dim]: batch_dim} if batch_dim < len(shape) else {}
    found.setdefault(shape[0], 0)  # The labels of a time-first batch have no dimension of time.
    return found


def _in_common(by_key: dict[Any, dict[int, Dims] | None]) -> dict[int, Dims] | None:
    """The readings that all of a container's fields allow."""
    if not (counted := [found for found in by_key.values() if found is not None]):
        return None
    lengths = [samples for samples in counted[0] if all(samples in found for found in counted)]
    return {samples: {key: found and found[samples] for key, found in by_key.items()} for samples in lengths}


def _may_be_samples(items: list[Any]) -> bool:
    """A pair is taken for inputs and targets, or for two views."""
    return len(items) > 2 and _are_alike(items)


def _are_alike(items: list[Any]) -> bool:
    """As samples are, apart from their lengths."""
    return len({repr([(tensor.dtype, tensor.shape[1:]) for tensor in tensors_in(item)]) for item in items}) == 1


def _shape(field: Any) -> tuple[int, ...]:
    if isinstance(field, list | tuple):
        return (len(field),)
    return tuple(field.shape) if isinstance(field, torch.Tensor | np.ndarray) else ()

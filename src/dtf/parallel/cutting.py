"""Cutting a collated batch into the ranks' parts, along the dimension that holds its samples."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from dtf.comm import generators
from dtf.comm.batches import count_samples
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


def measure(batch: Any, batch_dim: int) -> tuple[int, Dims]:
    """The length and `Dims` of a ready-made batch. If its fields differ in length, there are no `Dims`."""
    lengths: list[int] = []

    def visit(field: Any, is_outermost: bool) -> Dims:
        if isinstance(field, Mapping):
            return {key: visit(item, False) for key, item in field.items()}
        if isinstance(field, list | tuple) and _holds_fields(field, is_outermost):
            return [visit(item, False) for item in field]
        if shape := _shape(field):
            dim = batch_dim if batch_dim < len(shape) else 0
            # Such as the labels beside a batch of (time, samples, features).
            dim = 0 if lengths and shape[dim] != lengths[0] else dim
            lengths.append(shape[dim])
            return dim
        return None

    dims = visit(batch, True)
    if (samples := lengths[0] if lengths else count_samples(batch)) is None:
        raise UsageError(f"model.shard cannot count the samples in a {type(batch).__name__}. Yield batches.")
    return samples, dims if len(set(lengths)) == 1 else None


def cut(batch: Any, dims: Dims, samples: int, part: range) -> Any:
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
    changes = [
        (dim, pair) for dim, pair in enumerate(zip(_shape(fewer), _shape(more), strict=True)) if len(set(pair)) > 1
    ]
    if not changes and (fewer == more).all():
        return None
    if len(changes) != 1 or changes[0][1] != (samples, samples + 1):
        raise _Uncuttable
    return changes[0][0]


def _holds_fields(items: Any, is_outermost: bool) -> bool:
    """Rather than one entry for each sample. Only the outermost list does, and any tuple, if it has arrays or dicts."""
    has_arrays = any(isinstance(item, torch.Tensor | np.ndarray | Mapping | list | tuple) for item in items)
    return has_arrays and (is_outermost or isinstance(items, tuple))


def _shape(field: Any) -> tuple[int, ...]:
    if isinstance(field, list | tuple):
        return (len(field),)
    return tuple(field.shape) if isinstance(field, torch.Tensor | np.ndarray) else ()

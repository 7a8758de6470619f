"""A few numbers that tell one map-style data set from another of the same length.

Machines may decode or normalise a sample slightly differently, so real values are compared with a tolerance.
"""

import math
import os
import random
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import cache
from itertools import islice
from typing import Any

import numpy as np

from dtf.rundir import short_digest
from dtf.seeds import derive, preserve_host_rng, seed_host_rng

#: For each sample, each field's digest, or two projections of its values and their tolerance.
Fingerprint = list[dict[str, Any]]

_SAMPLES, MOST_FIELDS, _VALUES = 16, 8, 1 << 16
#: Further samples are taken for as long as they come quickly. Two fingerprints compare in those that both have.
_MOST_SAMPLES, _BUDGET_S = 128, 0.25
#: Of a data set that is nothing but tensors in memory.
_MOST_ROWS, _MOST_VALUES = 1 << 16, 1 << 22
#: Of a field's spread, as between two JPEG decoders, and of its size, as between two kinds of CPU.
_SPREAD_TOLERANCE, _SIZE_TOLERANCE = 1e-2, 1e-5


def take_fingerprint(
    dataset: Any,
    seed: Callable[[int], None] = seed_host_rng,
    transform: Callable[[Any], Any] | None = None,
    most: int = _MOST_SAMPLES,
) -> Fingerprint:
    """Summarises samples from all over the data set, and leaves the data set and the generators as they were.

    `seed` seeds the global generators. Each sample is loaded twice, and a field that differs is left out as random.
    """

    def load(index: int) -> dict[str, Any]:
        seed(derive("fingerprint", index))
        sample = transform(dataset[index]) if transform else dataset[index]
        return dict(islice(summarised_fields(sample, ""), MOST_FIELDS))

    pairs: list[tuple[dict[str, Any], dict[str, Any]]] = []
    parts, deadline = Fingerprint(), time.monotonic() + _BUDGET_S
    # Training will report an error, if it ever needs that sample.
    with preserve_host_rng(), ExitStack() as restoring, suppress(Exception):
        for holder in _attribute_tree([dataset, getattr(transform, "__self__", None)], depth=5):
            _preserve_generator(holder, restoring)
        _set_first_epoch(dataset, restoring)
        parts = [] if transform else _summarise_rows(dataset)
        for index in _sample_indices(len(dataset))[: len(parts) or most]:
            if len(pairs) >= _SAMPLES and time.monotonic() > deadline:
                break
            pairs.append((load(index), load(index)))
    unstable = {name for first, second in pairs for name in first if first[name] != second.get(name)}
    samples = [{name: value for name, value in first.items() if name not in unstable} for first, _ in pairs]
    for sample, part in zip(samples, parts, strict=False):
        sample.update(part)
    return samples


def is_other_data(was: Fingerprint, now: Fingerprint) -> bool:
    """Whether two fingerprints are of different data.

    One differing sample among several does not count, as a rare augmentation can have hit both of its loads.
    """
    differing = [
        old
        for old, new in zip(was, now, strict=False)
        if any(are_different(old[name], new[name]) for name in old.keys() & new)
    ]
    return len(differing) > (0 if len(now) == 1 else 1)


def are_different(was: Any, now: Any) -> bool:
    """Whether two summaries of a field differ by more than their tolerances."""
    if isinstance(was, str) or isinstance(now, str):
        return bool(was != now)
    return bool(max(abs(was[0] - now[0]), abs(was[1] - now[1])) > was[2] + now[2])


def summarised_fields(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """The path and the summary of each field in a sample, which may be nested."""
    if isinstance(value, str):  # A file's path changes when the project moves.
        yield name, short_digest((os.path.split(value)[1] if value.startswith("/") else value).encode(errors="replace"))
    elif isinstance(value, bytes):
        yield name, short_digest(value)
    elif isinstance(value, Mapping):
        for key in sorted(value, key=str):
            yield from summarised_fields(value[key], f"{name}/{key}")
    elif isinstance(value, list | tuple) and not all(isinstance(item, int | float) for item in value):
        for place, item in enumerate(value):
            yield from summarised_fields(item, f"{name}/{place}")
    elif hasattr(value, "detach"):
        tensor = value.detach().cpu()
        yield name, _summary((tensor.double() if tensor.is_floating_point() else tensor).numpy())
    elif isinstance(value, int | float | list | tuple) or hasattr(value, "__array__"):
        if (array := np.asarray(value)).dtype.kind in "biufc":
            yield name, _summary(array)
    elif hasattr(value, "__array_interface__"):  # An image of PIL's.
        yield name, _summary(np.asarray(value))
    elif hasattr(value, "__dataclass_fields__"):
        yield from summarised_fields({key: getattr(value, key) for key in value.__dataclass_fields__}, name)


def _summary(array: Any) -> Any:
    """A digest of integers; for real values and images, two random projections and their tolerance."""
    values = array.reshape(-1)[:: array.size // _VALUES + 1]
    is_image = array.dtype == np.uint8 and array.ndim > 1
    if not values.size or (array.dtype.kind in "biu" and not is_image):
        return short_digest(values.astype("<i8").tobytes())
    values = np.nan_to_num((values.real + values.imag).astype(np.float64), posinf=0, neginf=0).clip(-1e100, 1e100)
    weights = _weights()[: 2 * values.size].reshape(2, -1)
    spread, size = np.linalg.norm(values - values.mean()), np.linalg.norm(values)
    return [*(weights * values).sum(axis=1).tolist(), float(_SPREAD_TOLERANCE * spread + _SIZE_TOLERANCE * size)]


@cache
def _weights() -> Any:
    return np.random.RandomState(0).uniform(-1, 1, 2 * _VALUES)


def _sample_indices(length: int) -> list[int]:
    """The samples to summarise. Each group of 16 is spread over the whole data set."""
    spread = (derive("fingerprint", n) % length + n % _SAMPLES * length for n in range(_MOST_SAMPLES))
    return list(dict.fromkeys(place // _SAMPLES for place in spread))


def _summarise_rows(dataset: Any) -> Fingerprint:
    """For tensors in memory: their rows in 16 parts, so that a label that another CPU rounds differently may pass."""
    rows = np.arange(0, len(dataset), len(dataset) // _MOST_ROWS + 1)
    while _is_torch_type(dataset, "Subset"):
        rows, dataset = np.array([int(dataset.indices[row]) for row in rows.tolist()]), dataset.dataset
    if _is_torch_type(dataset, "TensorDataset"):
        tensors = dataset.tensors[:MOST_FIELDS]
    else:
        tensors = [dataset] if _is_torch_type(dataset, "Tensor") or type(dataset) is np.ndarray else []
    parts: Fingerprint = [{} for _ in rows[:_SAMPLES]] if tensors else []
    for number, tensor in enumerate(tensors):
        taken = rows[:: len(rows) * math.prod(tensor.shape[1:]) // _MOST_VALUES + 1]
        for first, part in enumerate(parts):
            part.update(summarised_fields(tensor[taken[first::_SAMPLES].copy()], f"rows/{number}"))
    return parts


def _is_torch_type(value: Any, kind: str) -> bool:
    return type(value).__name__ == kind and type(value).__module__.partition(".")[0] == "torch"


def _attribute_tree(holder: Any, depth: int) -> Iterator[Any]:
    """The object, its attributes, theirs, and so on."""
    yield holder
    inner = holder if isinstance(holder, list | tuple) else getattr(holder, "__dict__", {}).values()
    for part in islice(inner, 32 if depth else 0):
        yield from _attribute_tree(part, depth - 1)


def _preserve_generator(holder: Any, restoring: ExitStack) -> None:
    """A data set or its transforms may draw from generators of their own, which training must find as they were."""
    if isinstance(holder, np.random.Generator):
        restoring.callback(setattr, holder.bit_generator, "state", holder.bit_generator.state)
    elif type(holder) is random.Random:
        restoring.callback(holder.setstate, holder.getstate())
    elif type(holder).__name__ in ("Generator", "RandomState") and hasattr(holder, "set_state"):
        restoring.callback(holder.set_state, holder.get_state())


def _set_first_epoch(dataset: Any, restoring: ExitStack) -> None:
    """Call `set_epoch(0)`, and have `restoring` undo what that does to the data set and to those inside it."""
    if not hasattr(dataset, "set_epoch"):
        return
    holders = [part for part in _attribute_tree(dataset, depth=3) if hasattr(type(part), "set_epoch")] or [dataset]
    before = [(vars(holder), dict(vars(holder))) for holder in holders if hasattr(holder, "__dict__")]
    for _, attributes in before:
        for value in attributes.values():
            _preserve_contents(value, len(dataset), restoring)
    dataset.set_epoch(0)
    for live, attributes in before:
        for key, value in live.items():
            if key not in attributes:
                restoring.callback(live.pop, key, None)
            elif value is not attributes[key]:
                restoring.callback(live.__setitem__, key, attributes[key])


def _preserve_contents(value: Any, length: int, restoring: ExitStack) -> None:
    """`set_epoch` may shuffle an order in place, or write the epoch to memory that workers share."""
    is_tensor = _is_torch_type(value, "Tensor") and not value.requires_grad
    if is_tensor or (type(value) is np.ndarray and value.flags.writeable):
        if value.ndim < 2 and math.prod(value.shape) <= min(length, _MOST_VALUES):
            restoring.callback(_put_back, value, value.clone() if is_tensor else value.copy())
    elif type(value) is list and len(value) == length:
        restoring.callback(value.__setitem__, slice(None), list(value))
    elif type(value).__module__.startswith("multiprocessing") and hasattr(value, "value"):
        restoring.callback(setattr, value, "value", value.value)


def _put_back(array: Any, values: Any) -> None:
    if (array != values).any():
        array[...] = values

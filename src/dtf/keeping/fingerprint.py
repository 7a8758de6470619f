"""A few numbers that tell one map-style data set from another of the same length.

Machines may decode or normalise a sample slightly differently, so real values are compared with a tolerance.
"""

import hashlib
import os
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from itertools import islice
from typing import Any

import numpy as np

from dtf.sampling.seeds import derive, kept_host, seed_host

#: For each sample, each field's digest, or two projections of its values and their tolerance.
Fingerprint = list[dict[str, Any]]

_SAMPLES, _FIELDS, _VALUES = 16, 8, 1 << 16
#: Of a field's spread, as between two JPEG decoders, and of its size, as between two kinds of CPU.
_SPREAD_TOLERANCE, _SIZE_TOLERANCE = 1e-2, 1e-5


def take_fingerprint(dataset: Any, seed: Callable[[int], None] = seed_host) -> Fingerprint:
    """`seed` seeds the global generators. A field that is random in spite of that is left out."""
    length = len(dataset)
    indices = sorted({(derive("fingerprint", part) % length + part * length) // _SAMPLES for part in range(_SAMPLES)})

    def load(index: int) -> dict[str, Any]:
        seed(derive("fingerprint", index))
        return dict(islice(_fields(dataset[index], ""), _FIELDS))

    with kept_host(), ExitStack() as restoring:
        _keep_own_generators(dataset, restoring, depth=4)
        try:
            if hasattr(dataset, "set_epoch"):
                dataset.set_epoch(0)
            pairs = [(load(index), load(index)) for index in indices]
        except Exception:  # Training will report it, if it ever needs that sample.
            return []
    unstable = {name for first, second in pairs for name in first if first[name] != second.get(name)}
    return [{name: value for name, value in first.items() if name not in unstable} for first, _ in pairs]


def is_other_data(was: Fingerprint, now: Fingerprint) -> bool:
    """One differing sample does not count, as a rare augmentation can have hit both of its loads."""
    differing = [
        old
        for old, new in zip(was, now, strict=False)
        if any(_differ(old[name], new[name]) for name in old.keys() & new)
    ]
    return len(differing) > min(len(now) - 1, 1) >= 0


def _differ(was: Any, now: Any) -> bool:
    if isinstance(was, str) or isinstance(now, str):
        return bool(was != now)
    return bool(max(abs(was[0] - now[0]), abs(was[1] - now[1])) > was[2] + now[2])


def _fields(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, str):  # A file's path changes when the project moves.
        yield name, _digest((os.path.split(value)[1] if value.startswith("/") else value).encode(errors="replace"))
    elif isinstance(value, bytes):
        yield name, _digest(value)
    elif isinstance(value, Mapping):
        for key in sorted(value, key=str):
            yield from _fields(value[key], f"{name}/{key}")
    elif isinstance(value, list | tuple) and not all(isinstance(item, int | float) for item in value):
        for place, item in enumerate(value):
            yield from _fields(item, f"{name}/{place}")
    elif hasattr(value, "detach"):
        tensor = value.detach().cpu()
        yield name, _summary((tensor.double() if tensor.is_floating_point() else tensor).numpy())
    elif isinstance(value, int | float | list | tuple) or hasattr(value, "__array__"):
        yield from [(name, _summary(array))] if (array := np.asarray(value)).dtype.kind in "biufc" else []
    elif hasattr(value, "__array_interface__"):  # An image of PIL's.
        yield name, _summary(np.asarray(value))
    elif hasattr(value, "__dataclass_fields__"):
        yield from _fields({key: getattr(value, key) for key in value.__dataclass_fields__}, name)


def _summary(array: Any) -> Any:
    values = array.reshape(-1)[:: array.size // _VALUES + 1]
    is_image = array.dtype == np.uint8 and array.ndim > 1
    if not values.size or (array.dtype.kind in "biu" and not is_image):
        return _digest(values.astype("<i8").tobytes())
    values = np.nan_to_num((values.real + values.imag).astype(np.float64), posinf=0, neginf=0).clip(-1e100, 1e100)
    weights = np.random.RandomState(0).uniform(-1, 1, (2, values.size))
    spread, size = np.linalg.norm(values - values.mean()), np.linalg.norm(values)
    return [*(weights * values).sum(axis=1).tolist(), float(_SPREAD_TOLERANCE * spread + _SIZE_TOLERANCE * size)]


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:8]


def _keep_own_generators(holder: Any, restoring: ExitStack, depth: int) -> None:
    """A data set or its transforms may draw from generators of their own, which training must find as they were."""
    if isinstance(holder, np.random.Generator):
        restoring.callback(setattr, holder.bit_generator, "state", holder.bit_generator.state)
    elif type(holder) is random.Random:
        restoring.callback(holder.setstate, holder.getstate())
    elif type(holder).__name__ in ("Generator", "RandomState") and hasattr(holder, "set_state"):
        restoring.callback(holder.set_state, holder.get_state())
    elif depth:
        parts = holder if isinstance(holder, list | tuple) else getattr(holder, "__dict__", {}).values()
        for part in islice(parts, 32):
            _keep_own_generators(part, restoring, depth - 1)

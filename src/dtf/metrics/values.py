"""Logged values on their way from a device to JSON, without making the host wait."""

import math
import numbers
import sys
from typing import Any

from dtf.errors import UsageError

#: A name, a value, and the weight of that value in the step's mean.
Entry = tuple[str, Any, Any]


class Pending:
    """A value that is still on its way from a device."""

    def is_ready(self) -> bool:
        """Whether `result` would return without waiting."""
        raise NotImplementedError

    def result(self) -> Any:
        """The value as JSON, waiting for the device if need be."""
        raise NotImplementedError


def capture(value: Any) -> Any:
    """`value` as it is now, safe from later changes in place. One on a GPU is copied in the background."""
    if type(value) in (float, int):
        return value
    if hasattr(value, "copy_to_host_async"):
        return _JaxCopy(value)
    device_type = getattr(getattr(value, "device", None), "type", None)
    if device_type in ("cuda", "xpu"):
        return _TorchCopy(value)
    return math.nan if device_type == "meta" else _plain(value)


def ready(entries: list[Entry]) -> bool:
    """Whether `resolve` would return without waiting."""
    return all(item.is_ready() for entry in entries for item in entry if isinstance(item, Pending))


def resolve(entries: list[Entry]) -> list[Entry]:
    """Captured entries as JSON, waiting for the device if they are not `ready`."""
    return [(name, _result_of(value), _result_of(weight)) for name, value, weight in entries]


class _TorchCopy(Pending):
    """A tensor that is being copied from a GPU."""

    def __init__(self, tensor: Any) -> None:
        torch = sys.modules["torch"]
        self._tensor = tensor.detach().to("cpu", non_blocking=True)
        self._done = torch.accelerator.current_stream(tensor.device).record_event()

    def is_ready(self) -> bool:
        return bool(self._done.query())

    def result(self) -> Any:
        self._done.synchronize()
        return _plain(self._tensor)


class _JaxCopy(Pending):
    """A JAX array that is being copied to the host."""

    def __init__(self, array: Any) -> None:
        if not (array.is_fully_replicated or array.is_fully_addressable):
            raise UsageError("An array that is spread over processes cannot be logged. Log its mean.")
        self._array = array
        array.copy_to_host_async()

    def is_ready(self) -> bool:
        return bool(self._array.is_ready())

    def result(self) -> Any:
        return _plain(self._array)


def _result_of(value: Any) -> Any:
    return value.result() if isinstance(value, Pending) else value


def _plain(value: Any) -> Any:
    """The value as JSON. An array of one element becomes a number."""
    if hasattr(value, "tolist"):
        value = value.tolist()
        while isinstance(value, list) and len(value) == 1:
            value = value[0]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    return str(value)


def average(entries: list[Entry]) -> dict[str, Any]:
    """The weighted mean of each name's numbers; for anything else, the first value. NaN becomes None."""
    found = {name: _finite(value) if weight else None for name, value, weight in entries}
    if len(found) == len(entries):
        return found
    return {name: _finite(value) for name, value, _ in pool(entries)}


def pool(entries: list[Entry]) -> list[Entry]:
    """One entry for each name, which can stand for all of that name's in an `average`."""
    by_name: dict[str, list[tuple[Any, float]]] = {}
    for name, value, weight in entries:
        values = by_name.setdefault(name, [])
        if weight:
            values.append((value, weight))
    return [(name, _mean(values), sum(weight for _, weight in values)) for name, values in by_name.items()]


def rounded(number: float) -> float:
    """The number with six significant digits."""
    return float(f"{number:.6g}")


def _mean(values: list[tuple[Any, float]]) -> Any:
    if not values:
        return None
    first = values[0][0]
    if all(value == first for value, _ in values) or not all(isinstance(v, int | float) for v, _ in values):
        return first
    return sum(value * weight for value, weight in values) / sum(weight for _, weight in values)


def _finite(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, list):
        return [_finite(item) for item in value]
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return value

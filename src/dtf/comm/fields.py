"""Samples and batches in the plain containers that `rpc.serialization` takes, for sending them to another rank."""

import dataclasses
import sys
from collections import UserDict
from contextlib import suppress
from datetime import date, datetime, time, timedelta, timezone
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import torch

from dtf.errors import DtfError

_PLAIN_TYPES = {type(None), bool, int, float, str, bytes, type(Path())}
_TIME_TYPES: dict[str, Any] = {kind.__name__: kind for kind in (date, datetime, time, timedelta, timezone, ZoneInfo)}


def as_fields(value: Any) -> Any:
    """`value` in plain containers. A dataclass, named tuple or UserDict becomes its class's name and its fields."""
    kind = type(value)
    if kind in _PLAIN_TYPES:
        return value
    if (arguments := _time_arguments(value)) is not None:
        return {"$time": kind.__name__, "arguments": as_fields(arguments), "fold": getattr(value, "fold", 0)}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "Mm":
        return {"$numpy time": value.dtype.str, "ticks": value.astype(np.int64)}
    if _is_batch_encoding(kind):
        # The encodings are what `word_ids` and the like read. The state of one is JSON.
        encodings = value.encodings and [encoding.__getstate__() for encoding in value.encodings]
        return {"$encodings": encodings, "fields": as_fields(value.data)}
    if _is_record(kind):
        return {"$class": [kind.__module__, kind.__qualname__], "fields": as_fields(_fields_of(value))}
    if isinstance(value, dict):
        return {key: as_fields(item) for key, item in value.items()}
    if kind is list and set(map(type, value)) == {int}:  # Token ids, which are far quicker to send as an array.
        with suppress(OverflowError):
            return {"$integers": np.array(value, np.int64)}
    return kind(map(as_fields, value)) if kind in (list, tuple) else value


def from_fields(node: Any) -> Any:
    """The inverse of `as_fields`."""
    if not isinstance(node, dict):
        return type(node)(map(from_fields, node)) if isinstance(node, list | tuple) else node
    if "$integers" in node:
        return node["$integers"].tolist()
    if "$time" in node:
        value = _TIME_TYPES[node["$time"]](*from_fields(node["arguments"]))
        return value.replace(fold=1) if node["fold"] else value
    if "$numpy time" in node:
        return node["ticks"].astype(node["$numpy time"])
    if "$encodings" in node:
        encodings = node["$encodings"] and list(map(_encoding_from, node["$encodings"]))
        return import_module("transformers").BatchEncoding(from_fields(node["fields"]), encodings)
    if "$class" not in node:
        return {key: from_fields(item) for key, item in node.items()}
    (module, name), fields = node["$class"], from_fields(node["fields"])
    if (kind := _find_record_class(module, name)) is None:
        raise DtfError(f"This rank cannot find {name}, the class of a batch. Import it at the top of the script.")
    if issubclass(kind, tuple):
        return tuple.__new__(kind, fields.values())
    record = object.__new__(kind)
    if isinstance(record, UserDict):
        return kind(fields)
    for key, item in fields.items():
        object.__setattr__(record, key, item)
    return record


def unsendable_type(value: Any) -> str | None:
    """The name of a type in `value` that would not arrive on another rank as it is, or None."""
    kind = type(value)
    if kind is dict:
        members = [*value, *value.values()] if set(map(type, value)) <= _PLAIN_TYPES else None
    elif kind in (list, tuple):
        members = value
    elif (arguments := _time_arguments(value)) is not None:
        members = list(arguments)
    elif _is_batch_encoding(kind):
        members = [value.data]
    elif _is_record(kind):
        members = list(_fields_of(value).values()) if _can_be_rebuilt(value) else None
    else:
        members = [] if _is_sendable_leaf(value) else None
    if members is None:
        return kind.__name__
    if set(map(type, members)) <= _PLAIN_TYPES:
        return None
    return next(filter(None, map(unsendable_type, members)), None)


def _is_sendable_leaf(value: Any) -> bool:
    if type(value) is torch.Tensor:
        is_dense = value.layout == torch.strided and not (value.is_nested or value.is_quantized)
        return is_dense and value.is_cpu and not value.requires_grad
    if type(value) in (np.ndarray, np.memmap) or isinstance(value, np.generic):
        return value.dtype.kind in "USMm" or (value.dtype.kind in "biuf" and value.dtype.itemsize <= 8)
    return type(value) in _PLAIN_TYPES


def _time_arguments(value: Any) -> tuple[Any, ...] | None:
    """The arguments from which its class makes a date, time, duration or time zone again; None for any other value."""
    kind = type(value)
    if kind is date:
        return value.year, value.month, value.day
    if kind in (time, datetime):
        day = (value.year, value.month, value.day) if kind is datetime else ()
        return *day, value.hour, value.minute, value.second, value.microsecond, value.tzinfo
    if kind is timedelta:
        return value.days, value.seconds, value.microseconds
    if kind is timezone:
        return tuple(value.__getinitargs__())
    return (value.key,) if kind is ZoneInfo and value.key else None


def _encoding_from(state: bytes) -> Any:
    encoding = import_module("tokenizers").Encoding()
    encoding.__setstate__(state)
    return encoding


def _is_batch_encoding(kind: Any) -> bool:
    return kind is getattr(sys.modules.get("transformers.tokenization_utils_base"), "BatchEncoding", None)


def _is_record(kind: Any) -> bool:
    is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
    return is_named_tuple or dataclasses.is_dataclass(kind) or issubclass(kind, UserDict)


def _fields_of(record: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(record):
        return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    return dict(record) if isinstance(record, UserDict) else dict(record._asdict())


def _can_be_rebuilt(record: Any) -> bool:
    """Whether another rank finds the record's class, and its fields are all that it holds."""
    kind, sent = type(record), {"data"} if isinstance(record, UserDict) else _fields_of(record).keys()
    has_more = any(item is not None for name, item in getattr(record, "__dict__", {}).items() if name not in sent)
    return not has_more and _find_record_class(kind.__module__, kind.__qualname__) is kind


def _find_record_class(module: str, name: str) -> Any:
    """None unless it is in a module that this rank has imported."""
    try:
        kind = attrgetter(name)(sys.modules[module])
    except (KeyError, AttributeError):
        return None
    return kind if isinstance(kind, type) and _is_record(kind) else None

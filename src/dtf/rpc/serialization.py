"""Nested Python state as JSON plus named arrays, so that nothing needs pickle.

JSON's own values stand for themselves. Anything else is an object whose "$" names its kind.
"""

import base64
import importlib
import json
import math
import struct
import sys
from collections import Counter, deque
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from dtf.errors import DtfError, UsageError

_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}
_COMPLEX = "complex:"
_SIZES = struct.Struct("!QQ")


def flatten(value: Any, path: str, arrays: dict[str, Any]) -> Any:
    """`value` as JSON. Its tensors and arrays are added to `arrays`, uncopied, named after their path."""
    torch = sys.modules.get("torch")

    def each(items: Any) -> list[Any]:
        return [flatten(item, f"{path}/{index}", arrays) for index, item in enumerate(items)]

    def array(kind: str) -> dict[str, str]:
        name = path
        while name in arrays:  # The keys 1 and "1" have the same path.
            name += "'"
        arrays[name] = value
        return {"$": kind, "name": name}

    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return array("ndarray")
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcUS":
        kind = "numpy" if isinstance(value, np.ndarray) else "numpy scalar"
        return {"$": kind, "dtype": value.dtype.str, "value": flatten(value.tolist(), path, arrays)}
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else {"$": "float", "value": repr(value)}
    if isinstance(value, list):
        return each(value)
    if isinstance(value, Mapping):
        items = {key: flatten(item, f"{path}/{key}", arrays) for key, item in value.items()}
        if not isinstance(value, Counter) and all(isinstance(key, str) and key != "$" for key in items):
            return items
        kind = "counter" if isinstance(value, Counter) else "dict"
        return {"$": kind, "keys": each(items), "values": list(items.values())}
    for kind, collection in _COLLECTIONS.items():
        if isinstance(value, collection):
            return {"$": kind, "items": each(value)}
    if isinstance(value, deque):
        return {"$": "deque", "items": each(value), "maxlen": value.maxlen}
    if isinstance(value, bytes):
        return {"$": "bytes", "value": base64.b64encode(value).decode()}
    if isinstance(value, PurePath):
        return {"$": "path", "value": str(value)}
    if torch is not None and isinstance(value, torch.Tensor):
        return array("tensor")
    if torch is not None and isinstance(value, torch.dtype | torch.device):
        return {"$": type(value).__name__, "value": str(value).removeprefix("torch.")}
    raise UsageError(
        f"{path} is a {type(value).__name__}, which dtf cannot store or send, as it uses no pickle. "
        "Use tensors, NumPy arrays, numbers, strings and bytes, in dicts, lists, tuples and sets."
    )


def restore(node: Any, arrays: Mapping[str, Any]) -> Any:
    """The inverse of `flatten`."""
    if isinstance(node, list):
        return [restore(item, arrays) for item in node]
    if not isinstance(node, dict):
        return node
    match node.get("$"):
        case None:
            return {key: restore(item, arrays) for key, item in node.items()}
        case "tensor":
            return arrays[node["name"]]
        case "ndarray":
            return np.asarray(arrays[node["name"]])
        case "numpy" | "numpy scalar" as kind:
            value = np.array(restore(node["value"], arrays), dtype=node["dtype"])
            return value if kind == "numpy" else value[()]
        case "float":
            return float(node["value"])
        case "dict" | "counter" as kind:
            items = dict(zip(restore(node["keys"], arrays), restore(node["values"], arrays), strict=True))
            return items if kind == "dict" else Counter(items)
        case "tuple" | "set" | "frozenset" as kind:
            return _COLLECTIONS[kind](restore(node["items"], arrays))
        case "deque":
            return deque(restore(node["items"], arrays), node["maxlen"])
        case "bytes":
            return base64.b64decode(node["value"])
        case "path":
            return Path(node["value"])
        case "device":
            return importlib.import_module("torch").device(node["value"])
        case "dtype":
            torch = importlib.import_module("torch")
            if isinstance(dtype := getattr(torch, node["value"], None), torch.dtype):
                return dtype
    raise DtfError(f"This dtf cannot read the stored value {json.dumps(node)[:80]}. Upgrade dtf.")


def pack(value: Any, name: str) -> bytes:
    """`value` as bytes for another process; errors call it `name`. Tensors arrive on the CPU."""
    import safetensors.numpy

    arrays: dict[str, Any] = {}
    text = json.dumps(flatten(value, name, arrays)).encode()
    plain = {key: array.copy() for key, array in arrays.items() if isinstance(array, np.ndarray)}
    parts = [text, safetensors.numpy.save(plain)]
    if len(plain) < len(arrays):  # There are tensors, so torch is loaded already.
        import safetensors.torch

        tensors = {key: array.detach().cpu().contiguous().clone() for key, array in arrays.items() if key not in plain}
        for key in [key for key, tensor in tensors.items() if tensor.is_complex()]:  # safetensors lacks complex128.
            tensors[_COMPLEX + key] = sys.modules["torch"].view_as_real(tensors.pop(key))
        parts.append(safetensors.torch.save(tensors))
    return b"".join((_SIZES.pack(len(parts[0]), len(parts[1])), *parts))


def unpack(packed: bytes) -> Any:
    """The inverse of `pack`."""
    import safetensors.numpy

    text_bytes, numpy_bytes = _SIZES.unpack_from(packed)
    middle = _SIZES.size + text_bytes
    arrays: dict[str, Any] = safetensors.numpy.load(packed[middle : middle + numpy_bytes])
    if tensors := packed[middle + numpy_bytes :]:
        import safetensors.torch

        arrays |= safetensors.torch.load(tensors)
        for key in [key for key in arrays if key.startswith(_COMPLEX)]:
            arrays[key.removeprefix(_COMPLEX)] = sys.modules["torch"].view_as_complex(arrays.pop(key))
    return restore(json.loads(packed[_SIZES.size : middle]), arrays)

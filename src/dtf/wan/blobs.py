"""Nested values with tensors as one blob, which a reader need not trust, and whose tensors it need not copy.

Eight bytes give the length of a JSON header: {"version", "value", "tensors": [[name, dtype, shape], ...]}. The tensors'
bytes follow in that order, each at a multiple of 64.
"""

import json
import math
from typing import Any

import numpy as np
import torch

from dtf.comm.batches import raw_bytes
from dtf.errors import DtfError
from dtf.rpc import serialization

VERSION = 1
_ALIGNMENT = 64


class BadBlob(DtfError):
    """A blob that cannot be unpacked. Its text completes "The blob ..."."""


def pack(value: Any) -> bytearray:
    """`value`, which may hold whatever `serialization.flatten` takes, as a blob."""
    arrays: dict[str, Any] = {}
    outline = serialization.flatten(value, "value", arrays)
    tensors = {name: torch.from_numpy(a.copy()) if isinstance(a, np.ndarray) else a for name, a in arrays.items()}
    listing = [[name, serialization.flatten(t.dtype, name, {}), list(t.shape)] for name, t in tensors.items()]
    header = json.dumps({"version": VERSION, "value": outline, "tensors": listing}, separators=(",", ":")).encode()
    parts: list[Any] = [len(header).to_bytes(8, "little"), header]
    end = 8 + len(header)
    for tensor in filter(torch.numel, tensors.values()):
        parts += [bytes(-end % _ALIGNMENT), raw_bytes(tensor).data]
        end += -end % _ALIGNMENT + tensor.nbytes
    return bytearray().join(parts)


def unpack(blob: bytes | bytearray) -> Any:
    """The value in a blob. Its tensors are on the CPU, and may share the blob's memory."""
    blob = blob if isinstance(blob, bytearray) else bytearray(blob)
    try:
        end = 8 + int.from_bytes(blob[:8], "little")
        header, tensors = json.loads(blob[8:end]), {}
        if header["version"] != VERSION:
            raise BadBlob("is of another version of dtf")
        for name, kind, shape in header["tensors"]:
            dtype, count = serialization.restore(kind, {}), math.prod(shape)
            if not count:
                tensors[name] = torch.empty(shape, dtype=dtype, device="cpu")
                continue
            start = end + -end % _ALIGNMENT
            if not start < (end := start + count * dtype.itemsize) <= len(blob):
                raise BadBlob("has the wrong size")
            tensors[name] = torch.frombuffer(blob, dtype=dtype, count=count, offset=start).view(shape)
        if end != len(blob):
            raise BadBlob("has the wrong size")
        return serialization.restore(header["value"], tensors)
    except BadBlob:
        raise
    except Exception:
        raise BadBlob("cannot be read") from None

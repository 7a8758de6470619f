"""Finds NaN and infinities in safetensors files, without torch."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from dtf.checkpoint.format import tensors

NAN, INFINITY, MINUS_INFINITY = "NaN", "infinity", "minus infinity"
#: By a tensor's name, which of those three it holds. Finite tensors are left out.
NonFinite = dict[str, list[str]]
#: In a checkpoint's state, the NonFinite that its run began with. It has been checked to hold no other.
EXPECTED = "not finite"

_SINGLE, _DOUBLE = np.uint32(0xFF << 23), np.uint64(0x7FF << 52)
#: The bits of infinity in each type. Without its sign, a finite number is below them and a NaN above.
_INFINITY_BITS: dict[str, np.unsignedinteger] = {
    "F8_E5M2": np.uint8(0x7C),
    "F16": np.uint16(0x7C00),
    "BF16": np.uint16(0x7F80),
    "F32": _SINGLE,
    "C64": _SINGLE,
    "F64": _DOUBLE,
    "C128": _DOUBLE,
}


def scan(files: Iterable[Path]) -> NonFinite:
    """The tensors of these files that are not finite."""
    stored = {name: tensor for file in files for name, tensor in tensors.listing(file).items()}
    return {name: kinds for name, tensor in stored.items() if (kinds := kinds_in(tensor.header.dtype, tensor.pieces()))}


def union(parts: Iterable[NonFinite]) -> NonFinite:
    """The findings of several ranks as one."""
    joined: NonFinite = {}
    for part in parts:
        joined |= {name: sorted({*kinds, *joined.get(name, ())}) for name, kinds in part.items()}
    return joined


def infinities(found: NonFinite) -> NonFinite:
    """Those findings that are not NaN."""
    return {name: kinds for name in found if (kinds := [kind for kind in found[name] if kind != NAN])}


def first_new(found: NonFinite, expected: NonFinite) -> str | None:
    """Such as "0.weight holds NaN", for the first of `found` that is not `expected`; None if there is none."""
    new = (f"{name} holds {kind}" for name in found for kind in found[name] if kind not in expected.get(name, ()))
    return next(new, None)


def kinds_in(dtype: str, pieces: Iterable[bytes | memoryview]) -> list[str]:
    """Which of NaN and the two infinities occur in these bytes of a tensor."""
    if (infinity := _INFINITY_BITS.get(dtype)) is None:
        return []
    sign = infinity.dtype.type(1 << (8 * infinity.itemsize - 1))
    kinds = set()
    for piece in pieces:
        bits = np.frombuffer(piece, infinity.dtype)
        if (largest := (bits & ~sign).max()) >= infinity:
            holds = {NAN: largest > infinity, INFINITY: infinity in bits, MINUS_INFINITY: infinity | sign in bits}
            kinds |= {kind for kind in holds if holds[kind]}
    return sorted(kinds)

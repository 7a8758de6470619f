"""A pytree's arrays as the tensors of safetensors files."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from dtf.checkpoint.format import tensors
from dtf.checkpoint.format.tensors import TensorHeader
from dtf.cluster.hosts import list_some
from dtf.errors import UsageError
from dtf.jax.leaves import place, plain

DTYPES: dict[str, Any] = {
    **{f"{name[0].upper()}{bits}": f"{name}{bits}" for name in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": jnp.bfloat16,
    "BOOL": bool,
    "C64": "complex64",
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E5M2": jnp.float8_e5m2,
}
_NAMES = {np.dtype(dtype): name for name, dtype in DTYPES.items()}


def describe(leaves: Mapping[str, Any]) -> dict[str, TensorHeader]:
    """The arrays' safetensors headers, in the order in which they are to be written."""
    found = {}
    for name, leaf in zip(leaves, map(plain, leaves.values()), strict=True):
        if leaf.dtype not in _NAMES:
            raise UsageError(f"safetensors cannot hold {name}, of {leaf.dtype}. Convert it, or leave it out.")
        found[name] = TensorHeader(_NAMES[leaf.dtype], leaf.shape, math.prod(leaf.shape) * leaf.dtype.itemsize)
    return tensors.in_file_order(found)


def require_same_names(wanted: Iterable[str], stored: Iterable[str], source: object) -> None:
    """Refuse a file whose arrays have other names than the pytree's."""
    for problem, names in (("lacks", {*wanted} - {*stored}), ("also has", {*stored} - {*wanted})):
        if names:
            raise UsageError(f"{source} {problem} {list_some(sorted(names))}. Give the pytree that it was saved from.")


def like(template: Any, host: NDArray[Any], name: str, source: object) -> Any:
    """The array `host`, laid out on the devices as `template` is."""
    if host.shape != (wanted := plain(template).shape):
        raise UsageError(
            f"{name} has the shape {host.shape} in {source}, but {wanted} here. Give the pytree that it was saved from."
        )
    return place(host, template.sharding, template) if isinstance(template, jax.Array) else host.copy()

"""Pytrees into and out of safetensors files. Only one process touches the disk."""

import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from numpy.typing import NDArray

from dtf.checkpoint.format import tensors
from dtf.checkpoint.format.replacing import replacing
from dtf.checkpoint.format.tensors import TensorHeader
from dtf.cluster.hosts import list_some
from dtf.errors import DtfError, UsageError
from dtf.files import cannot_write
from dtf.jax.leaves import as_bytes, is_array, named, place, plain, whole
from dtf.jax.world import init
from dtf.rpc import control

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


def gather(leaves: Mapping[str, Any], names: Iterable[str], *, is_wanted: bool) -> dict[str, NDArray[Any]]:
    """Host copies of the arrays where `is_wanted`, gathered one at a time. Every process must call it."""
    arrays = {}
    for name in names:
        array = whole(leaves[name])
        if is_wanted:
            arrays[name] = np.array(array)
    return arrays


class Reader(tensors.Reader):
    """Reads arrays by name from safetensors files that one process has opened."""

    def fetch(self, name: str, header: TensorHeader) -> NDArray[Any]:
        """One array, on every process, from the first."""
        data = control.current().bytes_from_rank_0(
            "the loading of arrays", lambda: b"".join(self._stored[name].pieces())
        )
        return np.frombuffer(data, DTYPES[header.dtype]).reshape(header.shape)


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


def save(tree: Any, path: str | os.PathLike[str]) -> None:
    """The arrays of `tree` as plain safetensors, named by their paths. Call it on every process."""
    leaves, is_first = {name: leaf for name, leaf in named(tree).items() if is_array(leaf)}, init().rank == 0
    described = describe(leaves)
    arrays = gather(leaves, described, is_wanted=is_first)

    def write() -> None:
        try:
            with replacing(Path(path)) as new:
                tensors.write(new, described, map(as_bytes, arrays.values()), {"format": "np", "dtf_version": "1"})
        except OSError as error:
            raise cannot_write(path, error) from None

    control.current().run_on_rank_0("the saving of arrays", write)


def load(template: Any, path: str | os.PathLike[str]) -> Any:
    """`template` with the arrays of that file, in their own types and its layout. Call it on every process."""
    init()
    reader, leaves = Reader(), named(template)

    def look() -> dict[str, TensorHeader]:
        try:
            reader.add(Path(path))
        except (OSError, safetensors.SafetensorError) as error:
            raise DtfError(f"Cannot read {path}: {error}. Name a file that dtf.jax.save wrote.") from None
        return reader.headers

    headers = tensors.headers_from(control.current().run_on_rank_0("the loading of arrays", look))
    require_same_names([name for name, leaf in leaves.items() if is_array(leaf)], headers, path)
    for name, header in headers.items():
        leaves[name] = like(leaves[name], reader.fetch(name, header), name, path)
    return jax.tree.unflatten(jax.tree.structure(template), leaves.values())

"""Pytrees into and out of safetensors files. Only one process touches the disk."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from numpy.typing import NDArray

from dtf.cluster.hosts import list_some
from dtf.errors import DtfError, UsageError
from dtf.jax.leaves import as_bytes, is_array, named, place, plain, whole
from dtf.jax.world import init
from dtf.link import control
from dtf.store import tensors
from dtf.store.files import cannot_write
from dtf.store.tensors import Description

_DTYPES: dict[str, Any] = {
    **{f"{name[0].upper()}{bits}": f"{name}{bits}" for name in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": jnp.bfloat16,
    "BOOL": bool,
    "C64": "complex64",
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E5M2": jnp.float8_e5m2,
}
_NAMES = {np.dtype(dtype): name for name, dtype in _DTYPES.items()}


def describe(leaves: Mapping[str, Any]) -> dict[str, Description]:
    found = {}
    for name, leaf in zip(leaves, map(plain, leaves.values()), strict=True):
        if leaf.dtype not in _NAMES:
            raise UsageError(f"safetensors cannot hold {name}, of {leaf.dtype}. Convert it, or leave it out.")
        found[name] = Description(_NAMES[leaf.dtype], leaf.shape, math.prod(leaf.shape) * leaf.dtype.itemsize)
    return tensors.in_file_order(found)


def gather(leaves: Mapping[str, Any], names: Iterable[str], *, is_wanted: bool) -> Iterator[NDArray[Any]]:
    """Copies on the host, one array at a time. Every process must run through it."""
    for name in names:
        if (array := whole(leaves[name])) is not None and is_wanted:
            yield np.array(array)


class Reader:
    def __init__(self) -> None:
        self._stored: dict[str, tensors.Stored] = {}

    def add(self, path: Path) -> None:
        self._stored |= tensors.listing(path)

    def listing(self) -> list[Any]:
        return [[name, it.description.dtype, it.description.shape] for name, it in self._stored.items()]

    def fetch(self, name: str, dtype: str, shape: Sequence[int], holder: int = 0) -> NDArray[Any]:
        """On every process, from the one whose reader has it."""
        job = control.current()
        data = b"".join(self._stored[name].pieces()) if job.rank == holder else b""
        data = job.trade("the loading of arrays", None, data, lambda _, sent: (None, sent[holder]))[1]
        return np.frombuffer(data, _DTYPES[dtype]).reshape(shape)


def require_same_names(wanted: Iterable[str], stored: Iterable[str], source: object) -> None:
    for problem, names in (("lacks", {*wanted} - {*stored}), ("also has", {*stored} - {*wanted})):
        if names:
            raise UsageError(f"{source} {problem} {list_some(sorted(names))}. Give the pytree that it was saved from.")


def like(template: Any, host: NDArray[Any], name: str, source: object) -> Any:
    """`host` where `template` lies."""
    if host.shape != (wanted := plain(template).shape):
        raise UsageError(
            f"{name} has the shape {host.shape} in {source}, but {wanted} here. Give the pytree that it was saved from."
        )
    return place(host, template.sharding, template) if isinstance(template, jax.Array) else host.copy()


def save(tree: Any, path: str | os.PathLike[str]) -> None:
    """The arrays of `tree` as plain safetensors, named by their paths. Call it on every process."""
    leaves, is_first = {name: it for name, it in named(tree).items() if is_array(it)}, init().rank == 0
    described = describe(leaves)
    arrays = list(gather(leaves, described, is_wanted=is_first))

    def write() -> None:
        try:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            tensors.write(Path(path), described, map(as_bytes, arrays), {"format": "np", "dtf_version": "1"})
        except OSError as error:
            raise cannot_write(path, error) from None

    control.current().on_first("the saving of arrays", write)


def load(template: Any, path: str | os.PathLike[str]) -> Any:
    """`template` with the arrays of that file, in their own types and its layout. Call it on every process."""
    init()
    reader, leaves = Reader(), named(template)

    def look() -> list[Any]:
        try:
            with safetensors.safe_open(path, "np"):  # It checks the file's form.
                reader.add(Path(path))
        except (OSError, safetensors.SafetensorError) as error:
            raise DtfError(f"Cannot read {path}: {error}. Name a file that dtf.jax.save wrote.") from None
        return reader.listing()

    listing = control.current().on_first("the loading of arrays", look)
    require_same_names([name for name, it in leaves.items() if is_array(it)], [it[0] for it in listing], path)
    for name, dtype, shape in listing:
        leaves[name] = like(leaves[name], reader.fetch(name, dtype, shape), name, path)
    return jax.tree.unflatten(jax.tree.structure(template), leaves.values())

"""`dtf.jax.save` and `dtf.jax.load`: a pytree's arrays as one plain safetensors file."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
from numpy.typing import NDArray

from dtf.checkpoint.format import tensors
from dtf.checkpoint.format.shard_spec import ShardSpec
from dtf.checkpoint.format.tensors import TensorHeader
from dtf.checkpoint.shares.plan import HeldPiece
from dtf.checkpoint.shares.together import on_all_ranks
from dtf.checkpoint.weights import reading, served, writers
from dtf.checkpoint.weights.output import Output, unchanged
from dtf.errors import DtfError
from dtf.jax import files, shares
from dtf.jax.leaves import as_bytes, is_array, named, place_parts, plain
from dtf.jax.world import init
from dtf.rpc import control

_LOADING = "the loading of arrays"


def save(tree: Any, path: str | os.PathLike[str]) -> None:
    """The arrays of `tree` as plain safetensors, named by their paths. Call it on every process."""
    leaves, is_first = {name: leaf for name, leaf in named(tree).items() if is_array(leaf)}, init().rank == 0
    headers = files.describe(leaves)
    shards = {name: shares.shards_of(plain(leaves[name]), is_first=is_first) for name in headers}
    held = [HeldPiece(name, headers[name], spec, "weights", False) for name in headers for spec in shards[name]]

    def data(name: str, spec: ShardSpec) -> Iterator[Any]:
        yield as_bytes(np.asarray(shards[name][spec]))

    with served.serving(control.current(), held, data) as source:
        metadata = {"format": "np", "dtf_version": "1"}
        writers.write(lambda: Output(Path(path), unchanged(source.headers), metadata), source)


def load(template: Any, path: str | os.PathLike[str]) -> Any:
    """`template` with the arrays of that file, in their own types and its layout. Call it on every process."""
    init()
    job, file, reader, leaves = control.current(), Path(path), reading.Reader(), named(template)

    def look() -> list[Any]:
        try:
            identity = reading.identity([file])
            reader.add(file)
        except (OSError, safetensors.SafetensorError) as error:
            raise DtfError(f"Cannot read {path}: {error}. Name a file that dtf.jax.save wrote.") from None
        return [reader.headers, identity]

    sent, identity = job.run_on_rank_0(_LOADING, look)
    headers = tensors.headers_from(sent)
    files.require_same_names([name for name, leaf in leaves.items() if is_array(leaf)], headers, path)
    is_same = job.rank == 0
    with suppress(DtfError):
        is_same = is_same or look()[1] == identity

    def read_own() -> None:
        for name in headers:
            leaves[name] = _read_own(reader, name, leaves[name], path)
        if reading.identity([file]) != identity:
            raise reading.changed(path)

    if job.gather_and_broadcast(_LOADING, is_same, all):
        on_all_ranks(job, _LOADING, read_own)
    else:
        for name, header in headers.items():
            leaves[name] = files.like(leaves[name], _from_first(reader, name, header), name, path)
    return jax.tree.unflatten(jax.tree.structure(template), leaves.values())


def _read_own(reader: reading.Reader, name: str, template: Any, path: object) -> Any:
    """An array laid out like `template`, of which this process reads only its devices' pieces."""
    header = reader.headers[name]

    def read(spec: ShardSpec) -> NDArray[Any]:
        return np.ndarray(spec.local_shape, files.DTYPES[header.dtype], reader.read_bytes(name, spec).reshape(-1))

    if not shares.is_laid_out(template, header):
        return files.like(template, read(ShardSpec.whole(header.shape)), name, path)
    indices = template.sharding.addressable_devices_indices_map(header.shape).values()
    pieces = {spec: read(spec) for spec in {shares.spec_at(header.shape, index) for index in indices}}
    return place_parts(header.shape, template.sharding, lambda at: pieces[shares.spec_at(header.shape, at)], template)


def _from_first(reader: reading.Reader, name: str, header: TensorHeader) -> NDArray[Any]:
    """One whole array on every process, from the first."""
    whole = ShardSpec.whole(header.shape)
    data = control.current().bytes_from_rank_0(_LOADING, lambda: reader.read_bytes(name, whole).tobytes())
    return np.frombuffer(data, files.DTYPES[header.dtype]).reshape(header.shape)

"""A pytree's arrays as a process's share of a checkpoint, and the pieces that a process loads from one."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from dtf.checkpoint.format.shard_spec import ShardSpec
from dtf.checkpoint.format.tensors import TensorHeader
from dtf.checkpoint.save import Snapshot
from dtf.checkpoint.shares.located import Located
from dtf.checkpoint.shares.plan import Copies, HeldPiece, agree_on_plan
from dtf.checkpoint.shares.volumes import Volumes
from dtf.jax.files import DTYPES
from dtf.jax.leaves import as_bytes, place_parts, plain
from dtf.rpc import control


def take(
    leaves: Mapping[str, Any], headers: Mapping[str, TensorHeader], state: Any, volumes: Volumes, copies: Copies
) -> Snapshot:
    """On all processes together: a copy of this one's share of the arrays in `headers`."""
    job = control.current()
    shards = {name: shards_of(plain(leaves[name]), is_first=job.rank == 0) for name in headers}
    held = [HeldPiece(name, headers[name], spec, "state", True) for name in headers for spec in shards[name]]
    plan = agree_on_plan(job, held, volumes, copies)
    copied = {
        file: [_copy(shards[name], part) for name, part in plan.index.contents(file)] for file in plan.made_by(job.rank)
    }

    def data(file: str) -> Iterator[Any]:
        return map(as_bytes, copied[file])

    return Snapshot(plan, state, data)


def shards_of(array: Any, *, is_first: bool) -> dict[ShardSpec, Any]:
    """An array's distinct pieces on this process. Of one that no other process shares, the first one's counts."""
    if not isinstance(array, jax.Array):
        return {ShardSpec.whole(array.shape): array} if is_first else {}
    if array.is_fully_addressable and not is_first:
        return {}
    return {spec_at(array.shape, shard.index): shard.data for shard in array.addressable_shards}


def spec_at(shape: Sequence[int], index: Any) -> ShardSpec:
    """The piece at a device's index, which is a slice for each dimension."""
    return ShardSpec(tuple(shape), tuple((run.indices(length)[:2],) for run, length in zip(index, shape, strict=True)))


def _copy(shards: Mapping[ShardSpec, Any], part: ShardSpec) -> NDArray[Any]:
    spec = next(spec for spec in shards if spec.overlap(part))
    return np.array(np.asarray(shards[spec])[spec.box_of(part)])


def is_laid_out(template: Any, header: TensorHeader) -> bool:
    """Whether `template` says which devices hold which pieces of a stored array."""
    return isinstance(template, jax.Array) and plain(template).shape == header.shape


def load(files: Located, templates: Mapping[str, Any]) -> dict[str, Any]:
    """On all processes together: a checkpoint's arrays, laid out like their `templates`, or else whole in NumPy."""
    headers, pieces, reads = files.index.headers, dict[tuple[str, ShardSpec], NDArray[Any]](), []
    for name, header in headers.items():
        specs = {ShardSpec.whole(header.shape)}
        if name in templates:
            indices = templates[name].sharding.addressable_devices_indices_map(header.shape).values()
            specs = {spec_at(header.shape, index) for index in indices}
        for spec in specs:
            piece = pieces[name, spec] = np.empty(spec.local_shape, DTYPES[header.dtype])
            if piece.size:
                reads.append((name, spec, piece.reshape(-1).view(np.uint8).reshape(*piece.shape, piece.itemsize)))
    files.read(reads)

    def assemble(name: str, shape: tuple[int, ...]) -> Any:
        if name not in templates:
            return pieces[name, ShardSpec.whole(shape)]
        template = templates[name]
        return place_parts(shape, template.sharding, lambda index: pieces[name, spec_at(shape, index)], template)

    return {name: assemble(name, header.shape) for name, header in headers.items()}

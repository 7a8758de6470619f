"""Torch's state as a rank's share of a checkpoint, and the pieces that a rank loads from one."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch

from dtf.checkpoint.format.shard_spec import ShardSpec
from dtf.checkpoint.save import Snapshot
from dtf.checkpoint.shares.located import Located
from dtf.checkpoint.shares.plan import FROZEN, Copies, HeldPiece, agree_on_plan, unfit_piece
from dtf.checkpoint.shares.volumes import Volumes
from dtf.checkpoint.torch import tensor_file
from dtf.checkpoint.torch.names import Wanted
from dtf.checkpoint.torch.pieces import mark, piece_of, whole_shape
from dtf.checkpoint.torch.staging import StagingBuffers
from dtf.comm import compat, marks
from dtf.comm.batches import raw_bytes
from dtf.comm.world import island
from dtf.errors import DtfError
from dtf.rpc import control, serialization


def take(
    state: dict[str, Any],
    volumes: Volumes,
    copies: Copies,
    *,
    is_split: bool,
    replicas: Collection[int],
    staging: StagingBuffers | None,
) -> Snapshot:
    """On all ranks together: this rank's share of `state`. With `staging` it is a copy, so that training can go on.

    `replicas` are the ids of the tensors that any holder may write. Unless the state `is_split`, rank 0 has all of it.
    """
    job, arrays = control.current(), dict[str, Any]()
    outline = {section: serialization.flatten(value, section, arrays) for section, value in state.items()}
    aliases = aliases_in(arrays)
    tensors = {
        name: torch.from_numpy(array.copy()) if isinstance(array, np.ndarray) else array
        for name, array in arrays.items()
        if name not in aliases and not hasattr(array, marks.SPARE)
    }
    held = {name: describe(name, tensor, id(tensor) in replicas) for name, tensor in tensors.items()}
    merged: dict[str, Any] = {}

    def merge_stages(outlines: list[Any]) -> None:
        merged["values"], merged["aliases"] = _merge([theirs for theirs in outlines if theirs])

    own_outline = [outline, aliases] if is_split or job.rank == 0 else None
    plan = agree_on_plan(job, held.values(), volumes, copies, own_outline, merge_stages)
    contents = {file: plan.index.contents(file) for file in plan.made_by(job.rank)}
    parts = {
        (name, spec): _cut(tensors[name], held[name].spec, spec)
        for pieces in contents.values()
        for name, spec in pieces
    }
    if staging:
        parts = staging.copy(parts, copiers=island().local_size if len(plan.ranks) > 1 else 1)

    def data(file: str) -> Iterator[Any]:
        return (raw_bytes(parts[piece]).data for piece in contents[file])

    return Snapshot(plan, merged, data)


def describe(name: str, tensor: torch.Tensor, is_replica: bool) -> HeldPiece:
    """The piece that this rank holds of a tensor."""
    shape, spec = whole_shape(tensor), piece_of(tensor)
    if compat.local(tensor).shape != spec.local_shape if spec else compat.is_dtensor(tensor):
        raise unfit_piece(island().rank, name)
    is_frozen = isinstance(tensor, torch.nn.Parameter) and not tensor.requires_grad
    section = FROZEN if is_frozen else name.partition("/")[0]
    return HeldPiece(
        name, tensor_file.header_of(tensor.dtype, shape), spec or ShardSpec.whole(shape), section, is_replica
    )


def _cut(tensor: torch.Tensor, held: ShardSpec, part: ShardSpec) -> torch.Tensor:
    local: torch.Tensor = compat.local(tensor.detach()).resolve_conj().resolve_neg()
    return local if part == held else local[held.box_of(part)]


def load(files: Located, wanted: Wanted) -> dict[str, torch.Tensor]:
    """On all ranks together: a checkpoint's tensors, on the CPU.

    Of those in `wanted`, a rank reads only that piece; for None, it gets only the shape, on the meta device.
    """
    tensors, reads = {}, []
    for name, header in files.index.headers.items():
        spec = wanted.get(name, ShardSpec.whole(header.shape))
        if spec is None or spec.shape != header.shape:
            tensors[name] = tensor_file.empty(header)
            continue
        tensor = tensors[name] = tensor_file.empty(header._replace(shape=spec.local_shape), "cpu")
        if name in wanted:
            mark(tensor, spec)
        if tensor.numel():
            reads.append((name, spec, raw_bytes(tensor).reshape(*spec.local_shape, header.item_bytes)))
    files.read(reads)
    return tensors


def aliases_in(arrays: dict[str, Any]) -> dict[str, str]:
    """For each further name of a tied parameter, its first name."""
    first: dict[int, str] = {}
    parameters = {name: array for name, array in arrays.items() if isinstance(array, torch.nn.Parameter)}
    return {
        name: first[id(parameter)]
        for name, parameter in parameters.items()
        if first.setdefault(id(parameter), name) != name
    }


def _merge(outlines: list[Any]) -> Any:
    """Several ranks' JSON as one, where pipeline stages have different keys and parameters. The first wins."""
    first = outlines[0]
    if isinstance(first, dict):
        merged = {}
        for key in dict.fromkeys(key for outline in outlines for key in outline):
            values = [outline[key] for outline in outlines if key in outline]
            if key in ("params", "param_names") and isinstance(values[0], list):
                merged[key] = list(dict.fromkeys(name for names in values for name in names))
            else:
                merged[key] = _merge(values)
        return merged
    if isinstance(first, list):
        if any(len(outline) != len(first) for outline in outlines):
            raise DtfError("The pipeline's stages have different numbers of parameter groups. Keep the empty ones too.")
        return [_merge(list(items)) for items in zip(*outlines, strict=True)]
    return first

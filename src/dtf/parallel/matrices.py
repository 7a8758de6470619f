"""Runs a function of whole matrices on sharded ones, each matrix on one rank, as in Dion (microsoft/dion)."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dtf.checkpoint.format.shard_spec import chunk
from dtf.comm import compat
from dtf.comm.world import island
from dtf.errors import UsageError


def map_matrices(function: Callable[[Tensor], Tensor], matrices: Iterable[Tensor]) -> Iterator[Tensor]:
    """Like `map`, for an optimizer's step. A sharded matrix is gathered on one rank, and its result is sharded again.

    `function` returns a tensor of the same shape and dtype. All ranks must give the same matrices and read all results.
    The matrices are read one for each rank at a time, so a generator need not hold them all.
    """
    for (mesh, _), alike in itertools.groupby(matrices, lambda matrix: (mesh_of_rows(matrix), matrix.dtype)):
        if mesh is None:
            yield from map(function, alike)
        else:
            while batch := list(itertools.islice(alike, mesh.size())):
                yield from _map_batch(function, batch, mesh)


def mesh_of_rows(tensor: Any) -> Any:
    """The device mesh of a tensor that is sharded by rows as FSDP or HSDP does it; None for any other tensor."""
    if not compat.is_dtensor(tensor):
        return None
    from torch.distributed.tensor import Replicate, Shard

    return tensor.device_mesh if tensor.placements in ((Shard(0),), (Replicate(), Shard(0))) else None


def _map_batch(function: Callable[[Tensor], Tensor], batch: list[Tensor], mesh: Any) -> Iterator[Tensor]:
    """`batch` has at most one matrix for each rank. Under HSDP each replica takes some, and sends the others theirs."""
    shards = mesh.get_group(mesh.ndim - 1)
    replica = mesh.get_local_rank(0) if mesh.ndim == 2 else 0
    shares = [batch[start : start + shards.size()] for start in range(0, len(batch), shards.size())]
    own = _map_among_shards(function, shares[replica], shards) if replica < len(shares) else None
    for source, share in enumerate(shares):
        lengths = [compat.local(matrix).numel() for matrix in share]
        flat = own
        if flat is None or source != replica:
            flat = torch.empty(sum(lengths), dtype=share[0].dtype, device=island().device)
        if mesh.ndim == 2 and len(flat):
            dist.broadcast(flat, group=mesh.get_group(0), group_src=source)
        for matrix, rows in zip(share, flat.split(lengths), strict=True):
            result = torch.empty_like(matrix)
            compat.local(result).copy_(rows.view(compat.local(matrix).shape))
            yield result


def _map_among_shards(function: Callable[[Tensor], Tensor], share: list[Tensor], group: Any) -> Tensor:
    """Rank r of `group` maps `share[r]`. Returns this rank's rows of all the results, end to end."""
    rank, size = group.rank(), group.size()
    shape = share[rank].shape if rank < len(share) else torch.Size([0])
    held = [compat.local(matrix).numel() for matrix in share] + [0] * (size - len(share))
    rows = [chunk(shape[0], other, size) for other in range(size)]
    gathered = [(stop - start) * math.prod(shape[1:]) for start, stop in rows]
    flat = torch.cat([compat.local(matrix).flatten() for matrix in share]).to(island().device)  # It may be offloaded.
    whole = flat.new_empty(shape)
    dist.all_to_all_single(whole.view(-1), flat, gathered, held, group)
    if rank < len(share):
        whole = function(whole)
        if (whole.shape, whole.dtype) != (shape, flat.dtype):
            raise UsageError(
                f"map_matrices gave its function {flat.dtype} of shape {list(shape)}, and got back {whole.dtype} of "
                f"shape {list(whole.shape)}. Return the same dtype and shape."
            )
    dist.all_to_all_single(flat, whole.contiguous().view(-1), held, gathered, group)
    return flat

"""Keeping replicas' buffers equal, BatchNorm's running statistics above all."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from dtf.comm import compat
from dtf.comm.mesh import Axis
from dtf.errors import UsageError
from dtf.parallel.ddp import drift

_BATCH_BYTES = 1 << 26


def copy_from_first(tensors: Iterable[torch.Tensor], peers: Axis) -> None:
    """Overwrite `tensors` with the first peer's, in few broadcasts and with little extra memory."""
    batches: defaultdict[torch.dtype, list[list[torch.Tensor]]] = defaultdict(lambda: [[]])
    filled: defaultdict[torch.dtype, int] = defaultdict(int)
    for tensor in tensors:
        if filled[tensor.dtype] >= _BATCH_BYTES:
            batches[tensor.dtype].append([])
            filled[tensor.dtype] = 0
        batches[tensor.dtype][-1].append(tensor)
        filled[tensor.dtype] += tensor.nbytes
    for batch in (batch for of_dtype in batches.values() for batch in of_dtype):
        flat = _join(batch)
        if flat.numel():
            dist.broadcast(flat.view(torch.uint8), peers.ranks[0], peers.group)
            _copy_back(flat, batch)


class Buffers:
    """Keeps a module's buffers equal on its data-parallel `peers`."""

    def __init__(self, module: nn.Module, peers: Axis) -> None:
        self._peers = peers
        self._names = {layer: name for name, layer in module.named_modules() if compat.buffer_table(layer)}
        self._owners = list(self._names)
        self._norms: list[Any] = [
            layer
            for layer in self._owners
            if isinstance(layer, compat.BatchNorm) and not isinstance(layer, nn.SyncBatchNorm)
            if layer.running_mean is not None and layer.num_batches_tracked is not None
        ]
        self._before: tuple[torch.Tensor, torch.Tensor] | None = None
        self._constants: tuple[list[Any], torch.Tensor, torch.Tensor] | None = None

    def remember(self) -> None:
        """Note the statistics before a step's micro-batches, so that `align` can merge them."""
        if self._norms:
            self._before = self._statistics(), _join(norm.num_batches_tracked for norm in self._norms)

    def align(self, *, check: bool = False) -> None:
        """Merge BatchNorm's statistics, and copy the other buffers from the first peer.

        With `check`, raise rather than overwrite what the other ranks have learnt from their samples.
        """
        merged: set[int] = set()
        if self._before is not None:
            self._merge(*self._before)
            self._before = None
            merged = {id(b) for n in self._norms for b in (n.running_mean, n.running_var, n.num_batches_tracked)}
        if check:
            self._require_equal(merged)
        if self._owners:
            copy_from_first((buffer for buffer in self._stored() if id(buffer) not in merged), self._peers)

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Restore the buffers when the block ends, for a filler batch that must not count in the statistics."""
        before = self.copies()
        yield
        self.restore(before)

    def copies(self) -> list[torch.Tensor]:
        """A copy of each buffer that belongs to the module's `state_dict`."""
        return [buffer.clone() for buffer in self._stored()]

    def restore(self, copies: list[torch.Tensor]) -> None:
        """Give the buffers the values of their `copies`, unless they have changed their shapes since."""
        for buffer, value in zip(self._stored(), copies, strict=True):
            if buffer.shape == value.shape:
                buffer.data.copy_(value)

    def _require_equal(self, merged: set[int]) -> None:
        named = [
            (f"{name}.{key}".lstrip("."), buffer)
            for layer, name in self._names.items()
            for key, buffer in layer.named_buffers(recurse=False)
            if id(buffer) not in merged and any(buffer is stored for stored in compat.stored_buffers(layer))
            # A count of calls and spectral norm's power iteration depend on no sample, so any rank's will do.
            if (buffer.is_floating_point() or buffer.numel() > 1) and not compat.is_spectral_norm_vector(layer, key)
        ]
        if name := drift.first_unequal(named, self._peers):
            raise UsageError(
                f"The forward pass changes the buffer {name} by each rank's own samples, and dtf cannot merge those "
                "changes. Make it alike on all ranks, with dtf.all_reduce, or let rank 0's count for all, as DDP does, "
                "with dtf.Data(broadcast_buffers=True)."
            )

    def _stored(self) -> list[torch.Tensor]:
        return [buffer for layer in self._owners for buffer in compat.stored_buffers(layer)]

    def _merge(self, before: torch.Tensor, tracked: torch.Tensor) -> None:
        """Give every rank the statistics of one process that ran all micro-batches in order.

        An update is linear: new = keep * old + (1 - keep) * batch. So what a rank added is its value now less
        what is left of the old one, and that addition decays once for each update on a later rank.
        """
        rank, size = self._peers.rank, self._peers.size
        counters = [norm.num_batches_tracked for norm in self._norms]
        gathered = tracked.new_empty(size * 2 * len(counters))
        compat.all_gather_into(gathered, torch.cat([tracked, _join(counters) - tracked]), self._peers.group)
        earlier, updates = gathered.view(size, 2, -1)[0, 0], gathered.view(size, 2, -1)[:, 1]
        total, later = earlier + updates.sum(0), updates[rank + 1 :].sum(0)
        keep, layer_of_value = self._keep_and_layers(before)
        plain_mean = keep.isnan()  # momentum=None
        count = total.to(keep.dtype)
        of_now = torch.where(plain_mean, ((earlier + updates[rank]) / count).nan_to_num(1), keep**later)
        of_before = torch.where(plain_mean, (earlier / count).nan_to_num(1), keep ** (later + updates[rank]))
        part = of_now.index_select(0, layer_of_value) * self._statistics()
        if rank != 0:  # Rank 0's part carries what is left of the old value.
            part -= of_before.index_select(0, layer_of_value) * before
        dist.all_reduce(part, group=self._peers.group)
        _copy_back(part, self._tensors())
        _copy_back(total, counters)

    def _keep_and_layers(self, like: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        momenta = [norm.momentum for norm in self._norms]
        if self._constants is None or self._constants[0] != momenta:  # Cached: a copy to a GPU makes the host wait.
            keep = [float("nan") if momentum is None else 1 - momentum for momentum in momenta]
            layers = torch.repeat_interleave(torch.tensor([2 * norm.running_mean.numel() for norm in self._norms]))
            self._constants = momenta, like.new_tensor(keep), layers.to(like.device)
        return self._constants[1:]

    def _tensors(self) -> list[torch.Tensor]:
        return [tensor for norm in self._norms for tensor in (norm.running_mean, norm.running_var)]

    def _statistics(self) -> torch.Tensor:
        flat = _join(self._tensors())
        return flat.to(torch.promote_types(flat.dtype, torch.float32))


def _join(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def _copy_back(flat: torch.Tensor, tensors: list[torch.Tensor]) -> None:
    parts = flat.split([tensor.numel() for tensor in tensors])
    # Through .data, or autograd would refuse a later backward pass through a graph that saved these.
    compat.copy_all([t.data for t in tensors], [part.view(t.shape) for part, t in zip(parts, tensors, strict=True)])

"""Gradients as views into a few flat buffers, which are all-reduced while the backward pass still runs.

The layout depends on the model alone, never on the order in which gradients arrived. So every sum has the
same order in every step, and a resumed run is bit-identical.
"""

import sys
import zlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from dtf.comm import compat
from dtf.comm.mesh import Axis
from dtf.errors import DtfError
from dtf.parallel.options import Data

_ALIGNMENT = 16  # Fused optimizers are slower on gradients that start at odd addresses.
_LAST_BUCKET_BYTES = 1 << 18  # Small, since no computation is left to hide its transfer.


class _Bucket:
    def __init__(self, parameters: list[torch.Tensor]) -> None:
        self.parameters = parameters
        self.waiting = 0
        self.work: Any = None
        self.filling = False
        self._allocate()
        self._holders = self._count_holders()

    def start_filling(self) -> None:
        """Move to new memory if the script has kept a gradient from before, which it would not expect to change."""
        self.filling = True
        sharing, references = self._count_holders()
        counts = zip(self.parameters, references, self._holders[1], strict=True)
        if sharing > self._holders[0] or any(
            now > ours and parameter.grad is not self.views[place]
            for place, (parameter, now, ours) in enumerate(counts)
        ):
            self._allocate()

    def _allocate(self) -> None:
        sizes = [-(-parameter.numel() // _ALIGNMENT) * _ALIGNMENT for parameter in self.parameters]
        self.flat = self.parameters[0].new_zeros(sum(sizes))
        # Each view has its parameter's strides, as autograd's own gradient would.
        self.views = [
            part.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride())
            for parameter, part in zip(self.parameters, self.flat.split(sizes), strict=True)
        ]

    def _count_holders(self) -> tuple[int, list[int]]:
        return compat.tensors_sharing(self.flat), list(map(sys.getrefcount, self.views))


class Buckets:
    def __init__(self, named: Sequence[tuple[str, torch.Tensor]], options: Data, peers: Axis) -> None:
        self._peers, self._may_overlap = peers, options.overlap
        bucket_bytes = int(options.bucket_mb * 2**20)
        self._names = {id(parameter): name for name, parameter in named}
        self._buckets = [_Bucket(group) for group in _group([parameter for _, parameter in named], bucket_bytes)]
        self._slots = {id(p): (bucket, place) for bucket in self._buckets for place, p in enumerate(bucket.parameters)}
        #: Equal on two ranks if their layouts are.
        self.signature = zlib.crc32(
            repr([(n, p.shape, p.dtype, p.stride()) for n, p in named] + [len(self._buckets)]).encode()
        )
        self._arrived: dict[int, int] | None = None
        self._expected: Counter[int] = Counter()
        self._overlap = False
        self._mean = False
        self._launched = 0

    def __len__(self) -> int:
        return len(self._buckets)

    @property
    def in_flight(self) -> bool:
        return self._launched > 0

    def expect_last(self, *, overlap: bool, mean: bool) -> None:
        """The gradients that come now are the last before `reduce`, so with `overlap` buckets leave when full.

        A parameter can get several: from two losses, or under reentrant checkpointing. The first time
        therefore only counts them.
        """
        self._arrived = {}
        self._overlap = overlap and self._may_overlap and bool(self._expected)
        self._mean = mean
        for bucket in self._buckets:
            bucket.waiting = len(bucket.parameters)

    def take(self, parameter: torch.Tensor, gradient: torch.Tensor) -> None:
        key = id(parameter)
        bucket, place = self._slots[key]
        if bucket.work is not None:
            raise DtfError(
                f"{self._names[key]} got another gradient after its own had been sent, which earlier steps did not "
                "do. Add up the losses and call backward once, or use parallelism=dtf.Data(overlap=False)."
            )
        if not bucket.filling:
            bucket.start_filling()
        view = bucket.views[place]
        if gradient is not view:
            view.copy_(gradient.detach())
            parameter.grad = view
        if self._arrived is not None:
            count = self._arrived[key] = self._arrived.get(key, 0) + 1
            if self._overlap and count == (self._expected[key] or 1):
                bucket.waiting -= 1
                while self._launched < len(self._buckets) and not self._buckets[self._launched].waiting:
                    self._launch(self._buckets[self._launched])
                    self._launched += 1

    def reduce(self, used: set[int], *, mean: bool) -> None:
        """Reduce the gradients of the parameters whose ids are in `used`, which all ranks agree on."""
        self._mean = mean
        for bucket in self._buckets[self._launched :]:
            if used.isdisjoint(map(id, bucket.parameters)):
                continue
            if not bucket.filling:
                bucket.start_filling()
            for parameter, view in zip(bucket.parameters, bucket.views, strict=True):
                if (gradient := parameter.grad) is view:
                    continue
                view.zero_() if gradient is None else view.copy_(gradient.detach())
                if id(parameter) in used:  # The others keep None, so that the optimizer passes over them.
                    parameter.grad = view
            self._launch(bucket)
        if self._arrived is not None and self._arrived != self._expected:
            self._expected |= Counter(self._arrived)
        self._settle()

    def _settle(self) -> None:
        self._arrived, self._launched = None, 0
        for bucket in self._buckets:
            work, bucket.work, bucket.filling = bucket.work, None, False
            if work is not None:
                work.wait()  # On a GPU this orders the streams; the host goes on.

    def _launch(self, bucket: _Bucket) -> None:
        if self._mean:
            bucket.flat.div_(self._peers.size)
        bucket.work = dist.all_reduce(bucket.flat, group=self._peers.group, async_op=True)


def _group(parameters: list[torch.Tensor], bucket_bytes: int) -> list[list[torch.Tensor]]:
    """Buckets of one dtype each, in the order in which a backward pass usually fills them."""
    groups: list[list[torch.Tensor]] = []
    filling: dict[torch.dtype, list[torch.Tensor]] = {}
    room: dict[torch.dtype, int] = {}
    for parameter in parameters:
        if room.get(parameter.dtype, 0) <= 0:
            room[parameter.dtype] = bucket_bytes if groups else min(bucket_bytes, _LAST_BUCKET_BYTES)
            filling[parameter.dtype] = []
            groups.append(filling[parameter.dtype])
        filling[parameter.dtype].append(parameter)
        room[parameter.dtype] -= parameter.nbytes
    return groups[::-1]

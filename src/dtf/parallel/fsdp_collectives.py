"""What takes the place of FSDP's collectives on the CPU or with a codec. On GPUs with no codec, FSDP's own run."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from dtf.comm import compat, duplex
from dtf.compress.codec_state import Slot, Slots
from dtf.compress.reducer import Reducer


class _Collective:
    """The base of FSDP's custom collectives, which also allocate their buffers."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class Gather(_Collective):
    """FSDP's all-gather on the CPU."""

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, **_: Any) -> None:
        duplex.gather_into(output_tensor, input_tensor, group)


class ReduceScatter(_Collective):
    """FSDP's reduce-scatter on the CPU."""

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, **_: Any) -> None:
        duplex.sum_share_into(output_tensor, input_tensor, group)


class ZeroingReduceScatter:
    """Clears a block's gradients where `is_zero` holds, in one kernel, and passes them on to `inner`."""

    def __init__(self, inner: Any) -> None:
        self._inner, self.allocate = inner, inner.allocate
        self.is_zero: Tensor | None = None

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **options: Any) -> Any:
        if self.is_zero is not None:
            input_tensor.masked_fill_(self.is_zero, 0)
        return self._inner(output_tensor=output_tensor, input_tensor=input_tensor, **options)


class ShardSums(_Collective):
    """The sum of one block's gradients through a codec: among its shards, or between the copies of a shard."""

    def __init__(self, group: Any, shards: int, reducer: Reducer, names: Mapping[int, str]) -> None:
        self._group, self._shards, self._reducer, self._names = group, shards, reducer, names

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, **_: Any) -> None:
        codec = self._reducer.codec
        if codec is not None and codec.shrinks(input_tensor):
            self._reducer.sum_shares_now(input_tensor, self._slots(len(input_tensor)), output_tensor)
        else:
            duplex.sum_share_into(output_tensor, input_tensor, group)

    def between_copies(self, gradients: Tensor) -> None:
        """All-reduce this rank's shard of the gradients between HSDP's replicas."""
        self._reducer.sum_now(gradients, self._slots(len(gradients)))

    def _slots(self, length: int) -> Slots:
        """Of a tensor that holds one rank's padded shards; any other counts as one piece."""
        slots = []
        for shard, _ in compat.fsdp_pairs(self._group):
            shape = (-(-shard.shape[0] // self._shards), *shard.shape[1:])
            slots.append((Slot(self._names[id(shard)], shape, math.prod(shape)), shard.requires_grad))
        trained = tuple(slot for slot, is_trained in slots if is_trained)
        if sum(slot.length for slot in trained) == length:
            return trained
        return (Slot(f"block of {slots[0][0].name}", (length,), length),)

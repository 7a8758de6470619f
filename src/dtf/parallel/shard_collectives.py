"""FSDP's collectives, through dtf's links and codecs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from dtf.comm import compat, duplex
from dtf.compress.memory import Slot, Slots
from dtf.compress.reducer import Reducer


class _Collective:
    """FSDP calls it in place of its own."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class Gather(_Collective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, **_: Any) -> None:
        duplex.gather_into(output_tensor, input_tensor, group)


class ShardSums(_Collective):
    """The two sums of one block's gradients: among the shards, and then with the other copies."""

    def __init__(self, group: Any, shards: int) -> None:
        self._group, self._shards = group, shards
        self._among_shards: Reducer | None = None
        self._names: Mapping[int, str] = {}

    def use(self, reducer: Reducer, names: Mapping[int, str], *, between_copies: bool) -> None:
        self._names = names
        if between_copies:
            compat.replace_fsdp_all_reduce(self._group, lambda it: reducer.sum_now(it, self._slots(len(it))))
        else:
            self._among_shards = reducer

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, **_: Any) -> None:
        reducer = self._among_shards
        if reducer is not None and reducer.codec is not None and reducer.codec._shrinks(input_tensor):
            reducer.sum_shares_now(input_tensor, self._slots(len(input_tensor)), output_tensor)
        else:
            duplex.sum_share_into(output_tensor, input_tensor, group)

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

"""The forward passes of tensor-parallel layers, after Megatron-LM (Shoeybi et al., 2019).

Sequence parallelism follows Korthikanti et al., "Reducing activation recomputation" (2022).
"""

import functools
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from dtf.comm import compat
from dtf.comm.mesh import Axis
from dtf.comm.world import island
from dtf.errors import UsageError
from dtf.parallel import dropout, mappings
from dtf.parallel.mappings import as_autocast
from dtf.parallel.tensor.linear import SlicedLinear, base_of
from dtf.parallel.tensor.plan import LayerSplit


class SequenceState:
    """Whether the layers of one block have a part of each sequence."""

    def __init__(self) -> None:
        self.was_split = self.is_running = False

    def is_split(self) -> bool:
        """A checkpoint inside the block runs its layers again in the backward pass, without the block's own call."""
        return self.was_split and (self.is_running or compat.in_backward())


class RegionInputs:
    """The inputs that a region's columns have had in the running call, so that they communicate once for each."""

    def __init__(self) -> None:
        #: Each input, with the form in which columns multiply it. None outside a call.
        self.seen: list[tuple[Tensor, Tensor]] | None = None
        #: Whether the region gathers a split sequence itself.
        self.are_gathered = False


class ParallelLayer:
    """Replaces a layer's forward by the method that `cut.role` names, which uses this rank's slice of the weights."""

    def __init__(self, layer: Any, cut: LayerSplit, axis: Axis, splits_logits: bool, seed_rank: int) -> None:
        """`seed_rank` differs between all ranks that have other parts of the same activations."""
        self.layer, self.axis, self.role, self._seed_rank = layer, axis, cut.role, seed_rank
        self.features = cut.sharding(-1, axis)
        self.sequence, self.inputs = SequenceState(), RegionInputs()
        #: Whether a column's output and a row's input stay split.
        self.paired = False
        self.has_run = False
        #: Whether there may be dropout between its region's columns and row.
        self.has_dropout = False
        self._mesh = None
        if cut.role in ("column", "row"):
            self._sliced = SlicedLinear(layer, axis, is_row=cut.role == "row")
        if cut.role == "logits" and splits_logits:
            _start_loss_parallel()
            self._mesh = DeviceMesh.from_group(axis.group, island().device.type)
        if cut.role == "attention":
            torch.backends.mha.set_fastpath_enabled(False)  # It reads the weights behind their layers' backs.
        self._compute = getattr(self, cut.role)
        vars(layer)["forward"] = self._forward

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        self.has_run = True
        return self._compute(*args, **kwargs)

    def column(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """A column-parallel Linear: each rank computes a slice of the output features."""
        y = self._sliced(self._whole_input(x), *args, **kwargs)
        if self._varies_dropout():
            dropout.use_own_seed(self._seed_rank)
        return y if self.paired else self.features.join(y)

    def row(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """A row-parallel Linear: each rank takes a slice of the input features, and the results are summed."""
        y = self._sliced(x if self.paired else self.features.split(x), *args, **kwargs)
        if self._varies_dropout():
            dropout.use_shared_seed(self._seed_rank)
        if self.sequence.is_split():
            y = mappings.reduce_scatter_sequence(y, self.axis)
        else:
            y = mappings.reduce_from_tp_region(y, self.axis)
        return _plus(y, base_of(self.layer).bias)

    def _whole_input(self, x: Tensor) -> Tensor:
        is_split = self.sequence.is_split()
        if is_split and self.inputs.are_gathered:
            return x
        seen = self.inputs.seen if torch.is_grad_enabled() else None
        for given, whole in seen or ():
            if given is x:
                return whole
        whole = (mappings.gather_sequence if is_split else mappings.copy_to_tp_region)(as_autocast(x), self.axis)
        if seen is not None:
            seen.append((x, whole))
        return whole

    def embedding(self, tokens: Tensor) -> Tensor:
        """A vocabulary-parallel Embedding: each rank looks up the tokens in its slice, and the rows are summed."""
        ((start, stop),) = self.features.spans[self.axis.rank]
        padding = self.layer.padding_idx
        elsewhere = (tokens < start) | (tokens >= stop)
        # A token outside the vocabulary must still fail, and not come out as zeros.
        places = torch.where(elsewhere & (tokens >= 0) & (tokens < self.features.length), 0, tokens - start)
        rows = F.embedding(places, self.layer.weight, padding - start if padding in range(start, stop) else None)
        return mappings.reduce_from_tp_region(rows.masked_fill(elsewhere[..., None], 0), self.axis)

    def logits(self, x: Tensor) -> Tensor:
        """A vocabulary-parallel head. Under `Tensor(loss=True)` it trains with a DTensor, for `loss_parallel`."""
        y = self.own_logits(mappings.copy_to_tp_region(as_autocast(x), self.axis))
        if self._mesh is None or not (self.layer.training and torch.is_grad_enabled()):
            return self.features.join(y)
        split: Tensor = self._as_dtensor(y)
        return split

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _as_dtensor(self, y: Tensor) -> Tensor:
        from torch.distributed.tensor import DTensor, Shard

        whole = torch.empty(*y.shape[:-1], self.features.length, device="meta")
        return DTensor.from_local(y, self._mesh, [Shard(y.dim() - 1)], shape=whole.shape, stride=whole.stride())

    def own_logits(self, x: Tensor) -> Tensor:
        """The logits of this rank's slice of the vocabulary. The gradient of `x` is then only this rank's term."""
        self.has_run = True
        return F.linear(x, self.layer.weight, self.layer.bias)

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, None]:
        """Torch's MultiheadAttention, on this rank's heads."""
        layer = self.layer
        if query.dim() != 3 or (attn_mask is not None and attn_mask.dim() != 2):
            raise UsageError("A split MultiheadAttention takes batches, and an attn_mask of two dimensions.")
        shared = {id(x): mappings.copy_to_tp_region(as_autocast(x), self.axis) for x in (query, key, value)}
        inputs = [shared[id(x)] if layer.batch_first else shared[id(x)].transpose(0, 1) for x in (query, key, value)]
        biases = [None] * 3 if layer.in_proj_bias is None else layer.in_proj_bias.chunk(3)
        q, k, v = (
            F.linear(x, weight, bias).unflatten(-1, (-1, layer.head_dim)).transpose(1, 2)
            for x, weight, bias in zip(inputs, layer.in_proj_weight.chunk(3), biases, strict=True)
        )
        mask = None
        is_causal = is_causal and key_padding_mask is None
        padding = None if key_padding_mask is None else key_padding_mask[:, None, None]
        for given in (None if is_causal else attn_mask, padding):
            if given is not None:
                added = torch.where(given, -torch.inf, 0.0) if given.dtype == torch.bool else given
                mask = _plus(added.to(q.dtype), mask)
        rate = layer.dropout if layer.training else 0.0
        attend = functools.partial(F.scaled_dot_product_attention, q, k, v, mask, rate, is_causal)
        heads = dropout.with_own_seed(self._seed_rank, attend) if rate else attend()
        y = mappings.reduce_from_tp_region(F.linear(heads.transpose(1, 2).flatten(2), layer.out_proj.weight), self.axis)
        y = _plus(y, layer.out_proj.bias)
        return y if layer.batch_first else y.transpose(0, 1), None

    def _varies_dropout(self) -> bool:
        return self.has_dropout and self.paired and bool(self.layer.training)


def _plus(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + bias.to(y.dtype)


@functools.cache
def _start_loss_parallel() -> ExitStack:
    """Enter torch's `loss_parallel` for good: the loss is in the script, and plain tensors are not affected."""
    from torch.distributed.tensor.parallel import loss_parallel

    stack = ExitStack()
    stack.enter_context(loss_parallel())
    return stack

"""Context parallelism: the blocks run on a part of each sequence, and attention on whole sequences of some heads.

An all-to-all turns the one into the other, as in DeepSpeed-Ulysses (Jacobs et al., 2023). Every rank attends over the
same positions, so causal attention costs them all the same, whatever the mask or the documents are.

Code on whole sequences has the whole gradient on each rank, and code on a part has `size` times the part's share. So
the mean over the ranks is right for all parameters.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from dtf.comm import compat
from dtf.comm.batches import map_tensors
from dtf.comm.mesh import Axis
from dtf.data.schedule import share
from dtf.errors import UsageError
from dtf.parallel import blocks, dropout, mappings
from dtf.parallel.mappings import DimSharding, scale_gradient
from dtf.parallel.parity_check import Parity, ParityCheck, signature
from dtf.parallel.sequence_dims import is_mask, sequence_dim

#: For each row of a packed batch, the lengths of its documents.
Documents = tuple[tuple[int, ...], ...]
#: By a block's argument and the number of dimensions of a tensor in it: that tensor's sequence dimension.
_Dims = dict[tuple[int | str, int], int | None]
_SDPA = torch.ops.aten.scaled_dot_product_attention


@functools.lru_cache(256)
def context_sharding(length: int, axis: Axis) -> DimSharding:
    """The division of a sequence of any length into consecutive parts."""
    parts = [share(length, rank, axis.size) for rank in range(axis.size)]
    return DimSharding(axis, 1, [[(part.start, part.stop)] for part in parts])


def split_context(whole: Tensor, axis: Axis) -> Tensor:
    """This rank's part of each sequence."""
    return context_sharding(whole.shape[1], axis).split(scale_gradient(whole, 1 / axis.size))


def join_context(part: Tensor, length: int, axis: Axis) -> Tensor:
    """The whole sequences, which have `length` positions."""
    return context_sharding(length, axis).join(scale_gradient(part, axis.size))


def apply_context(repeated: Sequence[blocks.Block], axis: Axis) -> dict[str, "ContextBlock"]:
    """Let each of the `repeated` blocks take a part of a sequence."""
    dims: defaultdict[Any, _Dims] = defaultdict(dict)
    return {block.name: ContextBlock(block.module, axis, dims[signature(block.module)]) for block in repeated}


@dataclass(frozen=True)
class ContextCall:
    """How a block is to attend in one call."""

    #: The length of the whole sequences, or None if they are not split in this call.
    length: int | None
    documents: Documents | None = None


class ContextBlock:
    """A block whose attention spans the ranks in a call that has a `ContextCall` as the keyword `dtf_context`."""

    def __init__(self, block: nn.Module, axis: Axis, dims: _Dims) -> None:
        """`dims` is shared among the blocks of one kind, and filled by their parity checks."""
        self._axis, self._dims = axis, dims
        self._parity_check = ParityCheck(block, axis, splits_sequence=True, compares_gradients=False)
        #: The attention mode of the last call, or of the call whose backward pass is running.
        self.attention: _Attention | None = None
        self._is_running = False
        for layer in block.modules():
            if layer is not block and not type(layer).__module__.startswith("torch.nn."):
                blocks.intercept_inside_block(layer, self._recompute)
        self._whole_call = block.forward
        blocks.intercept(block, self._forward)

    def is_split(self) -> bool:
        """Whether the block's last call had a part of each sequence."""
        return self.attention is not None and self.attention.is_split

    def check(self, arguments: blocks.Arguments) -> Parity:
        """Check the block on a split sequence. All ranks call this together."""
        dims = dict(self._dims)

        def split_and_join(*args: Any, **kwargs: Any) -> Any:
            hidden = blocks.first_input(args, kwargs)
            length = hidden.shape[1]
            part = blocks.with_first_input(split_context(hidden, self._axis), args, kwargs)
            own = _own_arguments(part, dims, context_sharding(length, self._axis), None)
            output = self._run(self._whole_call, ContextCall(length), *own)
            return blocks.map_first_output(lambda part: join_context(part, length, self._axis), output)

        self.attention = None
        reference = self._parity_check.reference(self._whole_call, arguments)
        if reference.error is not None:
            raise reference.error
        parity = self._parity_check.compare(split_and_join, reference)
        if parity.problem is None:
            self._dims.update(dims)
        return parity

    def own_arguments(self, arguments: blocks.Arguments, length: int, copies: "PartCopies | None") -> blocks.Arguments:
        """Cut the arguments down to this rank's positions. The first input is such a part already."""
        return _own_arguments(arguments, self._dims, context_sharding(length, self._axis), copies)

    def _forward(self, forward: Any, /, *args: Any, dtf_context: ContextCall | None = None, **kwargs: Any) -> Any:
        if dtf_context is None:
            self.attention = None
            return forward(*args, **kwargs)
        return self._run(forward, dtf_context, args, kwargs)

    def _run(self, forward: Any, call: ContextCall, args: Any, kwargs: Any) -> Any:
        self.attention = _Attention(self._axis, call)
        return self._attending(self.attention, forward, args, kwargs)

    def _recompute(self, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A checkpoint inside a block runs its layers again in the backward pass, without the block's own call."""
        if self._is_running or self.attention is None or not compat.in_backward():
            return forward(*args, **kwargs)
        return self._attending(self.attention, forward, args, kwargs)

    def _attending(self, attention: "_Attention", forward: Any, args: Any, kwargs: Any) -> Any:
        self._is_running = True
        try:
            with attention:
                return forward(*args, **kwargs)
        finally:
            self._is_running = False


class PartCopies:
    """For one call of a model: a copy of this rank's part of each argument that its blocks share.

    A view would keep the whole argument, such as the rotary angles of all positions, until the backward pass.
    """

    def __init__(self) -> None:
        self._copies: Any = WeakIdKeyDictionary()

    def of(self, whole: Tensor, part: Tensor) -> Tensor:
        """The copy of `part`, which is a view of `whole`."""
        if whole.requires_grad or whole.is_inference():
            return part
        key = compat.version(whole), part.shape
        if self._copies.get(whole, (None,))[0] != key:
            self._copies[whole] = key, part.clone()
        copy: Tensor = self._copies[whole][1]
        return copy


def _own_arguments(
    arguments: blocks.Arguments, dims: _Dims, sharding: DimSharding, copies: PartCopies | None
) -> blocks.Arguments:
    args, kwargs = arguments
    hidden = blocks.first_input(args, kwargs)

    def cut(name: int | str, value: Any) -> Any:
        is_cut = value is not hidden and isinstance(value, Tensor | tuple | list | dict)
        return map_tensors(functools.partial(_own_part, name, dims, sharding, copies), value) if is_cut else value

    return tuple(cut(*pair) for pair in enumerate(args)), {key: cut(key, kwargs[key]) for key in kwargs}


def _own_part(name: int | str, dims: _Dims, sharding: DimSharding, copies: PartCopies | None, tensor: Tensor) -> Tensor:
    """This rank's part of a tensor in the argument `name`. Masks stay whole, as attention sees whole sequences."""
    axis, key = sharding.axis, (name, tensor.dim())
    if tensor.requires_grad:
        tensor = mappings.copy_to_tp_region(scale_gradient(tensor, 1 / axis.size), axis)
    if key not in dims:
        dims[key] = None if is_mask(name, tensor, sharding.length) else sequence_dim(tensor, sharding.length)
    if (dim := dims[key]) is None or tensor.shape[dim] == 1:
        return tensor
    if tensor.shape[dim] != sharding.length:
        raise UsageError(
            f"A block's argument {name!r} has {tensor.shape[dim]} positions, and the sequence {sharding.length}. "
            "Under context parallelism, cut it to the sequence's length before you pass it to the block."
        )
    ((start, stop),) = sharding.spans[axis.rank]
    part = tensor.narrow(dim, start, stop - start)
    return part if copies is None else copies.of(tensor, part)


class _Attention(TorchFunctionMode):
    """Makes `F.scaled_dot_product_attention` attend over all ranks' positions, and within each document."""

    def __init__(self, axis: Axis, call: ContextCall) -> None:
        super().__init__()
        self._axis, self._documents, self._has_gradients = axis, call.documents, torch.is_grad_enabled()
        self.is_split = call.length is not None
        #: Each rank's number of positions. None if they are equal, so that a compiled block suits any such length.
        self._lengths = None
        if call.length is not None and call.length % axis.size:
            self._lengths = context_sharding(call.length, axis).lengths

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.scaled_dot_product_attention:
            return func(*args, **kwargs or {})
        if self._has_gradients and not torch.is_grad_enabled():  # Its backward pass would attend within the part.
            raise UsageError("Under context parallelism, a checkpoint inside a block must be torch.utils.checkpoint.")
        return self._attend(*args, **kwargs or {})

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        if key.shape[-2] != query.shape[-2]:
            raise UsageError("Context parallelism cannot attend to a cache or to another sequence. Use model.generate.")
        # A compiled graph may run while this mode is active. The mode would intercept the function in that graph a
        # second time, but it leaves the ATen operator alone.
        attend = functools.partial(_SDPA, dropout_p=dropout_p, is_causal=is_causal, **options)
        if self._documents is not None:
            attend = functools.partial(_attend_within_documents, attend, self._documents)
        if not self.is_split:
            whole: Tensor = attend(query, key, value, attn_mask)
            return whole
        if dropout_p:
            attend = functools.partial(dropout.with_own_seed, self._axis.rank, attend)
        axis, heads = self._axis, query.shape[-3]
        lengths = self._lengths or [query.shape[-2]] * axis.size
        if attn_mask is not None and attn_mask.dim() > 2 and attn_mask.shape[-3] > 1:
            attn_mask = _repeat_heads(attn_mask, heads, axis.size).chunk(axis.size, -3)[axis.rank]
        inputs = [_repeat_heads(mappings.as_autocast(x), heads, axis.size) for x in (query, key, value)]
        output = attend(*[_gather_positions(x, lengths, axis) for x in inputs], attn_mask)
        return _gather_heads(output, lengths, axis).narrow(-3, 0, heads)


def _repeat_heads(x: Tensor, query_heads: int, ranks: int) -> Tensor:
    """Repeat heads until they divide among the ranks, and each rank's queries have their own keys and values."""
    heads = x.shape[-3]
    wanted = query_heads if query_heads % ranks else math.lcm(heads, ranks)
    if wanted > heads:
        x = x.repeat_interleave(wanted // heads, -3)
    if wanted % ranks:  # The results of these copies are dropped.
        x = torch.cat([x] + [x.narrow(-3, 0, 1)] * (-wanted % ranks), -3)
    return x


def _gather_positions(x: Tensor, lengths: list[int], axis: Axis) -> Tensor:
    """From all heads at this rank's positions to this rank's heads at all positions."""
    rows = x.unflatten(-3, (axis.size, -1)).movedim((-4, -2), (0, 1)).flatten(0, 1)
    return mappings.all_to_all(rows, [lengths[axis.rank]] * axis.size, lengths, axis).movedim(0, -2)


def _gather_heads(x: Tensor, lengths: list[int], axis: Axis) -> Tensor:
    """The inverse of `_gather_positions`. As from torch's kernels, the heads of a position lie together in memory."""
    rows = mappings.all_to_all(x.movedim(-2, 0), lengths, [lengths[axis.rank]] * axis.size, axis)
    return torch.unflatten(rows, 0, (axis.size, -1)).movedim((1, 0), (-4, -3)).flatten(-3, -2).transpose(-3, -2)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attend_within_documents(
    attend: Any, documents: Documents, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> Tensor:
    """One call for each document. A mask for each pair of tokens would take 16 GiB for a row of 128k."""
    rows = []
    for row, (lengths, *inputs) in enumerate(zip(documents, *(x.split(1) for x in (query, key, value)), strict=True)):
        outputs, start = [], 0
        for length, *parts in zip(lengths, *(x.split(lengths, -2) for x in inputs), strict=True):
            inside = slice(start, start + length)
            own_mask = (
                None if mask is None else mask.expand(len(query), -1, sum(lengths), -1)[row, None, :, inside, inside]
            )
            outputs.append(attend(*parts, own_mask))
            start += length
        rows.append(torch.cat(outputs, -2))
    return torch.cat(rows)

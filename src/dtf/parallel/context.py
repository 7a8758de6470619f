"""Context parallelism: the blocks run on a part of each sequence, and attention gathers the keys and values.

This is the all-gather method of Llama 3 (Grattafiori et al., 2024), with its balanced order of chunks.

What comes before and after the blocks sees whole sequences, so positions, masks and labels need no care. There each
rank has the whole gradient, and inside the blocks `size` times its share. So the mean over the ranks is right for all.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dtf.comm import compat
from dtf.comm.batches import map_tensors
from dtf.comm.mesh import Axis
from dtf.data.schedule import share
from dtf.errors import UsageError
from dtf.parallel import blocks, dropout, mappings
from dtf.parallel.mappings import DimSharding, scale_gradient
from dtf.parallel.parity_check import ParityCheck, signature

#: By a block's argument and the number of dimensions of a tensor in it: that tensor's sequence dimension.
_Dims = dict[tuple[int | str, int], int | None]


def zigzag(length: int, axis: Axis) -> DimSharding:
    """An early and a late run for each rank, so that causal attention costs them all the same."""
    runs = [share(length, number, 2 * axis.size) for number in range(2 * axis.size)]
    spans = [(run.start, run.stop) for run in runs]
    return DimSharding(axis, 1, [[spans[rank], spans[~rank]] for rank in range(axis.size)])


def apply_context(module: nn.Module, axis: Axis) -> "ContextParallel":
    """Run the model's repeated blocks on this rank's part of each sequence."""
    return ContextParallel(module, blocks.repeated(blocks.main_stack(module)), axis)


class ContextParallel:
    """Splits each sequence at the first block of `stack`, and joins it at the last."""

    def __init__(self, module: nn.Module, stack: Sequence[blocks.Block], axis: Axis) -> None:
        self._axis = axis
        #: While set, every rank runs whole sequences.
        self._paused = False
        self._sharding: DimSharding | None = None
        #: For each kind of block that has passed its parity check.
        self._dims: dict[Any, _Dims] = {}
        self._inside = False
        # A call that skips the first block must not take the last call's split for its own.
        module.register_forward_pre_hook(lambda *_: setattr(self, "_sharding", None))
        for block in stack:
            for layer in block.module.modules():
                if layer is not block.module and not type(layer).__module__.startswith("torch.nn."):
                    blocks.intercept(layer, self._recompute)
            ends = block is stack[0], block is stack[-1]
            blocks.intercept(block.module, partial(self._forward, block, signature(block.module), *ends))

    def _recompute(self, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A checkpoint inside a block runs its layers again in the backward pass, without the block's own call."""
        if self._inside or self._sharding is None or not compat.in_backward():
            return forward(*args, **kwargs)
        with self._attending(self._sharding):
            return forward(*args, **kwargs)

    @contextmanager
    def _attending(self, sharding: DimSharding) -> Iterator[None]:
        self._inside = True
        try:
            with _AllGatherAttention(sharding):
                yield
        finally:
            self._inside = False

    @contextmanager
    def whole_sequences(self) -> Iterator[None]:
        """Split no sequence inside the block, as generation needs."""
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    def is_split(self, _: nn.Module) -> bool:
        """Whether the running call's sequences are split."""
        return self._sharding is not None

    def _forward(
        self, block: blocks.Block, kind: Any, first: bool, last: bool, forward: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        hidden = blocks.first_input(args, kwargs)
        if first:
            if not isinstance(hidden, Tensor) or hidden.dim() < 3:
                raise UsageError(f"Context parallelism needs {block.name} to take (batch, sequence, features) first.")
            too_short = hidden.shape[1] < 2 * self._axis.size
            self._sharding = None if self._paused or too_short else zigzag(hidden.shape[1], self._axis)
        if (sharding := self._sharding) is None:
            return forward(*args, **kwargs)
        if kind not in self._dims:
            whole = hidden if first else sharding.join(hidden.detach())
            self._check_parity(block, kind, sharding, forward, *blocks.with_first_input(whole, args, kwargs))
        if not first and hidden.shape[1] != sharding.lengths[self._axis.rank]:
            raise UsageError(f"The sequence changed its length before {block.name}, so it cannot be split.")
        return self._run(self._dims[kind], sharding, forward, first, last, *args, **kwargs)

    def _run(
        self, dims: _Dims, sharding: DimSharding, forward: Any, first: bool, last: bool, /, *args: Any, **kwargs: Any
    ) -> Any:
        hidden = blocks.first_input(args, kwargs)

        def cut(name: Any, value: Any) -> Any:
            def own(tensor: Tensor) -> Tensor:
                if tensor.requires_grad:
                    tensor = mappings.copy_to_tp_region(scale_gradient(tensor, 1 / self._axis.size), self._axis)
                key = name, tensor.dim()
                dim = dims[key] if key in dims else dims.setdefault(key, _sequence_dim(name, tensor, sharding.length))
                if dim is None or tensor.shape[dim] != sharding.length:
                    return tensor
                return sharding.along(dim).local_part(tensor)

            if value is hidden:
                return sharding.split(scale_gradient(hidden, 1 / self._axis.size)) if first else hidden
            return map_tensors(own, value) if isinstance(value, Tensor | tuple | list | dict) else value

        args = tuple(cut(place, value) for place, value in enumerate(args))
        kwargs = {name: cut(name, value) for name, value in kwargs.items()}
        with self._attending(sharding):
            output = forward(*args, **kwargs)
        if last:
            return blocks.map_first_output(lambda part: sharding.join(scale_gradient(part, self._axis.size)), output)
        return output

    def _check_parity(
        self, block: blocks.Block, kind: Any, sharding: DimSharding, forward: Any, args: Any, kwargs: Any
    ) -> None:
        dims: _Dims = {}
        check = ParityCheck(block.module, self._axis, blocks.first_input(args, kwargs).device)
        expected = check.run(forward, args, kwargs, gradients=False)
        split = partial(self._run, dims, sharding, forward, True, True)
        if check.differing(check.attempt(split, args, kwargs, gradients=False), expected):
            raise UsageError(
                f"{block.name} gives another result on a split sequence. Under context parallelism, positions may "
                "meet only in F.scaled_dot_product_attention, and a block must get rotary angles as an argument. "
                'Change it so, or use "sharded" with activation checkpointing.'
            )
        self._dims[kind] = dims


def _sequence_dim(name: Any, tensor: Tensor, length: int) -> int | None:
    """Masks stay whole, for attention to cut by rows."""
    is_square = tensor.dim() > 3 and tensor.shape[-2:] == (length, length)
    if "mask" in str(name) or tensor.dtype == torch.bool or is_square:
        return None
    is_table = tensor.dim() == 2 and (tensor.is_floating_point() or tensor.is_complex())
    order = (0, 1) if is_table else (1, 2, 0)
    return next((dim for dim in order if dim < tensor.dim() and tensor.shape[dim] == length), None)


class _AllGatherAttention(TorchFunctionMode):
    """Makes `F.scaled_dot_product_attention` attend from this rank's queries to all ranks' keys and values."""

    def __init__(self, sharding: DimSharding) -> None:
        super().__init__()
        self._sharding, self._has_gradients = sharding.along(-2), torch.is_grad_enabled()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention:
            if self._has_gradients and not torch.is_grad_enabled():
                raise UsageError("Under context parallelism, a checkpoint inside a block needs use_reentrant=False.")
            attend = partial(_attend, self._sharding, *args, **kwargs or {})
            rate = args[4] if len(args) > 4 else (kwargs or {}).get("dropout_p")
            return dropout.with_own_seed(self._sharding.axis.rank, attend) if rate else attend()
        return func(*args, **kwargs or {})


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attend(
    sharding: DimSharding,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    if key.shape[-2] != sharding.lengths[sharding.axis.rank]:
        raise UsageError("Context parallelism cannot attend to a cache or to another sequence. Use model.generate.")
    if torch.is_autocast_enabled(query.device.type):  # Before they travel, and before the causal bias checks them.
        query, key, value = (x.to(torch.get_autocast_dtype(query.device.type)) for x in (query, key, value))
    key, value = sharding.gather(key), sharding.gather(value)
    if not is_causal:
        if attn_mask is not None and attn_mask.dim() > 1 and attn_mask.shape[-2] == sharding.length:
            attn_mask = sharding.local_part(attn_mask)
        return F.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, **options)
    if options.pop("enable_gqa", False):  # Not every kernel that takes a shifted diagonal takes this too.
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    runs = sharding.spans[sharding.axis.rank]
    outputs = []
    for (start, stop), queries in zip(runs, query.split([stop - start for start, stop in runs], -2), strict=True):
        mask = compat.causal_to_the_end(stop - start, stop)
        seen = key[..., :stop, :], value[..., :stop, :]
        outputs.append(F.scaled_dot_product_attention(queries, *seen, mask, dropout_p, **options))
    return torch.cat(outputs, -2)

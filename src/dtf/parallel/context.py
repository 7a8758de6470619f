"""Context parallelism: the blocks run on a part of each sequence, and attention gathers the keys and values.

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
from dtf.errors import UsageError
from dtf.parallel import blocks, dropout, exchange
from dtf.parallel.exchange import Spread, amplify
from dtf.parallel.trial import Trial, signature
from dtf.sampling.schedule import share


def zigzag(length: int, axis: Axis) -> Spread:
    """An early and a late run for each rank, so that causal attention costs them all the same."""
    runs = [share(length, number, 2 * axis.size) for number in range(2 * axis.size)]
    return Spread(axis, 1, [[(it.start, it.stop) for it in (runs[rank], runs[~rank])] for rank in range(axis.size)])


class SplitSequences:
    def __init__(self, module: nn.Module, stack: Sequence[blocks.Block], axis: Axis) -> None:
        self._axis = axis
        #: While set, every rank runs whole sequences.
        self.paused = False
        self._spread: Spread | None = None
        #: For each kind of block that has passed its trial: the dimension of each argument that follows the sequence.
        self._dims: dict[Any, dict[Any, int | None]] = {}
        self._inside = False
        # A call that skips the first block must not take the last call's split for its own.
        module.register_forward_pre_hook(lambda *_: setattr(self, "_spread", None))
        for block in stack:
            for layer in block.module.modules():
                if layer is not block.module and not type(layer).__module__.startswith("torch.nn."):
                    blocks.intercept(layer, self._recompute)
            ends = block is stack[0], block is stack[-1]
            blocks.intercept(block.module, partial(self._forward, block, signature(block.module), *ends))

    def _recompute(self, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A checkpoint inside a block runs its layers again in the backward pass, without the block's own call."""
        if self._inside or self._spread is None or not compat.in_backward():
            return forward(*args, **kwargs)
        with self._attending(self._spread):
            return forward(*args, **kwargs)

    @contextmanager
    def _attending(self, spread: Spread) -> Iterator[None]:
        self._inside = True
        try:
            with _Attention(spread):
                yield
        finally:
            self._inside = False

    def is_split(self, _: nn.Module) -> bool:
        return self._spread is not None

    def _forward(
        self, block: blocks.Block, kind: Any, first: bool, last: bool, forward: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        hidden = blocks.first_input(args, kwargs)
        if first:
            if not isinstance(hidden, Tensor) or hidden.dim() < 3:
                raise UsageError(f"Context parallelism needs {block.name} to take (batch, sequence, features) first.")
            too_short = hidden.shape[1] < 2 * self._axis.size
            self._spread = None if self.paused or too_short else zigzag(hidden.shape[1], self._axis)
        if (spread := self._spread) is None:
            return forward(*args, **kwargs)
        if kind not in self._dims:
            whole = hidden if first else spread.join(hidden.detach())
            self._try(block, kind, spread, forward, *blocks.with_first_input(whole, args, kwargs))
        if not first and hidden.shape[1] != spread.lengths[self._axis.rank]:
            raise UsageError(f"The sequence changed its length before {block.name}, so it cannot be split.")
        return self._run(self._dims[kind], spread, forward, first, last, *args, **kwargs)

    def _run(
        self, dims: dict[Any, Any], spread: Spread, forward: Any, first: bool, last: bool, /, *args: Any, **kwargs: Any
    ) -> Any:
        hidden = blocks.first_input(args, kwargs)

        def cut(name: Any, value: Any) -> Any:
            def own(tensor: Tensor) -> Tensor:
                if tensor.requires_grad:
                    tensor = exchange.share(amplify(tensor, 1 / self._axis.size), self._axis)
                key = name, tensor.dim()
                dim = dims[key] if key in dims else dims.setdefault(key, _sequence_dim(name, tensor, spread.length))
                return tensor if dim is None or tensor.shape[dim] != spread.length else spread.along(dim).own(tensor)

            if value is hidden:
                return spread.split(amplify(hidden, 1 / self._axis.size)) if first else hidden
            return map_tensors(own, value) if isinstance(value, Tensor | tuple | list | dict) else value

        args = tuple(cut(place, value) for place, value in enumerate(args))
        kwargs = {name: cut(name, value) for name, value in kwargs.items()}
        with self._attending(spread):
            output = forward(*args, **kwargs)
        return blocks.map_first_output(lambda it: spread.join(amplify(it, self._axis.size)), output) if last else output

    def _try(self, block: blocks.Block, kind: Any, spread: Spread, forward: Any, args: Any, kwargs: Any) -> None:
        dims: dict[Any, Any] = {}
        trial = Trial(block.module, self._axis, blocks.first_input(args, kwargs).device)
        expected = trial.run(forward, args, kwargs, gradients=False)
        split = partial(self._run, dims, spread, forward, True, True)
        if trial.differing(trial.attempt(split, args, kwargs, gradients=False), expected):
            raise UsageError(
                f"{block.name} gives another result on a split sequence. Under context parallelism, positions may "
                "meet only in F.scaled_dot_product_attention, and a block must get rotary angles as an argument. "
                'Change it so, or use "sharded" with activation checkpointing.'
            )
        self._dims[kind] = dims


def _sequence_dim(name: Any, tensor: Tensor, length: int) -> int | None:
    """Masks stay whole, for attention to cut by rows."""
    if (
        "mask" in str(name)
        or tensor.dtype == torch.bool
        or (tensor.dim() != 3 and tensor.shape[-2:] == (length, length) and tensor.dim() > 2)
    ):
        return None
    is_table = tensor.dim() == 2 and (tensor.is_floating_point() or tensor.is_complex())
    order = (0, 1) if is_table else (1, 2, 0)
    return next((dim for dim in order if dim < tensor.dim() and tensor.shape[dim] == length), None)


class _Attention(TorchFunctionMode):
    def __init__(self, spread: Spread) -> None:
        super().__init__()
        self._spread, self._has_gradients = spread.along(-2), torch.is_grad_enabled()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention:
            if self._has_gradients and not torch.is_grad_enabled():
                raise UsageError("Under context parallelism, a checkpoint inside a block needs use_reentrant=False.")
            attend = partial(_attend, self._spread, *args, **kwargs or {})
            rate = args[4] if len(args) > 4 else (kwargs or {}).get("dropout_p")
            return dropout.with_own_seed(self._spread.axis.rank, attend) if rate else attend()
        return func(*args, **kwargs or {})


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attend(
    spread: Spread,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    if key.shape[-2] != spread.lengths[spread.axis.rank]:
        raise UsageError("Context parallelism cannot attend to a cache or to another sequence. Use model.generate.")
    if torch.is_autocast_enabled(query.device.type):  # Before they travel, and before the causal bias checks them.
        query, key, value = (it.to(torch.get_autocast_dtype(query.device.type)) for it in (query, key, value))
    key, value = spread.gather(key), spread.gather(value)
    if not is_causal:
        if attn_mask is not None and attn_mask.dim() > 1 and attn_mask.shape[-2] == spread.length:
            attn_mask = spread.own(attn_mask)
        return F.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, **options)
    if options.pop("enable_gqa", False):  # Not every kernel that takes a shifted diagonal takes this too.
        key, value = (it.repeat_interleave(query.shape[-3] // it.shape[-3], -3) for it in (key, value))
    runs = spread.spans[spread.axis.rank]
    outputs = []
    for (start, stop), queries in zip(runs, query.split([stop - start for start, stop in runs], -2), strict=True):
        mask = compat.causal_to_the_end(stop - start, stop)
        seen = key[..., :stop, :], value[..., :stop, :]
        outputs.append(F.scaled_dot_product_attention(queries, *seen, mask, dropout_p, **options))
    return torch.cat(outputs, -2)

"""SplitSequence: hidden states that pass from one block to the next without being gathered."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtf.comm import compat
from dtf.comm.batches import map_tensors

#: These methods and properties give the same for a part as for the whole.
_SAME_FOR_A_PART = (
    *("dim", "is_floating_point", "element_size", "requires_grad_", "get_device"),
    *("ndim", "dtype", "device", "layout", "requires_grad", "is_cuda", "is_cpu", "is_meta", "is_nested"),
)


class Split(NamedTuple):
    """Whether context parallelism splits sequences of `length` positions, and whether tensor parallelism does too."""

    length: int
    context: bool = False
    tensor: bool = False


class SplitSequence(Tensor):
    """Stands for whole sequences, and holds this rank's part. The first operation that needs the rest gathers it.

    All the ranks that split a sequence run the same code, so they reach that operation together.
    """

    _split: Split
    _join: Callable[[Tensor, Split], Tensor]
    _whole: Tensor | None

    @staticmethod
    def of(part: Tensor, split: Split, join: Callable[[Tensor, Split], Tensor]) -> Tensor:
        """Wrap `part`, of which `join(part, split)` gives the whole."""
        wrapped = part.as_subclass(SplitSequence)
        wrapped._split, wrapped._join, wrapped._whole = split, join, None
        return wrapped

    @staticmethod
    def unwrap(hidden: Tensor) -> tuple[Tensor, Split]:
        """A plain tensor, and how that is split. Once gathered it stays so, since the whole may have been changed."""
        if isinstance(hidden, SplitSequence) and hidden._whole is None:
            return hidden.as_subclass(Tensor), hidden._split
        whole = SplitSequence.whole(hidden)
        return whole, Split(whole.shape[1])

    @staticmethod
    def whole(hidden: Tensor) -> Tensor:
        """The whole sequences, as a plain tensor."""
        if not isinstance(hidden, SplitSequence):
            return hidden
        if hidden._whole is None:
            with torch.enable_grad():  # One use may be a metric, and the next a loss.
                hidden._whole = hidden._join(hidden.as_subclass(Tensor), hidden._split)
        return hidden._whole

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first: Any = args[0] if args else None
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__":
            name = func.__self__.__name__
        if compat.in_backward():  # A reentrant checkpoint around a block detaches its input, and runs it again.
            is_alias = isinstance(first, cls) and (name == "detach" or _keeps_positions(name, args))
            return _on_part(func, args, kwargs, is_alias=is_alias)
        if isinstance(first, cls) and first._whole is None:
            if name in ("shape", "size"):
                rows, _, *features = first.as_subclass(Tensor).shape
                return func(torch.empty(rows, first._split.length, *features, device="meta"), *args[1:], **kwargs)
            if name in _SAME_FOR_A_PART or _keeps_positions(name, args):
                return _on_part(func, args, kwargs, is_alias=name not in _SAME_FOR_A_PART)
        args, kwargs = map_tensors(cls.whole, (args, kwargs))
        with compat.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)


def _on_part(func: Any, args: Any, kwargs: Any, *, is_alias: bool) -> Any:
    """Run `func` on this rank's part. With `is_alias`, its result is a part of the same sequences."""
    with compat.DisableTorchFunctionSubclass():
        result = func(*args, **kwargs)
    if is_alias and result is not args[0]:
        return SplitSequence.of(result, args[0]._split, args[0]._join)
    return result


def _keeps_positions(name: str, args: Any) -> bool:
    """Whether this method returns the same values at the same places."""
    if name == "__getitem__":
        indices = args[1] if isinstance(args[1], tuple) else (args[1],)
        return all(isinstance(index, slice) and index in (slice(None), slice(0, None)) for index in indices)
    return name == "to" or (name == "view_as" and args[1] is args[0])

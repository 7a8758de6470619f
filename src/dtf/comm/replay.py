"""The calls that made a meta tensor, and running them again on a real device. `deferred_init` records them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch

from dtf.comm import generators

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_COPIES = {"clone", "to", "double", "float", "half", "bfloat16"}


class Placeholder(Enum):
    """What stands for a meta tensor among a recorded call's arguments."""

    INPUT = "input"


@dataclass(frozen=True)
class View:
    """Where in which storage a tensor lies."""

    storage_id: int
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    is_conj: bool

    @classmethod
    def of(cls, tensor: torch.Tensor, storage_id: int) -> "View":
        """The place of `tensor`, whose storage has that number."""
        offset = int(tensor.storage_offset())
        return cls(storage_id, tensor.dtype, offset, tuple(tensor.size()), tensor.stride(), tensor.is_conj())

    def on(self, base: torch.Tensor) -> torch.Tensor:
        """The tensor at this place in the storage of `base`."""
        if base.dtype != self.dtype:
            length = base.untyped_storage().nbytes() // base.element_size()
            base = base.as_strided((length,), (1,), 0).view(self.dtype)
        tensor = base.as_strided(self.shape, self.stride, self.offset)
        return tensor if tensor.is_conj() == self.is_conj else tensor.conj()

    def empty(self, device: torch.device) -> torch.Tensor:
        """The tensor at this place in a new storage."""
        last = self.offset + sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
        return self.on(torch.empty(max(last + 1, 0), dtype=self.dtype, device=device))


@dataclass(frozen=True)
class Value:
    """A meta tensor at one moment: its place, and the last call that had written to its storage."""

    view: View
    writer: "Call"


@dataclass(eq=False, repr=False)
class Call:
    """A call of a torch function that made meta tensors or wrote to them. It keeps none of them alive."""

    number: int
    function: Callable[..., Any]
    #: The positional and the keyword arguments, with a placeholder for each of `inputs`.
    arguments: Any
    inputs: list[Value]
    #: The results that have a new storage, by their index among the returned tensors.
    created: dict[int, View]
    default_dtype: torch.dtype
    #: None if the generators had not been seeded yet.
    seed: int | None

    @property
    def is_blank(self) -> bool:
        """Whether its result is uninitialised memory, or a copy of that."""
        call = self
        while call.function.__name__ in _COPIES and call.inputs:
            call = call.inputs[0].writer
        return call.function.__name__ in _ALLOCATIONS


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """A copy of nested lists, tuples and dicts, with everything else in them changed."""
    if isinstance(value, list | tuple):
        items = [map_leaves(change, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {key: map_leaves(change, item) for key, item in value.items()}
    return change(value)


def leaf_tensors(value: Any) -> list[torch.Tensor]:
    """The tensors in nested lists, tuples and dicts, in the order of `map_leaves`."""
    if isinstance(value, torch.Tensor):
        return [value]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [tensor for item in items for tensor in leaf_tensors(item)]


def calls_behind(values: Iterable[Value]) -> list[Call]:
    """The calls that `values` depend on, in the order in which they were made."""
    found, pending = set[Call](), [value.writer for value in values]
    while pending:
        if (call := pending.pop()) not in found:
            found.add(call)
            pending += [value.writer for value in call.inputs]
    return sorted(found, key=lambda call: call.number)


def replay(values: Sequence[Value], device: torch.device) -> list[torch.Tensor]:
    """Real tensors for `values`. Floating-point elements that no call has set are NaN."""
    calls, default_dtype = calls_behind(values), torch.get_default_dtype()
    last_use = {value.view.storage_id: call for call in calls for value in call.inputs}
    wanted = {value.view.storage_id for value in values}
    bases: dict[int, torch.Tensor] = {}
    try:
        with torch.no_grad(), device, generators.preserved(device):
            for call in calls:
                _run(call, bases, device)
                for storage_id in {value.view.storage_id for value in call.inputs} - wanted:
                    if last_use[storage_id] is call:
                        del bases[storage_id]
    finally:
        torch.set_default_dtype(default_dtype)
    return [value.view.on(bases[value.view.storage_id]) for value in values]


def blank_like(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A real tensor of NaNs, or of zeros where the dtype has no NaN."""
    return _blanked(torch.empty(tensor.shape, dtype=tensor.dtype, device=device))


def _blanked(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.fill_(torch.nan if tensor.is_floating_point() or tensor.is_complex() else 0)


def _run(call: Call, bases: dict[int, torch.Tensor], device: torch.device) -> None:
    inputs = (value.view.on(bases[value.view.storage_id]) for value in call.inputs)

    def real(leaf: Any) -> Any:
        if leaf is Placeholder.INPUT:
            return next(inputs)
        if isinstance(leaf, torch.Tensor):
            return leaf.to(device, copy=True)
        return device if isinstance(leaf, str | torch.device) and str(leaf) == "meta" else leaf

    args, kwargs = map_leaves(real, call.arguments)
    assert call.seed is not None
    generators.seed(call.seed, device)
    torch.set_default_dtype(call.default_dtype)
    results = leaf_tensors(call.function(*args, **kwargs))
    for index, view in call.created.items():
        result = _blanked(results[index]) if call.function.__name__ in _ALLOCATIONS else results[index]
        if View.of(result, view.storage_id) != view:  # A real kernel may choose other strides than the meta one.
            result = view.empty(device).copy_(result)
        bases[view.storage_id] = result

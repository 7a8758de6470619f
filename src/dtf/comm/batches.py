"""Batches and outputs: tensors nested in whatever containers a script uses."""

import copy
import dataclasses
import zlib
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

#: The label of a token that is not to be predicted, as in torch's cross-entropy and in Transformers.
IGNORED = -100


def map_tensors(change: Callable[[torch.Tensor], Any], value: Any, other: Callable[[Any], Any] | None = None) -> Any:
    """`value` with its tensors changed, in containers of the same types. `other` gets every other leaf."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, PackedSequence):  # Its batch_sizes must stay as they are, on the CPU.
        data, *indices = map_tensors(change, [value.data, value.sorted_indices, value.unsorted_indices])
        return PackedSequence(data, value.batch_sizes, *indices)
    if isinstance(value, list | tuple):
        items = [map_tensors(change, item, other) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        fields = dict(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    else:
        return other(value) if other else value
    changed = {key: new for key, old in fields.items() if (new := map_tensors(change, old, other)) is not old}
    if not changed:
        return value
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return {**fields, **changed}
    result = copy.copy(value)
    for key, new in changed.items():
        if isinstance(result, MutableMapping):
            result[key] = new
        else:
            object.__setattr__(result, key, new)
    return result


def tensors_in(value: Any) -> list[torch.Tensor]:
    """The tensors in `value`, in the order in which `map_tensors` visits them."""
    found: list[torch.Tensor] = []
    map_tensors(lambda tensor: found.append(tensor) or tensor, value)  # type: ignore[func-returns-value]
    return found


def copy_batch(batch: Any) -> Any:
    """A copy that a script may change, as with `batch.pop("labels")`, while the batch itself stays as it is."""
    return copy.copy(map_tensors(torch.Tensor.clone, batch))


def to_device(batch: Any, device: torch.device) -> Any:
    """Move a batch to `device`. A copy to a CUDA device does not block the host."""

    def move(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.device == device:
            return tensor
        if device.type == "cuda" and tensor.is_cpu and tensor.layout == torch.strided:
            # Only a copy from pinned memory leaves the host free to run ahead.
            pinned = tensor if tensor.requires_grad or tensor.is_pinned() else tensor.contiguous().pin_memory()
            return pinned.to(device, non_blocking=True)
        return tensor.to(device)

    def move_other(value: Any) -> Any:  # Such as a batch of graphs.
        movable = callable(getattr(type(value), "to", None)) and not isinstance(value, torch.nn.Module)
        return value.to(device) if movable else value

    return map_tensors(move, batch, None if device.type == "cpu" else move_other)


def fingerprint(value: Any) -> int | None:
    """A checksum of the data in `value`, to compare across ranks; None if it has none that can be read."""
    parts: list[bytes] = []

    def note_tensor(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_meta and tensor.layout == torch.strided:
            parts.append(raw_bytes(tensor).tobytes())
        return tensor

    def note_other(leaf: Any) -> Any:
        if isinstance(leaf, str | bytes | int | float):
            parts.append(repr(leaf).encode(errors="replace"))
        elif hasattr(leaf, "__array_interface__") and (array := np.asarray(leaf)).dtype != object:
            parts.append(array.tobytes())
        return leaf

    map_tensors(note_tensor, value, note_other)
    return zlib.crc32(b"".join(parts)) if parts else None


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A view that any backend can move, whatever the dtype."""
    return tensor.view(-1).view(torch.uint8)


def raw_bytes(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    """The tensor's bytes as a NumPy array on the host. It shares memory with a contiguous CPU tensor."""
    return as_bytes(tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()).numpy()


def count_samples(batch: Any) -> int | None:
    """The length of a collated batch: that of its first tensor, or else of its first list of plain values."""
    lengths = [len(tensor) for tensor in tensors_in(batch) if tensor.dim()]
    while not lengths and isinstance(batch, Mapping) and batch:
        batch = next(iter(batch.values()))
    return lengths[0] if lengths else len(batch) if hasattr(batch, "__len__") else None

"""Which part of a whole tensor a rank holds. Under a split layout, each parameter carries its `ShardSpec`."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from dtf.comm import compat, marks

Span = tuple[int, int]
_Box = tuple[slice, ...]


@dataclass(frozen=True)
class ShardSpec:
    """The indices of a whole tensor that one rank holds."""

    #: Of the whole.
    shape: tuple[int, ...]
    #: For each dimension, the runs of indices that are held, end to end.
    spans: tuple[tuple[Span, ...], ...]

    @staticmethod
    def whole(shape: Sequence[int]) -> "ShardSpec":
        """The spec of a tensor that is not split."""
        return ShardSpec(tuple(shape), tuple(((0, length),) for length in shape))

    @property
    def local_shape(self) -> tuple[int, ...]:
        return tuple(sum(stop - start for start, stop in runs) for runs in self.spans)

    def narrowed(self, dim: int, wanted: Sequence[Span]) -> "ShardSpec":
        """A piece of this piece. `wanted` counts within what is held."""
        runs = [
            (whole.start + max(start, held.start) - held.start, whole.start + min(stop, held.stop) - held.start)
            for start, stop in wanted
            for whole, held in _paired(self.spans[dim])
            if max(start, held.start) < min(stop, held.stop)
        ]
        return ShardSpec(self.shape, (*self.spans[:dim], tuple(runs), *self.spans[dim + 1 :]))

    def cut(self, whole: torch.Tensor, device: torch.device | str) -> torch.Tensor:
        """A copy of this piece of `whole`."""
        held = whole.new_empty(self.local_shape, device=device)
        for outer, inner in self._boxes():
            held[inner] = whole[outer]
        return held

    def place(self, held: torch.Tensor, whole: torch.Tensor) -> None:
        """Copy `held`, the values of this piece, to their places in `whole`."""
        for outer, inner in self._boxes():
            whole[outer] = held[inner]

    def _boxes(self) -> Iterator[tuple[_Box, _Box]]:
        for pairs in itertools.product(*map(_paired, self.spans)):
            yield tuple(whole for whole, _ in pairs), tuple(held for _, held in pairs)


def _paired(runs: Sequence[Span]) -> list[tuple[slice, slice]]:
    ends = itertools.accumulate(stop - start for start, stop in runs)
    return [
        (slice(start, stop), slice(end - (stop - start), end)) for (start, stop), end in zip(runs, ends, strict=True)
    ]


def covers(parts: Collection[ShardSpec]) -> bool:
    """Whether these pieces of one tensor hold every element of it between them."""
    # One cell for each box between the pieces' edges, and not for each element.
    edges = [
        sorted({0, length, *(edge for part in parts for run in part.spans[dim] for edge in run)})
        for dim, length in enumerate(next(iter(parts)).shape)
    ]
    cells = [{edge: cell for cell, edge in enumerate(found)} for found in edges]
    held = np.zeros([len(found) - 1 for found in edges], bool)
    for part in parts:
        for box in itertools.product(*part.spans):
            held[tuple(slice(cell[start], cell[stop]) for cell, (start, stop) in zip(cells, box, strict=True))] = True
    return bool(held.all())


def chunk(length: int, rank: int, size: int) -> Span:
    """A rank's run of `length` items, as FSDP and DTensor cut them."""
    each = -(-length // size)
    return min(rank * each, length), min((rank + 1) * each, length)


def piece_of(tensor: Any) -> ShardSpec | None:
    """The piece that dtf has marked the tensor with, or else the one that a DTensor's placements give."""
    piece: ShardSpec | None = getattr(tensor, marks.PIECE, None)
    if piece is not None or not compat.is_dtensor(tensor):
        return piece
    from torch.distributed.tensor import Shard

    piece, mesh = ShardSpec.whole(tensor.shape), tensor.device_mesh
    for axis, placement in enumerate(tensor.placements):
        if type(placement) is Shard:
            run = chunk(piece.local_shape[placement.dim], mesh.get_local_rank(axis), mesh.size(axis))
            piece = piece.narrowed(placement.dim, [run])
        elif not placement.is_replicate():
            return None
    return piece


def mark(tensor: torch.Tensor, piece: ShardSpec) -> torch.Tensor:
    """Record on a tensor which piece of the whole it is, and return the tensor."""
    vars(tensor)[marks.PIECE] = piece
    return tensor


def whole_shape(tensor: torch.Tensor) -> tuple[int, ...]:
    """The shape that a tensor had before it was split."""
    piece = piece_of(tensor)
    return tuple(tensor.shape) if piece is None else piece.shape


@dataclass(frozen=True)
class _Record:
    """What wrapping did to one layer's own tensors, by their keys in the layer."""

    pieces: dict[str, ShardSpec]
    absent: dict[str, tuple[int, ...]]
    #: The name under which `model_unset` lists the tensor while it has no values.
    unset: dict[str, str]
    model_unset: set[str]


def record_in_layers(model: nn.Module, absent_shapes: dict[str, tuple[int, ...]]) -> None:
    """Note in each layer of a wrapped model what it holds, so that this is known under any parent and any name."""
    if vars(model).get(marks.LAYOUT) is not None or unset(model):
        _record(model, absent_shapes)


def _record(model: nn.Module, absent_shapes: dict[str, tuple[int, ...]]) -> None:
    if marks.RECORD in vars(model):
        return
    sizes, model_unset = vars(model).get(marks.LAYOUT), vars(model).setdefault(marks.UNSET, set())
    unset_names = {id(tensor): name for name, _, _, tensor in _slots(model)}
    unset_names |= {id(tensor): name for name, _, _, tensor in _slots(model) if name in model_unset}
    elsewhere: dict[str, dict[str, tuple[int, ...]]] = {}
    for name, shape in absent_shapes.items():
        path, _, key = name.rpartition(".")
        elsewhere.setdefault(path, {})[key] = shape
    for path, layer in model.named_modules():
        own = _own_tensors(layer)
        record = vars(layer)[marks.RECORD] = _Record(
            pieces={key: piece for key, tensor in own.items() if (piece := piece_of(tensor))},
            absent=elsewhere.get(path, {}),
            unset={key: unset_names[id(tensor)] for key, tensor in own.items() if id(tensor) in unset_names},
            model_unset=model_unset,
        )
        if sizes is not None:
            vars(layer)[marks.LAYOUT] = sizes
        if record.pieces:
            layer.register_state_dict_post_hook(_mark_again)


def _mark_again(layer: nn.Module, *_: Any) -> None:
    """A sharded parameter loses its mark in `.to(dtype)`, and so does any that the script makes anew."""
    record = vars(layer).get(marks.RECORD)
    for key, piece in record.pieces.items() if record else ():
        tensor = _own_tensors(layer).get(key)
        if tensor is not None and (compat.is_dtensor(tensor) or tensor.shape != piece.shape):
            mark(tensor, piece)


def _own_tensors(layer: nn.Module) -> dict[str, Any]:
    return {**compat.parameter_table(layer), **compat.buffer_table(layer)}


def _slots(module: nn.Module) -> Iterator[tuple[str, nn.Module, str, torch.Tensor]]:
    for path, layer in module.named_modules(remove_duplicate=False):
        for key, tensor in _own_tensors(layer).items():
            if tensor is not None:
                yield _join(path, key), layer, key, tensor


def _join(path: str, key: str) -> str:
    """The name in a state, without the wrappers of compiled modules."""
    return compat.uncompiled_name(f"{path}.{key}".removeprefix("."))


def layout(module: nn.Module) -> dict[str, int] | None:
    """The ranks of each kind of parallelism, if the module is a split model, lies in one or contains one."""
    return next((vars(layer)[marks.LAYOUT] for layer in module.modules() if marks.LAYOUT in vars(layer)), None)


def is_split(module: nn.Module) -> bool:
    """Whether a rank may lack a part of the module."""
    return layout(module) is not None or any(map(compat.is_dtensor, module.parameters()))


def absent_from(layer: nn.Module) -> dict[str, tuple[int, ...]]:
    """The keys and shapes of the layer's own tensors that only other pipeline stages hold."""
    record: _Record | None = vars(layer).get(marks.RECORD)
    return {} if record is None else record.absent


def absent(module: nn.Module) -> dict[str, tuple[int, ...]]:
    """The names and shapes in a module's state that only other pipeline stages hold."""
    layers = module.named_modules(remove_duplicate=False)
    return {_join(path, key): shape for path, layer in layers for key, shape in absent_from(layer).items()}


def unset(module: nn.Module) -> set[str]:
    """The names of a wrapped model's tensors that were neither initialised nor loaded, or whose load failed."""
    return vars(module).get(marks.UNSET, set())  # type: ignore[no-any-return]


def without_values(module: nn.Module) -> set[str]:
    """The names of any module's tensors that are on the meta device, or unset in the model that they belong to."""
    found = set()
    for name, layer, key, tensor in _slots(module):
        record = vars(layer).get(marks.RECORD)
        if tensor.is_meta or (record is not None and record.unset.get(key) in record.model_unset):
            found.add(name)
    return found


def note_loaded(module: nn.Module, names: Iterable[str]) -> None:
    """Tell the model that these tensors of one of its modules have values."""
    loaded = set(names)
    for name, layer, key, _ in _slots(module):
        if name in loaded and (record := vars(layer).get(marks.RECORD)) is not None:
            record.model_unset.discard(record.unset.get(key))


def note_half_loaded(module: nn.Module, names: Collection[str]) -> None:
    """Tell the model that these tensors are a mix of old and new values, and so count as unset."""
    for layer in module.modules():
        if marks.GRAD_SYNC in vars(layer):
            _record(layer, {})
    for name, layer, key, _ in _slots(module):
        if name in names and (record := vars(layer).get(marks.RECORD)) is not None and key in record.unset:
            record.model_unset.add(record.unset[key])

"""Which part of a whole tensor a rank holds. Under a split layout, each parameter carries its `ShardSpec`."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from dtf.checkpoint.format.shard_spec import ShardSpec, chunk
from dtf.comm import compat, marks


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

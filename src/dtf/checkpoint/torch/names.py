"""Modules and optimizers as state under the plain model's own names."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from dtf.checkpoint.format.shard_spec import ShardSpec
from dtf.checkpoint.torch import pieces
from dtf.comm import compat, marks
from dtf.comm.batches import map_tensors
from dtf.compress.codec_state import CodecState
from dtf.compress.reducer import Reducer
from dtf.errors import DtfError

#: By name, the piece of a tensor that this rank holds; None if other stages hold it. Whole ones are left out.
Wanted = dict[str, ShardSpec | None]


def unwrap(module: nn.Module) -> nn.Module:
    """`module` without dtf's and torch's wrappers."""
    while True:
        if (inner := compat.uncompiled(module)) is not module:
            module = inner
        elif isinstance(module, DistributedDataParallel | nn.DataParallel) or marks.grad_sync_of_wrapper(module):
            module = module.get_submodule("module")
        else:
            return module


def module_state(module: nn.Module) -> dict[str, Any]:
    """A module's live `state_dict`, under plain names. Tied names have the very same parameter."""
    return {compat.uncompiled_name(name): value for name, value in unwrap(module).state_dict(keep_vars=True).items()}


def named_parameters(module: nn.Module, number: int) -> dict[str, torch.Tensor]:
    """The parameters of an unwrapped model, by their names in a checkpoint. `number` is its place among the models."""
    return {f"{number}/{compat.uncompiled_name(name)}": parameter for name, parameter in module.named_parameters()}


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    """The parameters of all of an optimizer's groups."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def pieces_wanted(module: nn.Module) -> Wanted:
    """The parts of a module's tensors that this rank loads."""
    held = {name: piece for name, value in module_state(module).items() if (piece := pieces.piece_of(value))}
    return {**dict.fromkeys(pieces.absent(unwrap(module))), **held}


def settle(asked: Iterable[tuple[str, ShardSpec | None]]) -> Wanted:
    """Merge requests into one for each array. Where tied names want different pieces, the whole is loaded."""
    wishes: dict[str, set[ShardSpec]] = {}
    for name, piece in asked:
        wishes.setdefault(name, set()).update([piece] if piece else [])
    return {name: next(iter(held), None) for name, held in wishes.items() if len(held) < 2}


def check_fit(module: nn.Module, stored: Mapping[str, Any], source: str, *, partial: bool = False) -> None:
    """Raise unless `stored` can be loaded whole, so that no model is ever left half loaded."""
    others = pieces.absent(unwrap(module))
    live = {**{name: torch.empty(shape, device="meta") for name, shape in others.items()}, **module_state(module)}
    flexible = {id(tensor) for layer in module.modules() for tensor in compat.sized_when_loaded(layer)}
    given = {id(live[name]) for name in stored if name in live}
    problems = [f"{name} is not in the model" for name in stored if name not in live]
    for name, value in live.items():
        if name not in stored:
            if not partial and id(value) not in given:
                problems.append(f"{name} is missing")
        elif isinstance(value, torch.Tensor) and id(value) not in flexible:
            theirs, ours = pieces.whole_shape(stored[name]), pieces.whole_shape(value)
            if theirs != ours:
                problems.append(f"{name} has shape {list(theirs)}, not {list(ours)}")
    if problems:
        more = f", and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise DtfError(f"{source} does not fit this model: {'; '.join(problems[:3])}{more}. Build the model as it was.")


def load_module(module: nn.Module, stored: Iterable[tuple[str, Any]]) -> None:
    """Load named tensors into a module. Pieces, and parameters that no load hook sees, go in place as they arrive."""
    module = unwrap(module)
    live = module.state_dict(keep_vars=True)
    keys, loaded = {compat.uncompiled_name(key): key for key in live}, set()
    hooked = {id(p) for layer in filter(compat.customises_loading, module.modules()) for p in layer.parameters()}
    plain = {key for key, tensor in live.items() if type(tensor) is nn.Parameter and id(tensor) not in hooked}
    state = {}
    for name, value in stored:
        if (key := keys.get(name)) is None:
            continue
        loaded.add(id(live[key]))
        if piece := pieces.piece_of(live[key]):
            _fill(live[key].detach(), value, piece)
        elif key in plain and type(value) is torch.Tensor and value.shape == live[key].shape:
            state[key] = live[key].detach().copy_(value.detach())  # So that it is not reported as missing.
        else:
            state[key] = value
        del value  # Before the next one is read.
    pieces.unset(module).difference_update(key for key in live if id(live[key]) in loaded)
    compat.load_state_dict(module, compat.with_versions_of(state, live))
    drop_residuals(module)


def grad_sync_of(module: nn.Module) -> Any:
    """The `GradSync` that keeps an unwrapped module equal on all ranks; None if no DistributedModel has wrapped it."""
    return vars(module).get(marks.GRAD_SYNC)


def reducer_of(module: nn.Module) -> Reducer:
    """The reducer of an unwrapped module's gradients; an idle one if no DistributedModel has wrapped it."""
    return getattr(grad_sync_of(module), "reducer", None) or Reducer.idle()


def drop_residuals(module: nn.Module) -> None:
    """Forget compression's error feedback, which belongs to the weights from before a load."""
    reducer_of(module).memory = CodecState()


def _fill(target: torch.Tensor, stored: torch.Tensor, piece: ShardSpec | None) -> torch.Tensor:
    compat.local(target).copy_(stored if piece is None or pieces.piece_of(stored) else piece.cut(stored, stored.device))
    return target


def optimizer_state(optimizer: torch.optim.Optimizer, names: Mapping[int, str]) -> dict[str, Any]:
    """An optimizer's `state_dict`, with each parameter's name (from `names`, by id) in place of its number."""
    for parameter, values in optimizer.state.items():
        if piece := pieces.piece_of(parameter):
            for value in values.values():
                if isinstance(value, torch.Tensor) and value.shape == parameter.shape:
                    pieces.mark(value, piece)
    # Torch keeps the state of a parameter that has left its group, in case it comes back, but cannot pack it.
    held = set(map(id, parameters_of(optimizer)))
    outside = [key for key in optimizer.state if isinstance(key, torch.Tensor) and id(key) not in held]
    left = {parameter: optimizer.state.pop(parameter) for parameter in outside}
    try:
        state = optimizer.state_dict()
    finally:
        optimizer.state.update(left)
    state = _rename(state, _names_by_number(optimizer, state, names))
    state["state"] |= {names[id(parameter)]: values for parameter, values in left.items() if id(parameter) in names}
    return state


def with_names(stored: dict[str, Any], optimizer: torch.optim.Optimizer, names: Mapping[int, str]) -> dict[str, Any]:
    """A plain `state_dict` of that optimizer, in the form of `optimizer_state`."""
    numbers = {number: number for group in stored["param_groups"] for number in group["params"]}
    return _rename(stored, numbers | _names_by_number(optimizer, optimizer.state_dict(), names))


def laid_out_like(parameter: torch.Tensor | None, values: Any) -> Any:
    """A parameter's stored optimizer state, cut and strided like the parameter.

    Files hold contiguous tensors, but fused optimizers pair state with a parameter by its place in memory.
    """
    if parameter is None or (pieces.piece_of(parameter) is None and parameter.is_contiguous()):
        return values

    def lay_out(value: torch.Tensor) -> torch.Tensor:
        is_like = pieces.whole_shape(value) == pieces.whole_shape(parameter)
        return filled_like(parameter, value, value.dtype) if is_like else value

    return map_tensors(lay_out, values)


def filled_like(parameter: torch.Tensor, stored: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """This rank's piece of `stored`, on the parameter's device and with its layout."""
    return _fill(torch.empty_like(parameter, dtype=dtype), stored, pieces.piece_of(parameter))


def _names_by_number(
    optimizer: torch.optim.Optimizer, state: dict[str, Any], names: Mapping[int, str]
) -> dict[Any, Any]:
    return {
        number: names.get(id(parameter), number)
        for packed, group in zip(state["param_groups"], optimizer.param_groups, strict=True)
        for number, parameter in zip(packed["params"], group["params"], strict=True)
    }


def _rename(state: dict[str, Any], new: Mapping[Any, Any]) -> dict[str, Any]:
    return {
        **state,
        "state": {new.get(key, key): value for key, value in state["state"].items()},
        "param_groups": [{**group, "params": [new[key] for key in group["params"]]} for group in state["param_groups"]],
    }

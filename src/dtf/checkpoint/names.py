"""Modules and optimizers as state under the plain model's own names."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from dtf.comm import compat
from dtf.comm.batches import map_tensors
from dtf.errors import DtfError


def plain(name: str) -> str:
    return name.replace("_orig_mod.", "")


def unwrap(module: nn.Module) -> nn.Module:
    """`module` without torch's own wrappers. A DistributedModel already shows its module's names."""
    while isinstance(module, DistributedDataParallel | nn.DataParallel) or "_orig_mod" in module._modules:
        module = module.get_submodule("_orig_mod" if "_orig_mod" in module._modules else "module")
    return module


def module_state(module: nn.Module) -> dict[str, Any]:
    """The live state. Tied names have the very same parameter."""
    return {plain(name): value for name, value in unwrap(module).state_dict(keep_vars=True).items()}


def check_fit(module: nn.Module, stored: Mapping[str, Any], source: str, *, partial: bool = False) -> None:
    """Raise unless `stored` can be loaded whole, so that no model is ever left half loaded."""
    live = module_state(module)
    flexible = {id(tensor) for layer in module.modules() for tensor in compat.sized_when_loaded(layer)}
    given = {id(live[name]) for name in stored if name in live}
    problems = [f"{name} is not in the model" for name in stored if name not in live]
    for name, value in live.items():
        if name not in stored:
            if not partial and id(value) not in given:
                problems.append(f"{name} is missing")
        elif isinstance(value, torch.Tensor) and id(value) not in flexible and value.shape != stored[name].shape:
            problems.append(f"{name} has shape {list(stored[name].shape)}, not {list(value.shape)}")
    if problems:
        more = f", and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise DtfError(f"{source} does not fit this model: {'; '.join(problems[:3])}{more}. Build the model as it was.")


def load_module(module: nn.Module, stored: Mapping[str, Any]) -> None:
    module = unwrap(module)
    live = module.state_dict()
    state: Any = OrderedDict((name, stored[plain(name)]) for name in live if plain(name) in stored)
    state._metadata = getattr(live, "_metadata", None)  # Without it, layers take the state for an old format.
    module.load_state_dict(state, strict=False)


def optimizer_state(optimizer: torch.optim.Optimizer, names: Mapping[int, str]) -> dict[str, Any]:
    """Its `state_dict`, with each parameter's name (from `names`, by id) in place of its number."""
    state = optimizer.state_dict()
    return _rename(state, _names_by_number(optimizer, state, names))


def numbered_state(
    optimizer: torch.optim.Optimizer, stored: dict[str, Any], names: Mapping[int, str], source: str
) -> dict[str, Any]:
    """The inverse of `optimizer_state`, ready for `load_state_dict`."""
    live = optimizer.state_dict()
    named = _names_by_number(optimizer, live, names)
    groups = [group["params"] for group in _rename(live, named)["param_groups"]]
    if [set(group) for group in groups] != [set(group["params"]) for group in stored["param_groups"]]:
        raise DtfError(f"{source} has other parameter groups than this optimizer. Build the optimizer as it was.")
    ordered = [{**group, "params": order} for group, order in zip(stored["param_groups"], groups, strict=True)]
    parameters = {names.get(id(p)): p for group in optimizer.param_groups for p in group["params"]}
    state = {name: _laid_out_like(parameters.get(name), values) for name, values in stored["state"].items()}
    numbers = {name: number for number, name in named.items()}
    return _rename({**stored, "state": state, "param_groups": ordered}, numbers)


def _laid_out_like(parameter: torch.Tensor | None, values: Any) -> Any:
    """Files hold contiguous tensors, but fused optimizers pair state with a parameter by its place in memory."""
    if parameter is None or parameter.is_contiguous():
        return values

    def lay_out(value: torch.Tensor) -> torch.Tensor:
        if value.shape != parameter.shape:
            return value
        return torch.empty_like(parameter, dtype=value.dtype, device=value.device).copy_(value)

    return map_tensors(lay_out, values)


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

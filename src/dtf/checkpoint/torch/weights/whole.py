"""A module as one process would hold it, whichever ranks hold its tensors."""

from collections.abc import Collection, Iterable, Mapping
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from dtf.checkpoint.torch import names, pieces
from dtf.checkpoint.torch.snapshot import aliases_in
from dtf.checkpoint.torch.transfer import TensorGather, scatter
from dtf.comm import compat, marks
from dtf.comm.world import island
from dtf.errors import UsageError
from dtf.rpc import control

#: What dtf puts in place of a layer's methods.
_REPLACED = ("forward", "merge", "unmerge", "save_pretrained")


class WholeState:
    """The state of a module, split or not. All ranks make one together, and then call its methods alike."""

    def __init__(self, module: nn.Module) -> None:
        self._arrays = TensorGather(tensor_state(module), split=pieces.is_split(module))
        self.headers = self._arrays.headers

    def on_every_rank(self) -> dict[str, torch.Tensor]:
        """A copy of all the tensors, on the CPU of every rank."""
        gathered = dict(zip(self.headers, list(self._arrays.tensors(self.headers)), strict=False))
        return dict(scatter(self.headers, lambda name: gathered.pop(name).clone(), {}))


def tensor_state(module: nn.Module) -> dict[str, torch.Tensor]:
    """A module's live state; an error if it holds anything but tensors."""
    live = names.module_state(module)
    for name, value in live.items():
        if not isinstance(value, torch.Tensor):
            raise UsageError(f"{name} is not a tensor, so safetensors cannot hold it. Use a Checkpointer.")
    return live


def without_values(module: nn.Module) -> set[str]:
    """The names of the tensors that were never given values. Call it on every rank."""
    return set(of_all_stages(module, dict.fromkeys(pieces.without_values(module))))


def require_values(wanted: Iterable[str], unset: Collection[str]) -> None:
    """Refuse tensors that are among those `without_values`."""
    if name := next((name for name in wanted if name in unset), None):
        raise UsageError(
            f"{name} was built on the meta device or a dtf.load of it failed, so it has no values. Wrap the model "
            "in dtf.DistributedModel if it is not, and load them with dtf.load."
        )


def tied_names(module: nn.Module) -> dict[str, str]:
    """For each further name of a tied parameter, its first name. Call it on every rank."""
    return of_all_stages(module, aliases_in(names.module_state(module)))


def of_all_stages(module: nn.Module, own: dict[str, Any]) -> dict[str, Any]:
    """The entries of `own` on all ranks of a split module, since pipeline stages differ. Call it on every rank."""
    if (pieces.layout(module) is None) or control.current().size == 1:
        return own
    merged: dict[str, Any] = control.current().gather_and_broadcast(
        "the listing of a model's tensors", own, lambda sent: {name: part[name] for part in sent for name in part}
    )
    return merged


def unsplit_copy(module: nn.Module, values: Mapping[str, torch.Tensor] | None = None) -> Any:
    """A copy of the module as it was before it was split, for Transformers' and PEFT's functions to work on.

    Its state is on the meta device, apart from `values`. Its layers share all other attributes with the module's.
    """
    given, stored = values or {}, names.module_state(module)
    copies: dict[int, torch.Tensor] = {}

    def whole(name: str, tensor: torch.Tensor, is_parameter: bool) -> torch.Tensor:
        if id(tensor) not in copies:
            value = given.get(name)
            if value is None:
                value = torch.empty(pieces.whole_shape(tensor), dtype=tensor.dtype, device="meta")
            copies[id(tensor)] = nn.Parameter(value, requires_grad=False) if is_parameter else value
        return copies[id(tensor)]

    def copy(layer: nn.Module, prefix: str) -> nn.Module:
        layer = names.unwrap(layer)
        unsplit = compat.copy_without_hooks(
            layer, lambda key: key not in _REPLACED and not key.startswith(marks.PREFIX)
        )
        parameters, buffers = compat.parameter_table(unsplit), compat.buffer_table(unsplit)
        children = compat.child_table(unsplit)
        for table in (parameters, buffers):
            for key, tensor in table.items():
                if prefix + key in stored:
                    table[key] = whole(prefix + key, tensor, table is parameters)
        for key in pieces.absent_from(layer):
            parameters[key] = whole(prefix + key, vars(unsplit).pop(key), True)
        for key, child in children.items():
            if child is not None:
                children[key] = copy(child, f"{prefix}{key}.")
        return unsplit

    return copy(module, "")


@torch.no_grad()
def call_on_whole(layer: nn.Module, method: str, /, *args: Any, **kwargs: Any) -> None:
    """Run a method that changes a split layer's weights on whole ones, and keep this rank's pieces of the result."""
    state = WholeState(layer)
    require_values(state.headers, without_values(layer))
    unsplit = unsplit_copy(layer, {name: tensor.to(island().device) for name, tensor in state.on_every_rank().items()})
    before = dict(vars(unsplit))
    getattr(unsplit, method)(*args, **kwargs)
    vars(layer).update({key: value for key, value in vars(unsplit).items() if value is not before.get(key)})
    names.load_module(layer, ((name, attrgetter(name)(unsplit)) for name in state.headers))

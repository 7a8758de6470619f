"""Values from the layers' own initialisers, for meta tensors whose record gives none."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from dtf.comm import compat
from dtf.comm.deferred_init import is_recorded, value_of
from dtf.comm.replay import Value
from dtf.log import get_logger
from dtf.parallel import blocks

log = get_logger()

#: The kinds of `init_lora_weights` that read neither the base model's weights nor data.
_PLAIN_LORA = (True, False, "gaussian", "orthogonal")


def find_values(module: nn.Module) -> dict[str, Value | None]:
    """How to make each of the module's meta tensors, by name; None where that is not known."""
    tensors = {name: tensor for name, _, _, tensor in blocks.slots(module) if tensor.is_meta}
    values = {name: value_of(tensor) for name, tensor in tensors.items()}
    adapters = _lora_values(module)
    unrecorded = {name for name, tensor in tensors.items() if not is_recorded(tensor)} - adapters.keys()
    blank = {name for name, value in values.items() if value and value.writer.is_blank} - adapters.keys()
    if unrecorded or blank:
        initialised, writes = _initialise(module, unrecorded | blank)
        # Other writes than those of the initialisers show that the script has set values of its own.
        untouched = {name for name in unrecorded if _writes_to(tensors[name]) == writes[name]}
        values |= {name: initialised[name] for name in untouched | blank}
        if untouched:
            log.info(
                "%d tensors, such as %s, get their values from their layers' initialisers. For those that __init__ "
                'sets, build the model inside `with torch.device("meta")`, after importing dtf.',
                *(len(untouched), min(untouched)),
            )
    return values | adapters


def _writes_to(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else compat.version(tensor)


@contextmanager
def _blank_tensors(module: nn.Module) -> Iterator[None]:
    """A recorded block in which the module's layers hold new meta tensors in place of their own."""
    with ExitStack() as stack, torch.device("meta"), torch.no_grad():
        blanks: dict[int, torch.Tensor] = {}
        for _, layer, key, tensor in list(blocks.slots(module)):
            blank = torch.empty(tensor.shape, dtype=tensor.dtype)
            blank = nn.Parameter(blank, requires_grad=False) if key in compat.parameter_table(layer) else blank
            stack.callback(blocks.put, layer, key, tensor)
            blocks.put(layer, key, blanks.setdefault(id(tensor), blank))
        yield


def _initialise(module: nn.Module, names: set[str]) -> tuple[dict[str, Value | None], dict[str, int]]:
    """What the initialisers give these tensors, and how often building the model has them write to each."""
    paths = {name.rsplit(".", depth)[0] for name in names for depth in range(1, name.count(".") + 1)}
    layers = list(_innermost_first(module, "", None, paths))
    with _blank_tensors(module):
        for layer, _ in layers:
            for method in compat.RESET_METHODS:
                if hasattr(type(layer), method):
                    getattr(layer, method)()
        for layer, owner in layers:
            if owner is not None and not _is_of_transformers(owner):
                owner._init_weights(layer)
        writes = {name: compat.version(tensor) for name, _, _, tensor in blocks.slots(module)}
        for layer, owner in layers:
            if _is_of_transformers(owner):  # Such a model leaves this out on the meta device.
                owner._init_weights(layer)
        return {name: value_of(tensor) for name, _, _, tensor in blocks.slots(module)}, writes


def _is_of_transformers(model: Any) -> bool:
    return hasattr(type(model), "initialize_weights")


def _innermost_first(layer: nn.Module, path: str, owner: Any, paths: set[str]) -> Iterator[tuple[nn.Module, Any]]:
    """The layers at `paths`, each with the nearest module around it that has an `_init_weights(layer)`."""
    if hasattr(type(layer), "_init_weights") and inspect.signature(layer._init_weights).parameters:  # type: ignore[arg-type]
        owner = layer
    for key, child in layer.named_children():
        if (inner := f"{path}.{key}".lstrip(".")) in paths:
            yield from _innermost_first(child, inner, owner, paths)
    yield layer, owner


def _lora_values(module: nn.Module) -> dict[str, Value | None]:
    """For the meta tensors of PEFT's LoRA adapters that their records would get wrong, or that have none."""
    configs = {
        name: config for layer in module.modules() for name, config in vars(layer).get("peft_config", {}).items()
    }
    values: dict[str, Value | None] = {}
    for path, layer in module.named_modules(remove_duplicate=False):
        for adapter in layer.r if hasattr(type(layer), "reset_lora_parameters") else ():
            kind = getattr(configs.get(adapter), "init_lora_weights", None)
            for name, tensor in _adapter_tensors(layer, path, adapter).items():
                # A later dtf.load would replace the weights that these were computed from.
                reads_base_weights = kind not in _PLAIN_LORA or "lora_magnitude_vector" in name
                if reads_base_weights or not is_recorded(tensor):
                    values[name] = None
            values |= _initialise_adapter(layer, path, adapter, kind) if kind in _PLAIN_LORA else {}
    return values


def _adapter_tensors(layer: nn.Module, path: str, adapter: str) -> dict[str, torch.Tensor]:
    return {
        f"{path}.{name}".lstrip("."): tensor
        for name, _, _, tensor in blocks.slots(layer)
        if tensor.is_meta and name.startswith("lora_") and name.split(".")[1] == adapter
    }


def _initialise_adapter(layer: Any, path: str, adapter: str, kind: bool | str) -> dict[str, Value | None]:
    """Outside a recorded block, PEFT makes an adapter on the CPU and drops its values as it moves it to `meta`."""
    moved = {
        name: tensor
        for name, tensor in _adapter_tensors(layer, path, adapter).items()
        if not is_recorded(tensor) and _writes_to(tensor) == 0 and "lora_magnitude_vector" not in name
    }
    if not moved:
        return {}
    with _blank_tensors(layer):
        if adapter in layer.lora_A:
            layer.lora_A[adapter].reset_parameters()
            layer.lora_B[adapter].reset_parameters()
        if kind == "orthogonal":
            layer.orthogonal_init(adapter)
        else:
            layer.reset_lora_parameters(adapter, kind)
        fresh = _adapter_tensors(layer, path, adapter)
        return {name: value_of(fresh[name].to(tensor.dtype)) for name, tensor in moved.items()}

"""What makes DistributedModel invisible: its names, state and attributes are those of the module."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from dtf.checkpoint import adapters, names, pieces, whole
from dtf.comm.batches import to_device
from dtf.errors import UsageError
from dtf.parallel.parts import Parts


class Facade(nn.Module):
    #: The model that was wrapped.
    module: nn.Module
    _parts: Parts

    def __init__(self) -> None:
        super().__init__()
        self.register_load_state_dict_pre_hook(_add_module_prefix)  # type: ignore[no-untyped-call]

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Under a split layout every rank must call this, and gets a copy of the whole model on its CPU."""
        if not self._parts.is_split:
            return self.module.state_dict(*args, **kwargs)
        if kwargs.get("keep_vars") and "destination" in kwargs:  # How dtf asks a module around this one for its pieces.
            return self.module.state_dict(*args, **kwargs)
        if args or kwargs:
            raise UsageError(
                "A split model has no state_dict as a part of another module. On every rank, call its own "
                "state_dict(), or give the outer module to dtf.save."
            )
        return whole.WholeState(self.module).on_every_rank()

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        if not self._parts.is_split:
            result = self.module.load_state_dict(state_dict, strict, assign)
            pieces.unset(self.module).difference_update(state_dict)
            names.drop_residuals(self.module)
            return result
        names.check_fit(self, state_dict, "The state", partial=not strict)
        return names.load_module(self, state_dict.items())

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        named = self.module.named_parameters(*args, **kwargs)
        if self._parts.shards is None:
            return named
        shards = {id(whole): shard for shard, whole in self._parts.shards.gathered}
        return ((name, shards.get(id(parameter), parameter)) for name, parameter in named)

    def named_buffers(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.Tensor]]:
        return self.module.named_buffers(*args, **kwargs)

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.named_modules(*args, **kwargs)

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        return self.module.named_children()

    def children(self) -> Iterator[nn.Module]:
        yield self.module  # train(), to() and apply() recurse through this, and must reach the module itself.

    def __getitem__(self, key: Any) -> Any:
        container: Any = self.module
        return container[key]

    def __getattr__(self, name: str) -> Any:
        module = vars(self).get("_modules", {}).get("module")
        if module is None or name.startswith("__"):
            return super().__getattr__(name)
        if name == "generate" and self._parts.is_split and hasattr(module, name):
            return self._generate
        return module if name == "module" else getattr(module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_replica" not in vars(self) or name in vars(self) or hasattr(type(self), name):
            super().__setattr__(name, value)
        else:
            setattr(self.module, name, value)

    def __getstate__(self) -> dict[str, Any]:
        raise UsageError("A DistributedModel cannot be pickled. Use dtf.save(model, path), or pickle model.module.")

    def _require_values(self) -> None:
        if unset := pieces.unset(self.module):
            raise UsageError(
                f"{min(unset)} was built on the meta device, and its values are not known. Load them with dtf.load, "
                'or set them inside `with torch.device("meta")`, after importing dtf.'
            )

    def _autocasting(self) -> torch.autocast:
        # Its cache would keep a copy of every block that has been gathered.
        return torch.autocast(
            self._world.device.type, self._autocast, self._autocast is not None, not self._parts.shards
        )

    def _generate(self, *args: Any, **kwargs: Any) -> Any:
        if self._parts.stages is not None:
            raise UsageError("A pipeline cannot generate. Save the model, and load it under another layout.")
        self._require_values()
        device = self._world.device
        with self._parts.generating(), self._autocasting():
            return self.module.generate(*to_device(args, device), **to_device(kwargs, device))  # type: ignore[operator]


def prepare_layers(module: nn.Module) -> None:
    """A script can reach any layer without the wrapper, and call methods that take its tensors for whole ones."""
    pieces.record_in_layers(module)
    for layer in module.modules() if pieces.is_split(module) else ():
        if hasattr(type(layer), "save_pretrained"):
            vars(layer)["save_pretrained"] = partial(_save_pretrained, layer)
        if adapters.is_adapter_layer(layer):
            for method in ("merge", "unmerge"):
                vars(layer)[method] = partial(whole.call_on_whole, layer, method)


def _save_pretrained(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("state_dict") is None:
        raise UsageError(
            'save_pretrained would write only this rank\'s part. On every rank, call dtf.save(model, "folder/").'
        )
    return whole.unsplit_copy(layer, kwargs["state_dict"]).save_pretrained(*args, **kwargs)


def _add_module_prefix(_: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """For a wrapper inside another module, such as an AveragedModel, whose state has the plain names."""
    for name in [name for name in state if name.startswith(prefix)]:
        state[f"{prefix}module.{name.removeprefix(prefix)}"] = state.pop(name)

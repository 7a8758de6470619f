"""Tracks a model's state outside its `state_dict`: `requires_grad`, eval mode, and attributes such as dropout's p."""

import json
import re
import weakref
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from dtf.checkpoint.torch import names, pieces
from dtf.checkpoint.torch.resume import functions
from dtf.comm import compat
from dtf.comm.batches import tensors_in
from dtf.rpc import serialization

#: Each setting as JSON, under a name such as "body.0.weight.requires_grad" or "dropout.p".
Settings = dict[str, str]

_OF_TORCH = frozenset(vars(nn.Module())) - {"training"}
_MOST_ITEMS = 64
#: Tensor parallelism divides such attributes by its ranks, at the model's first call.
_SIZE = re.compile(r"(heads?|dim|size|n_embd|d_model)$")
#: The name of a number that may be the length of a cached table.
_LENGTH = re.compile(r"len|cache|size|max|seq|pos")
#: A tensor outside the `state_dict` that has changed is saved if it has no more values than this.
_MOST_VALUES = 1 << 16

#: Notes on the objects that the runs of this process have had. "tensors" has a model's tensors outside the `state_dict`
#: when dtf first saw it. Each other key has a description of the object at the last run's start and at its end.
_notes: "weakref.WeakKeyDictionary[Any, dict[str, Any]]" = weakref.WeakKeyDictionary()


class ModelTracker:
    """Records how a model has changed since this was made, and repeats those changes on a fresh model."""

    def __init__(self, model: nn.Module) -> None:
        self._model = names.unwrap(model)
        #: What the script gave. The owner may replace it, for a model that has been trained in this process.
        self.start = self._settings()
        self._start_structure = self.structure()
        self._start_objects = {name: _objects(layer) for name, layer in self._layers()}
        tensors = {
            _join(name, key): (value, version_of(value))
            for name, objects in self._start_objects.items()
            for key, value in objects.items()
            if _is_dense(value)
        }
        self._first_tensors: dict[str, tuple[torch.Tensor, int]] = notes_on(self._model).setdefault("tensors", tensors)

    def changes(self, modes: Mapping[int, bool]) -> dict[str, Any]:
        """The changes since the start, for a checkpoint. `modes` overrides `training`, by a layer's id.

        "settings" can be restored. "structure" and "flags" cannot, and have the old and the new value of each entry.
        """
        settings, flags, cached = self.current(modes)
        layers = dict(self._layers())
        for name, (first, tensor) in self._changed_tensors(cached).items():
            owner = name.rpartition(".")[0]
            is_filled_by_layer = "cache" in name or functions.is_installed(type(layers[owner]).forward)
            is_large = tensor.numel() > _MOST_VALUES
            if is_large and not is_filled_by_layer and (tensor is first or not torch.equal(first.to(tensor), tensor)):
                flags[name] = ["its first values", "others"]
        was, now = self._start_structure, self.structure()
        structure = {key: [was.get(key), now.get(key)] for key in sorted({*was, *now}) if was.get(key) != now.get(key)}
        return {
            "settings": {key: value for key, value in settings.items() if self.start.get(key) != value},
            "structure": {key: pair for key, pair in structure.items() if "lazy" not in pair},
            "flags": flags,
            "cached": cached,
        }

    def small_tensors(self, cached: list[str]) -> dict[str, Any]:
        """The small tensors outside the `state_dict` that have changed, each as [changed in place, value]."""
        changed = self._changed_tensors(cached).items()
        return {name: [now is first, now] for name, (first, now) in changed if now.numel() <= _MOST_VALUES}

    def restore_tensors(self, stored: Mapping[str, Any]) -> None:
        """Load a result of `small_tensors`."""
        layers = dict(self._layers())
        for name, (is_in_place, values) in stored.items():
            owner, _, key = name.rpartition(".")
            layer = layers.get(owner)
            live: Any = getattr(layer, key, None)
            if _is_dense(live) and live.shape == values.shape and not live.requires_grad:
                if is_in_place:
                    live.copy_(values)
                else:
                    setattr(layer, key, values.to(live.device, copy=True))

    def current(self, modes: Mapping[int, bool] | None = None) -> tuple[Settings, dict[str, Any], list[str]]:
        """The settings that can be restored, both values of the flags that cannot, and the names of caches' lengths.

        A layer that caches a table, or builds something at its first call, keeps a length or a flag beside it. Those
        must not be restored without what they describe.
        """
        # A private attribute that appears later is a library's note of some work that a fresh model has yet to do.
        settings = {key: text for key, text in self._settings().items() if key in self.start or not is_private(key)}
        flags: dict[str, Any] = {}
        cached = []
        ranks = (pieces.layout(self._model) or {}).get("tensor", 1)
        for key in filter(_SIZE.search, settings) if ranks > 1 else ():
            if settings[key].isdecimal() and self.start.get(key) == str(int(settings[key]) * ranks):
                settings[key] = self.start[key]
        for name, layer in self._layers():
            if modes and id(layer) in modes:
                settings[_join(name, "training")] = json.dumps(modes[id(layer)])
            before = self._start_objects.get(name, {})
            made = {key: value for key, value in _objects(layer).items() if before.get(key) is not value}
            lengths = {length for tensor in tensors_in(list(made.values())) for length in tensor.shape}
            for key, value in _attributes(layer) if made else ():
                full = _join(name, key)
                is_flag = type(value) is bool and key != "training" and not made.keys() <= before.keys()
                is_cached = "cache" in key or (type(value) is int and value in lengths and _LENGTH.search(key))
                if (is_flag or is_cached) and settings.get(full) != self.start.get(full):
                    if is_cached:
                        cached.append(full)
                    else:
                        flags[full] = [self.start.get(full), settings.get(full)]
                    settings.pop(full, None)
                    if full in self.start:
                        settings[full] = self.start[full]
        return settings, flags, cached

    def classes(self) -> dict[str, str]:
        """Each layer's class and functions, the same under any layout."""
        found = {}
        for name, layer in self._layers():
            found[name] = type(layer).__name__.removeprefix("FSDP")
            for key, value in vars(layer).items():
                if callable(value) and key != "forward" and not key.startswith("_"):
                    found[_join(name, key)] = functions.name_of(value)
            if forward := functions.own_forward(layer):
                found[_join(name, "forward")] = forward
        return found

    def structure(self) -> dict[str, str]:
        """What only the script can build: each layer's class, functions and hooks, and each parameter's shape."""
        found = self.classes()
        holders: list[tuple[str, nn.Module | torch.Tensor]] = [*self._layers(), *self._tensors()]
        for name, holder in holders:
            if hooks := functions.own_hooks(holder):
                found[_join(name, "hooks")] = hooks
        first: dict[int, str] = {}
        for name, parameter in self._model.named_parameters(remove_duplicate=False):
            if first.setdefault(id(parameter), name := compat.uncompiled_name(name)) != name:
                found[name] = f"tied to {first[id(parameter)]}"
            else:
                found[name] = "lazy" if nn.parameter.is_lazy(parameter) else str(list(pieces.whole_shape(parameter)))
        return found

    def facts(self) -> dict[str, str]:
        """The present values of all that `changes` may list as beyond restoring."""
        stamps = {name: f"{id(now)} {version_of(now)}" for name, _, now in self._held_tensors()}
        return {**self._settings(), **self.structure(), **stamps}

    def restore(self, changed: Settings) -> None:
        """Make the settings those of the start, with `changed` on top."""
        live, layers, tensors = self.current()[0], dict(self._layers()), dict(self._tensors())
        configs = dict(self._configs())
        for full, text in {**self.start, **changed}.items():
            if live.get(full) == text:
                continue
            name, _, key = full.rpartition(".")
            value = serialization.restore(json.loads(text), {})
            if name in layers and key not in _objects(layers[name]):
                vars(layers[name])[key] = value
            elif name in configs:
                vars(configs[name])[key] = value
            elif name in tensors and key == "requires_grad":
                tensors[name].requires_grad_(value)
            elif name in tensors and not compat.is_dtensor(tensors[name]):
                tensors[name].data = tensors[name].data.to(value)

    def _settings(self) -> Settings:
        found: dict[str, Any] = {}
        for name, layer in self._layers():
            found |= {_join(name, key): value for key, value in _attributes(layer)}
        for name, config in self._configs():
            found |= {f"{name}.{key}": value for key, value in _attributes(config) if not key.startswith("_")}
        for name, tensor in self._tensors():
            found[f"{name}.dtype"] = tensor.dtype
            if isinstance(tensor, nn.Parameter):
                found[f"{name}.requires_grad"] = tensor.requires_grad
        return {key: json.dumps(serialization.flatten(value, key, {})) for key, value in found.items()}

    def _layers(self) -> Iterator[tuple[str, nn.Module]]:
        for name, layer in self._model.named_modules():
            if compat.uncompiled(layer) is layer:
                yield compat.uncompiled_name(f"{name}.").removesuffix("."), layer

    def _configs(self) -> Iterator[tuple[str, Any]]:
        """The layers' `config` objects, each once, though many layers may share one."""
        seen = set()
        for name, layer in self._layers():
            config = vars(layer).get("config")
            if hasattr(config, "__dict__") and not isinstance(config, type | ModuleType) and id(config) not in seen:
                seen.add(id(config))
                yield _join(name, "config"), config

    def _held_tensors(self) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
        """Each tensor outside the `state_dict` that the model began with: its name, first and present value."""
        for name, layer in self._layers():
            for key, value in (*vars(layer).items(), *layer.named_buffers(recurse=False)):
                if _is_dense(value) and (first := self._first_tensors.get(_join(name, key))):
                    yield _join(name, key), first[0], value

    def _changed_tensors(self, cached: list[str]) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
        """The held tensors that have changed, except activations and caches (of a new shape, or beside a length)."""
        caching = {name.rpartition(".")[0] for name in cached}
        return {
            name: (first, now)
            for name, first, now in self._held_tensors()
            if (now is not first or version_of(now) != self._first_tensors[name][1])
            and (now.shape == first.shape and not now.requires_grad and name.rpartition(".")[0] not in caching)
        }

    def _tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in (*self._model.named_parameters(), *self._model.named_buffers()):
            yield compat.uncompiled_name(name), tensor


def notes_on(value: Any) -> dict[str, Any]:
    """An object's entry in `_notes`; a throwaway dict if the object cannot be a weak key."""
    can_remember = type(value).__hash__ is not None and hasattr(value, "__weakref__")
    return _notes.setdefault(value, {}) if can_remember else {}


def is_private(setting: str) -> bool:
    """Whether the attribute's name begins with an underscore."""
    return setting.rpartition(".")[2].startswith("_")


def _join(layer: str, key: str) -> str:
    return f"{layer}.{key}" if layer else key


def _own(layer: object) -> Iterator[tuple[str, Any]]:
    return ((key, value) for key, value in vars(layer).items() if key not in _OF_TORCH and not key.startswith("_dtf"))


def _attributes(layer: object) -> Iterator[tuple[str, Any]]:
    return ((key, value) for key, value in _own(layer) if _is_plain(value))


def _objects(layer: nn.Module) -> dict[str, Any]:
    """What the layer holds and no checkpoint does, apart from activations."""
    stored = set(map(id, compat.stored_buffers(layer)))
    held = {key: value for key, value in _own(layer) if not _is_plain(value) and key != "forward"}
    held |= {key: buffer for key, buffer in layer.named_buffers(recurse=False) if id(buffer) not in stored}
    return {key: value for key, value in held.items() if not (isinstance(value, torch.Tensor) and value.requires_grad)}


def _is_dense(value: Any) -> bool:
    return type(value) is torch.Tensor and value.layout == torch.strided and not (value.is_meta or value.is_quantized)


def version_of(tensor: torch.Tensor) -> int:
    """A counter of the tensor's in-place changes; 0 for an inference tensor, which has none."""
    return 0 if tensor.is_inference() else compat.version(tensor)


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        items = value.items() if isinstance(value, dict) else value
        return len(value) <= _MOST_ITEMS and all(map(_is_plain, items))
    return (
        value is None
        or type(value) in (bool, int, str)
        or isinstance(value, float | np.floating | np.integer | np.bool_)
    )

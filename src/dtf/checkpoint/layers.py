"""What a model is apart from its `state_dict`: `requires_grad`, eval mode, and plain attributes such as dropout's p."""

import json
import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from dtf.checkpoint import names, pieces
from dtf.comm import compat
from dtf.comm.batches import map_tensors
from dtf.store import tree

#: Each setting as JSON, under a name such as "body.0.weight.requires_grad" or "dropout.p".
Settings = dict[str, str]

_OF_TORCH = frozenset(vars(nn.Module())) - {"training"}
_MOST_ITEMS = 64
#: Tensor parallelism divides such attributes by its ranks, at the model's first call.
_SIZE = re.compile(r"(heads?|dim|size|n_embd|d_model)$")


class Layers:
    """Follows a model from the moment of its making, and sets on a fresh model what has changed since."""

    def __init__(self, model: nn.Module) -> None:
        self._model = names.unwrap(model)
        #: What the script gave. The owner may replace it, for a model that has been trained in this process.
        self.start = self._settings()
        self._start_structure = self.structure()
        self._start_objects = {name: _objects(layer) for name, layer in self._layers()}

    def changes(self, modes: Mapping[int, bool]) -> dict[str, Any]:
        """What can be restored, and both values of what cannot. `modes` overrides `training`, by a layer's id."""
        settings, flags = self.current(modes)
        was, now = self._start_structure, self.structure()
        structure = {key: [was.get(key), now.get(key)] for key in sorted({*was, *now}) if was.get(key) != now.get(key)}
        return {
            "settings": {key: value for key, value in settings.items() if self.start.get(key) != value},
            "structure": {key: pair for key, pair in structure.items() if "lazy" not in pair},
            "flags": flags,
        }

    def current(self, modes: Mapping[int, bool] | None = None) -> tuple[Settings, dict[str, Any]]:
        """The settings that can be restored, and both values of the flags that cannot.

        A layer that caches a table, or builds something at its first call, keeps a length or a flag beside it. Those
        must not be restored without what they describe.
        """
        # A private attribute that appears later is a library's note of some work that a fresh model has yet to do.
        settings = {key: text for key, text in self._settings().items() if key in self.start or not is_private(key)}
        flags: dict[str, Any] = {}
        ranks = (pieces.layout(self._model) or {}).get("tensor", 1)
        for key in filter(_SIZE.search, settings) if ranks > 1 else ():
            if settings[key].isdecimal() and self.start.get(key) == str(int(settings[key]) * ranks):
                settings[key] = self.start[key]
        for name, layer in self._layers():
            if modes and id(layer) in modes:
                settings[_join(name, "training")] = json.dumps(modes[id(layer)])
            before = self._start_objects.get(name, {})
            made = {key: value for key, value in _objects(layer).items() if before.get(key) is not value}
            lengths: set[int] = set()
            map_tensors(partial(_note_lengths, lengths), list(made.values()))
            for key, value in _attributes(layer) if made else ():
                full = _join(name, key)
                is_flag = type(value) is bool and key != "training" and not made.keys() <= before.keys()
                is_cached = "cache" in key or (type(value) is int and value in lengths)
                if (is_flag or is_cached) and settings.get(full) != self.start.get(full):
                    flags |= {} if is_cached else {full: [self.start.get(full), settings.get(full)]}
                    settings.pop(full, None)
                    settings |= {full: self.start[full]} if full in self.start else {}
        return settings, flags

    def structure(self) -> dict[str, str]:
        """What only the script can build: each layer's class and functions, and each parameter's shape."""
        found = {}
        for name, layer in self._layers():
            found[name] = type(layer).__name__
            for key, value in vars(layer).items():
                if callable(value) and key != "forward" and not key.startswith("_"):
                    found[_join(name, key)] = getattr(value, "__name__", type(value).__name__)
        first: dict[int, str] = {}
        for name, parameter in self._model.named_parameters(remove_duplicate=False):
            if first.setdefault(id(parameter), name := names.plain(name)) != name:
                found[name] = f"tied to {first[id(parameter)]}"
            else:
                found[name] = "lazy" if nn.parameter.is_lazy(parameter) else str(list(pieces.whole_shape(parameter)))
        return found

    def facts(self) -> dict[str, str]:
        """The present values of all that `changes` may list as beyond restoring."""
        return {**self._settings(), **self.structure()}

    def restore(self, changed: Settings) -> None:
        """Make the settings those of the start, with `changed` on top."""
        live, layers, tensors = self.current()[0], dict(self._layers()), dict(self._tensors())
        for full, text in {**self.start, **changed}.items():
            if live.get(full) == text:
                continue
            name, _, key = full.rpartition(".")
            value = tree.restore(json.loads(text), {})
            if name in layers and key not in _objects(layers[name]):
                vars(layers[name])[key] = value
            elif name in tensors and key == "requires_grad":
                tensors[name].requires_grad_(value)
            elif name in tensors and not compat.is_dtensor(tensors[name]):
                tensors[name].data = tensors[name].data.to(value)

    def _settings(self) -> Settings:
        found: dict[str, Any] = {}
        for name, layer in self._layers():
            found |= {_join(name, key): value for key, value in _attributes(layer)}
        for name, tensor in self._tensors():
            found[f"{name}.dtype"] = tensor.dtype
            if isinstance(tensor, nn.Parameter):
                found[f"{name}.requires_grad"] = tensor.requires_grad
        return {key: json.dumps(tree.flatten(value, key, {})) for key, value in found.items()}

    def _layers(self) -> Iterator[tuple[str, nn.Module]]:
        for name, layer in self._model.named_modules():
            if compat.uncompiled(layer) is layer:
                yield names.plain(f"{name}.").removesuffix("."), layer

    def _tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in (*self._model.named_parameters(), *self._model.named_buffers()):
            yield names.plain(name), tensor


def is_private(setting: str) -> bool:
    """Whether the attribute's name begins with an underscore."""
    return setting.rpartition(".")[2].startswith("_")


def _join(layer: str, key: str) -> str:
    return f"{layer}.{key}" if layer else key


def _own(layer: nn.Module) -> Iterator[tuple[str, Any]]:
    return ((key, value) for key, value in vars(layer).items() if key not in _OF_TORCH and not key.startswith("_dtf"))


def _attributes(layer: nn.Module) -> Iterator[tuple[str, Any]]:
    return ((key, value) for key, value in _own(layer) if _is_plain(value))


def _objects(layer: nn.Module) -> dict[str, Any]:
    """What the layer holds and no checkpoint does, apart from activations."""
    stored = set(map(id, compat.stored_buffers(layer)))
    held = {key: value for key, value in _own(layer) if not _is_plain(value) and key != "forward"}
    held |= {key: buffer for key, buffer in layer.named_buffers(recurse=False) if id(buffer) not in stored}
    return {key: value for key, value in held.items() if not (isinstance(value, torch.Tensor) and value.requires_grad)}


def _note_lengths(lengths: set[int], tensor: torch.Tensor) -> torch.Tensor:
    lengths.update(tensor.shape)
    return tensor


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        items = value.items() if isinstance(value, dict) else value
        return len(value) <= _MOST_ITEMS and all(map(_is_plain, items))
    return value is None or type(value) in (bool, int, str) or isinstance(value, float)

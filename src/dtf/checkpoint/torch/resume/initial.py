"""Records the settings that a script starts with, so that a resume can tell an edit from a change in mid-run."""

import inspect
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from dtf.checkpoint.identity import InitialWeights
from dtf.checkpoint.torch import names, pieces
from dtf.checkpoint.torch.contents import CheckpointContents
from dtf.checkpoint.torch.resume import groups, schedules
from dtf.checkpoint.torch.resume.model_tracker import ModelTracker, is_private, notes_on, version_of
from dtf.checkpoint.torch.resume.settings import as_plain, differences, settle, shown
from dtf.comm import compat, generators
from dtf.comm.batches import fingerprint
from dtf.rpc import control, serialization

#: Of each parameter, for the checksum of the initial weights.
_SAMPLED_VALUES = 64


class InitialSettings:
    """The settings of the script's models, optimizers and schedulers at the start. All ranks make one together."""

    def __init__(self, contents: CheckpointContents) -> None:
        self._modules = modules = contents.modules()
        self._optimizers, self._parameter_names = contents.all_optimizers(), contents.parameter_names()
        self.layers = {label: ModelTracker(module) for label, module in modules.items()}
        schedulers = contents.all_schedulers()
        self.schedules = {label: schedules.SchedulerTracker(scheduler) for label, scheduler in schedulers.items()}
        self._own: dict[str, dict[str, Any]] = {"models": {}, "classes": {}, "optimizers": {}, "schedulers": {}}
        self._weights: InitialWeights | None = None
        self._checksums: dict[str, int | None] = {}
        for label, module in modules.items():
            if earlier := notes_on(names.unwrap(module)).get("models"):
                self.layers[label].start = earlier[0]
        for section, label, value, now in self._describe():
            # An object that is used again has been changed by training, which is not the script's doing.
            start, end = notes_on(value).get(section, (now, now))
            self._own[section][label] = settle(end, now, start)
        for label, layers in self.layers.items():
            layers.start = self._own["models"][label]
        self.remember()
        own = {**self._own, "state": {name: _options_of(value) for name, value in contents.extras.items()}}
        own["models"] = {label: _without_config_texts(settings) for label, settings in own["models"].items()}
        own["wrappers"] = {label: _wrapper_options(module) for label, module in modules.items()}
        #: The same on every rank, with the parameters of all pipeline stages.
        self.record: dict[str, Any] = self._merge_stages(own)

    def remember(self) -> None:
        """Note how the objects are now, for a later run of this process that is given the same ones."""
        for section, label, value, now in self._describe():
            notes_on(value)[section] = self._own[section][label], now
        for label, checksum in self._checksums.items():
            module = names.unwrap(self._modules[label])
            notes_on(module)["weights"] = checksum, _versions(module)

    def weights(self) -> InitialWeights:
        """A checksum of the initial weights. Call it on every rank, before a load.

        A model that an earlier run has trained keeps that run's checksum.
        """
        if self._weights is None:
            modules, are_left_over = {label: names.unwrap(module) for label, module in self._modules.items()}, True
            for label, module in modules.items():
                checksum, versions = notes_on(module).get("weights", (None, None))
                if versions != _versions(module):
                    checksum, are_left_over = _checksum(module), False
                self._checksums[label] = checksum
            checksum, are_left_over = control.current().gather_and_broadcast(
                "the start of the run",
                [[*self._checksums.values()], are_left_over],
                lambda sent: [fingerprint([own for own, _ in sent]), all(is_left for _, is_left in sent)],
            )
            self._weights = InitialWeights(repr([*map(pieces.layout, modules.values())]), str(checksum), are_left_over)
        return self._weights

    def note_resumed(self, was: Mapping[str, Any], *, keeps_settings: bool) -> None:
        """Call it after a load. With `keeps_settings` the objects have the settings of `was`, the stored record."""
        for section in ("optimizers", "schedulers") if keeps_settings else ():
            for label, own in self._own[section].items():
                if was[section].get(label, {}).get("classes") == own["classes"]:
                    self._own[section][label] = was[section][label]
        self.remember()

    def differences_from(self, was: Mapping[str, Any], *, is_same_layout: bool) -> list[str]:
        """How the script differs from the stored record `was`. Each entry completes "The run had ..."."""
        now, found = self.record, list[str]()
        for label in [label for label in now["optimizers"] if label in was["optimizers"]]:
            found += groups.compare(was["optimizers"][label], now["optimizers"][label], label)
        for label in {**was["schedulers"], **now["schedulers"]}:
            found += schedules.compare(was["schedulers"].get(label), now["schedulers"].get(label), label)
        for label, settings in now["models"].items():
            for name, *texts in differences(was["models"].get(label), settings) if label in was["models"] else ():
                old, new = (_comparable(text) for text in texts)
                # A split layer's sizes and its way to save activations are the layout's.
                is_of_layout = (type(new) is int and not is_same_layout) or name.endswith("gradient_checkpointing")
                if old != new and not is_private(name) and not is_of_layout:
                    found.append(shown(f"{label} {name}", old, new))
        for label, old in was.get("classes", {}).items():
            new = now["classes"].get(label, old)
            keys = {**old, **new} if is_same_layout else old.keys() & new
            pairs = {key or "class": (old.get(key), new.get(key)) for key in sorted(keys)}
            found += [shown(f"{label} {key}", *pair) for key, pair in pairs.items() if pair[0] != pair[1]]
        found += [shown(name, *pair) for name, *pair in differences(was.get("wrappers", {}), now["wrappers"])]
        found += [shown(f"state {name}", *pair) for name, *pair in differences(was["state"], now["state"])]
        return found

    def _describe(self) -> Iterator[tuple[str, str, Any, Any]]:
        for label, module in self._modules.items():
            yield "models", label, names.unwrap(module), self.layers[label].current()[0]
            yield "classes", label, names.unwrap(module), self.layers[label].classes()
        for label, optimizer in self._optimizers.items():
            yield "optimizers", label, optimizer, groups.describe(optimizer, self._parameter_names)
        owners = {id(optimizer): label for label, optimizer in self._optimizers.items()}
        for label, schedule in self.schedules.items():
            with generators.preserved():
                described = schedules.describe(schedule.scheduler)
            owner = owners.get(id(getattr(schedule.scheduler, "optimizer", None)))
            yield "schedulers", label, schedule.scheduler, {**described, "optimizer": owner}

    def _merge_stages(self, own: dict[str, Any]) -> Any:
        job = control.current()
        is_stage = any(pieces.absent(names.unwrap(module)) for module in self._modules.values())
        part = None
        if is_stage and job.rank:
            held = {
                label: {key: text for key, text in settings.items() if key.endswith((".requires_grad", ".dtype"))}
                for label, settings in own["models"].items()
            }
            part = [held, {label: [g["params"] for g in item["groups"]] for label, item in own["optimizers"].items()}]

        def join(sent: list[Any]) -> Any:
            whole = serialization.restore(serialization.flatten(own, "the settings", {}), {})
            for models, optimizers in filter(None, sent):
                for label, settings in models.items():
                    whole["models"][label] = {**settings, **whole["models"][label]}
                for label, lists in optimizers.items():
                    for group, keys in zip(whole["optimizers"][label]["groups"], lists, strict=False):
                        group["params"] = list(dict.fromkeys([*group["params"], *keys]))
            return serialization.flatten(whole, "the settings", {})

        return serialization.restore(job.gather_and_broadcast("the start of the run", part, join), {})


def _versions(module: nn.Module) -> list[tuple[int, int]]:
    """What changes when the weights do, without a wait for the device."""
    return [(id(p), version_of(p)) for p in module.parameters() if not nn.parameter.is_lazy(p)]


def _checksum(module: nn.Module) -> int | None:
    skipped, samples = pieces.without_values(module), []
    for name, parameter in module.named_parameters():
        if compat.uncompiled_name(name) not in skipped and not nn.parameter.is_lazy(parameter):
            values = compat.local(parameter.detach())
            if type(values) is torch.Tensor and values.layout == torch.strided:
                samples.append(values.flatten()[:: values.numel() // _SAMPLED_VALUES + 1].clone())
    return fingerprint(samples)


def _without_config_texts(settings: Mapping[str, str]) -> dict[str, str]:
    """A config may hold a run's name or the time, which differ between two starts of the same script."""
    return {key: text for key, text in settings.items() if not ("config" in key.split(".")[-2:-1] and text[0] == '"')}


def _wrapper_options(module: nn.Module) -> dict[str, str | None]:
    """What the script has given to DistributedModel."""
    codec = names.reducer_of(names.unwrap(module)).asked
    described = None if codec is None else codec.describe()
    return {"precision": vars(module).get("_precision"), "gradient_compression": described}


def _comparable(text: str) -> Any:
    """A setting's value. A path changes when the project moves, so only its last part counts."""
    value = serialization.restore(json.loads(text), {})
    return os.path.split(value)[1] if isinstance(value, str) and value.startswith("/") else value


def _options_of(value: Any) -> dict[str, Any]:
    """The floats in an object's state that are named as its constructor's arguments, such as an average's decay.

    Other values may differ between two starts of the same script, as a seed or an id does.
    """
    with suppress(AttributeError, TypeError, ValueError):
        if not isinstance(value, nn.Module | torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler):
            options = inspect.signature(type(value)).parameters.values()
            if wanted := {option.name for option in options if hasattr(value, "state_dict")}:
                state = value.state_dict()
                return {key: as_plain(item) for key, item in state.items() if key in wanted and type(item) is float}
    return {}

"""An optimizer's parameter groups on a resume: which parameters each has, and with which settings."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from dtf.checkpoint.torch import names
from dtf.checkpoint.torch.resume.settings import as_plain, differences, settle, shown
from dtf.errors import DtfError

#: The state that torch's optimizers make at their first step only if the setting is on.
_STATE_OF_SETTING = {"amsgrad": "max_exp_avg_sq", "centered": "grad_avg", "momentum": "momentum_buffer"}


@dataclass
class ParamGroup:
    """One group of the resumed optimizer, with its settings at both starts and in the checkpoint, where it has them."""

    parameters: list[Any]
    was: dict[str, Any] | None
    now: dict[str, Any] | None
    stored: dict[str, Any] | None

    def settings(self) -> dict[str, Any]:
        """The settings that the group goes on with."""
        if self.now is None or self.was is None or self.stored is None:
            return dict(self.now or self.stored or {})
        return dict(settle(self.was, self.now, self.stored))


def describe(optimizer: torch.optim.Optimizer, parameter_names: Mapping[int, str]) -> dict[str, Any]:
    """The optimizer's classes, and its groups with each parameter by name."""
    keys = iter(_by_name(optimizer, parameter_names))
    groups = [
        {**as_plain(_settings(group)), "params": [next(keys) for _ in group["params"]]}
        for group in optimizer.param_groups
    ]
    classes = [kind.__name__ for kind in type(optimizer).__mro__ if kind not in torch.optim.Optimizer.__mro__]
    return {"classes": classes or ["Optimizer"], "groups": groups}


def compare(was: dict[str, Any], now: dict[str, Any], label: str) -> Iterator[str]:
    """How two descriptions differ."""
    if was["classes"][0] != now["classes"][0]:
        yield shown(label, was["classes"][0], now["classes"][0])
    if [set(group["params"]) for group in was["groups"]] != [set(group["params"]) for group in now["groups"]]:
        yield f"other parameter groups in the {label}"
    for place, old in _match(was["groups"], now["groups"]).items():
        group = f" of group {place}" if len(now["groups"]) > 1 else ""
        before, after = _settings(was["groups"][old]), _settings(now["groups"][place])
        changed = {key: pair for key, *pair in differences(before, after)}
        if "initial_lr" in changed:  # With a scheduler, that is the rate that the script wrote.
            changed["lr"] = changed.pop("initial_lr")
        yield from (shown(f"{label} {key}{group}", *pair) for key, pair in changed.items())


class OptimizerLoader:
    """Loads an optimizer's checkpoint, keeping what the script now gives differently. Only `load` changes anything."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        was: dict[str, Any],
        now: dict[str, Any],
        stored: dict[str, Any],
        parameters: Mapping[str, torch.Tensor | None],
        source: str,
    ) -> None:
        """`parameters` has those of all models by name, with None for another pipeline stage's."""
        self.optimizer, self._stored = optimizer, stored
        self._names = {id(parameter): name for name, parameter in parameters.items() if parameter is not None}
        self._parameters = {**_by_name(optimizer, self._names), **parameters}
        #: Adam's moments serve AdamW, which is a subclass, but not SGD.
        self._keeps_state = was["classes"][0] in now["classes"] or now["classes"][0] in was["classes"]
        self.groups = _regroup(was["groups"], now["groups"], stored["param_groups"])
        at_start = sum(len(group["params"]) for group in was["groups"])
        for group in self.groups:
            unknown = [key for key in group.parameters if key not in self._parameters]
            # A number that a named parameter had at the start is a replaced layer's, which nothing uses any more.
            if lost := [key for key in unknown if isinstance(key, int) and key >= at_start]:
                raise DtfError(
                    f"{source} has {len(lost)} parameter(s) that were added to the optimizer in mid-run and are in no "
                    "model, so they were not saved. Make them a part of a model before the loop, and start a new run."
                )
            group.parameters = [key for key in group.parameters if self._parameters.get(key) is not None]
            if not self._keeps_state:
                group.was, group.now = None, group.now or {**as_plain(optimizer.defaults), **_rates(group.stored)}

    def load(self) -> None:
        """Give the optimizer its groups, their settings and its state."""
        live = self.optimizer.param_groups
        is_named = any("param_names" in group for group in live)
        given_names = {
            id(p): name
            for group in live
            for p, name in zip(group["params"], group.get("param_names", ()), strict=False)
        }
        numbers: dict[Any, int] = {}
        held, packed, state = [], [], {}
        grouped = {key for group in self._stored["param_groups"] for key in group["params"]}
        grouped.update(key for group in self.groups for key in group.parameters)
        others = [key for key in self._stored["state"] if key not in grouped] if self._keeps_state else []
        # The state of parameters that have left their group is loaded through one that goes again.
        left = [key for key in others if self._parameters.get(key) is not None]
        for group in [*self.groups, ParamGroup(left, None, self.groups[0].settings(), None)] if left else self.groups:
            settings, tensors = group.settings(), [self._parameters[key] for key in group.parameters]
            held.append({"params": tensors})
            packed.append({**settings, "params": [numbers.setdefault(key, len(numbers)) for key in group.parameters]})
            if is_named:
                packed[-1]["param_names"] = [given_names.get(id(p)) or self._names.get(id(p), "") for p in tensors]
            for key, tensor in zip(group.parameters, tensors, strict=True):
                if self._keeps_state and key in self._stored["state"]:
                    values = names.laid_out_like(tensor, self._stored["state"][key])
                    state[numbers[key]] = _completed(values, tensor, group, settings)
        if [[*map(id, group["params"])] for group in live] != [[*map(id, group["params"])] for group in held]:
            live[:] = held
        state |= {key: self._stored["state"][key] for key in others if key not in self._parameters}
        self.optimizer.load_state_dict({**self._stored, "state": state, "param_groups": packed})
        if left:
            self.optimizer.param_groups.pop()


def _by_name(optimizer: torch.optim.Optimizer, parameter_names: Mapping[int, str]) -> dict[Any, torch.Tensor]:
    """A parameter that is in no model goes by its number."""
    parameters = names.parameters_of(optimizer)
    return {parameter_names.get(id(parameter), number): parameter for number, parameter in enumerate(parameters)}


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _rates(group: Mapping[str, Any] | None) -> dict[str, Any]:
    return {key: value for key, value in (group or {}).items() if key in ("lr", "initial_lr")}


def _match(old: Sequence[Mapping[str, Any]], new: Sequence[Mapping[str, Any]]) -> dict[int, int]:
    """For each place in `new`, the place in `old` of the same group, which is the one with the most in common."""
    places = {key: place for place, group in enumerate(old) for key in group["params"]}
    shared = {(place, place): 0.5 for place in range(min(len(old), len(new)))}
    for place, group in enumerate(new):
        for key in filter(places.__contains__, group["params"]):
            shared[place, places[key]] = shared.get((place, places[key]), 0) + 1
    matched: dict[int, int] = {}
    taken = set()
    for place, earlier in sorted(shared, key=lambda pair: -shared[pair]):
        if place not in matched and earlier not in taken:
            matched[place] = earlier
            taken.add(earlier)
    return dict(sorted(matched.items()))


def _regroup(was: list[dict[str, Any]], now: list[dict[str, Any]], stored: list[dict[str, Any]]) -> list[ParamGroup]:
    """The script's groups in its order, less those removed in mid-run, and then those added in mid-run."""
    in_order = {place: place for place in range(len(was))}  # add_param_group only appends.
    start_of = in_order if len(stored) >= len(was) else _match(was, stored)
    stored_of, was_of = {old: place for place, old in start_of.items()}, _match(was, now)
    groups: dict[tuple[str, int], ParamGroup] = {}
    homes = [("was", was_of[place]) if place in was_of else ("now", place) for place in range(len(now))]
    for home, group in zip(homes, now, strict=True):
        is_old = home[0] == "was"
        saved = _settings(stored[stored_of[home[1]]]) if is_old and home[1] in stored_of else None
        groups[home] = ParamGroup([], _settings(was[home[1]]) if is_old else None, _settings(group), saved)
    was_in = {key: ("was", place) for place, group in enumerate(was) for key in group["params"]}
    now_in = {key: home for home, group in zip(homes, now, strict=True) for key in group["params"]}
    stored_in: dict[Any, tuple[str, int]] = {}
    for place, group in enumerate(stored):
        home = ("was", start_of[place]) if place in start_of else ("added", place)
        groups.setdefault(home, ParamGroup([], None, None, _settings(group)))
        stored_in |= dict.fromkeys(group["params"], home)
    for key in {**now_in, **stored_in}:
        if target := stored_in.get(key) if was_in.get(key) == now_in.get(key) else now_in.get(key):
            groups[target].parameters.append(key)
    order = {key: place for place, key in enumerate(stored_in)}
    for planned in groups.values():  # Optimizers such as L-BFGS keep one vector for all their parameters.
        if not all(key in now_in for key in planned.parameters):
            planned.parameters.sort(key=lambda key: order.get(key, len(order)))
    return [
        group
        for home, group in groups.items()
        if group.parameters
        or (group.now is not None and (group.stored is not None or group.was is None))
        or _was_empty(home, stored)
    ]


def _was_empty(home: tuple[str, int], stored: list[dict[str, Any]]) -> bool:
    return home[0] == "added" and not stored[home[1]]["params"]


def _completed(values: Any, parameter: Any, group: ParamGroup, settings: dict[str, Any]) -> Any:
    """With the state that a setting needs, if the script has just switched that on."""
    for setting, key in _STATE_OF_SETTING.items():
        if values and settings.get(setting) and group.stored and not group.stored.get(setting) and key not in values:
            values = {**values, key: torch.zeros_like(parameter)}
    return values

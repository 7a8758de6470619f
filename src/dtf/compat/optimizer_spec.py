"""An optimizer on its way to a model that it may not have been built on."""

import gc
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from dtf.errors import UsageError


@dataclass(frozen=True)
class Recipe:
    """An optimizer apart from any one copy of the model: its parameters go by name."""

    kind: type[torch.optim.Optimizer]
    defaults: dict[str, Any]
    groups: list[dict[str, Any]]
    #: By name, of one that has trained this very model.
    state: dict[str, Any]

    def build(self, module: nn.Module) -> torch.optim.Optimizer:
        named, taken = dict(module.named_parameters()), inspect.signature(self.kind).parameters
        groups = [{**group, "params": [named[name] for name in group["params"]]} for group in self.groups]
        optimizer = self.kind(groups, **{key: value for key, value in self.defaults.items() if key in taken})
        if self.state:
            names = [name for group in self.groups for name in group["params"]]
            state = {index: self.state[name] for index, name in enumerate(names) if name in self.state}
            optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
        return optimizer


def recipe_of(optimizer: torch.optim.Optimizer | None, model: nn.Module) -> Recipe:
    """With none, zwdx uses Adam."""
    optimizer = optimizer or torch.optim.Adam(model.parameters(), lr=1e-3)
    own = {id(parameter): name for name, parameter in model.named_parameters()}
    groups = [group["params"] for group in optimizer.param_groups]
    is_own = all(id(parameter) in own for group in groups for parameter in group)
    names = [[own[id(it)] for it in group] for group in groups] if is_own else _names_in_twin(groups, model)
    settings = [
        {key: value for key, value in group.items() if key != "param_names"} for group in optimizer.param_groups
    ]
    state = {own[id(parameter)]: values for parameter, values in optimizer.state.items()} if is_own else {}
    return Recipe(
        type(optimizer), optimizer.defaults, [{**a, "params": b} for a, b in zip(settings, names, strict=True)], state
    )


def _names_in_twin(groups: list[list[torch.Tensor]], model: nn.Module) -> list[list[str]]:
    """For parameters of another instance: by its own names while it exists, and else where shapes leave no doubt."""
    wanted = {id(parameter) for group in groups for parameter in group}
    mine = {name: parameter.shape for name, parameter in model.named_parameters()}
    for twin in (it for it in gc.get_objects() if type(it) is type(model)):
        theirs = {id(it): name for name, it in twin.named_parameters() if mine.get(name) == it.shape}
        if wanted <= theirs.keys():
            return [[theirs[id(it)] for it in group] for group in groups]
    trainable = {name: it.shape for name, it in model.named_parameters() if it.requires_grad}
    for candidates in (mine, trainable):
        if found := _only_fit([[it.shape for it in group] for group in groups], candidates):
            return found
    raise UsageError(
        "The optimizer was built on another model, and its parameters cannot be matched with this one's for certain. "
        "Build it on the model that you submit: model = Net(); Adam(model.parameters())."
    )


def _only_fit(groups: list[list[torch.Size]], shapes: Mapping[str, torch.Size]) -> list[list[str]] | None:
    """The one way to deal the names to the groups, each in the model's order, if there is just one."""
    ways: dict[tuple[int, ...], list[tuple[int, ...]]] = {(0,) * len(groups): [()]}
    for shape in shapes.values():
        further: dict[tuple[int, ...], list[tuple[int, ...]]] = {}
        for counts, deals in ways.items():
            further.setdefault(counts, []).extend((*deal, -1) for deal in deals)
            for index, group in enumerate(groups):
                if group[counts[index] :][:1] == [shape]:
                    after = (*counts[:index], counts[index] + 1, *counts[index + 1 :])
                    further.setdefault(after, []).extend((*deal, index) for deal in deals)
        left = len(shapes) - len(next(iter(further.values()))[0])
        ways = {counts: deals[:2] for counts, deals in further.items() if sum(map(len, groups)) - sum(counts) <= left}
        if not 0 < len(ways) < 10_000:
            return None
    if len(deals := ways.get(tuple(map(len, groups)), [])) != 1:
        return None
    return [[name for name, at in zip(shapes, deals[0], strict=True) if at == index] for index in range(len(groups))]

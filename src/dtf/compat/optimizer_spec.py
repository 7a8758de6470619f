"""Rebuilds an optimizer on another copy of its model, for zwdx's `submit_job`.

Scripts for zwdx often build the optimizer on a second instance of the model's class. Its parameters must then be
matched with those of the model that is submitted.
"""

import gc
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from dtf.errors import UsageError


@dataclass(frozen=True)
class OptimizerSpec:
    """What is needed to build an optimizer on any copy of a model. Its parameters go by name."""

    kind: type[torch.optim.Optimizer]
    defaults: dict[str, Any]
    groups: list[dict[str, Any]]
    #: Each parameter's state, if the optimizer has trained this very model.
    state: dict[str, Any]

    def build(self, module: nn.Module) -> torch.optim.Optimizer:
        """The optimizer, on `module`'s parameters."""
        named, accepted = dict(module.named_parameters()), inspect.signature(self.kind).parameters
        groups = [{**group, "params": [named[name] for name in group["params"]]} for group in self.groups]
        optimizer = self.kind(groups, **{key: value for key, value in self.defaults.items() if key in accepted})
        if self.state:
            names = [name for group in self.groups for name in group["params"]]
            state = {index: self.state[name] for index, name in enumerate(names) if name in self.state}
            optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
        return optimizer


def optimizer_spec_of(optimizer: torch.optim.Optimizer | None, model: nn.Module) -> OptimizerSpec:
    """Describes an optimizer by the names of `model`'s parameters. The default is Adam, as in zwdx."""
    optimizer = optimizer or torch.optim.Adam(model.parameters(), lr=1e-3)
    name_of = {id(parameter): name for name, parameter in model.named_parameters()}
    groups = [group["params"] for group in optimizer.param_groups]
    if all(id(parameter) in name_of for group in groups for parameter in group):
        names = [[name_of[id(parameter)] for parameter in group] for group in groups]
        state = {name_of[id(parameter)]: values for parameter, values in optimizer.state.items()}
    else:
        names, state = _names_in_other_instance(groups, model), {}
    named_groups = [
        {key: value for key, value in group.items() if key != "param_names"} | {"params": group_names}
        for group, group_names in zip(optimizer.param_groups, names, strict=True)
    ]
    return OptimizerSpec(type(optimizer), optimizer.defaults, named_groups, state)


def _names_in_other_instance(groups: list[list[torch.Tensor]], model: nn.Module) -> list[list[str]]:
    """The names of parameters that belong to another instance of the model's class.

    A parameter has no reference to its module, so only the garbage collector can find that instance. If the instance is
    gone, the shapes decide, where they leave no doubt.
    """
    wanted = {id(parameter) for group in groups for parameter in group}
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    for instance in (p for p in gc.get_objects() if type(p) is type(model)):
        theirs = {id(p): name for name, p in instance.named_parameters() if shapes.get(name) == p.shape}
        if wanted <= theirs.keys():
            return [[theirs[id(p)] for p in group] for group in groups]
    trainable = {name: p.shape for name, p in model.named_parameters() if p.requires_grad}
    for candidates in (shapes, trainable):
        if found := _match_by_shape([[p.shape for p in group] for group in groups], candidates):
            return found
    raise UsageError(
        "The optimizer was built on another model, and its parameters cannot be matched with this one's for certain. "
        "Build it on the model that you submit: model = Net(); Adam(model.parameters())."
    )


def _match_by_shape(groups: list[list[torch.Size]], shapes: Mapping[str, torch.Size]) -> list[list[str]] | None:
    """The one way to assign the names to the groups, each group in the model's order; None unless there is just one."""
    # For each count of parameters matched in every group: up to two assignments of a group, or -1, to the names so far.
    ways: dict[tuple[int, ...], list[tuple[int, ...]]] = {(0,) * len(groups): [()]}
    for shape in shapes.values():
        further: dict[tuple[int, ...], list[tuple[int, ...]]] = {}
        for counts, assignments in ways.items():
            further.setdefault(counts, []).extend((*assignment, -1) for assignment in assignments)
            for index, group in enumerate(groups):
                if group[counts[index] :][:1] == [shape]:
                    after = (*counts[:index], counts[index] + 1, *counts[index + 1 :])
                    further.setdefault(after, []).extend((*assignment, index) for assignment in assignments)
        left = len(shapes) - len(next(iter(further.values()))[0])
        ways = {
            counts: assignments[:2]
            for counts, assignments in further.items()
            if sum(map(len, groups)) - sum(counts) <= left
        }
        if not 0 < len(ways) < 10_000:
            return None
    if len(assignments := ways.get(tuple(map(len, groups)), [])) != 1:
        return None
    return [
        [name for name, at in zip(shapes, assignments[0], strict=True) if at == index] for index in range(len(groups))
    ]

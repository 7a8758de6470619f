"""Finds a model's experts, and says which rank holds each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from dtf.checkpoint.format.shard_spec import ShardSpec, chunk
from dtf.checkpoint.torch.weights import adapters
from dtf.comm import compat
from dtf.parallel import blocks
from dtf.parallel.expert.expert_list import ExpertList
from dtf.parallel.options import Expert, LayoutError


class ExpertSet(NamedTuple):
    """The experts of one layer: a ModuleList, or a module of Transformers whose parameters stack them."""

    name: str
    module: Any
    size: int

    @property
    def is_stacked(self) -> bool:
        return not isinstance(self.module, nn.ModuleList)

    @property
    def is_looped(self) -> bool:
        """Whether the model's own code calls the experts one by one."""
        return not self.is_stacked and type(self.module).forward is not ExpertList.forward


@dataclass(frozen=True)
class ExpertPlan:
    """A model's experts. Each rank holds an equal run of every set.

    Every rank keeps all parameters, so that the ranks' optimizers and checkpoints list the same. Those of another
    rank's expert in a list have no rows.
    """

    sets: Sequence[ExpertSet]
    ranks: int
    #: By the name of each parameter of an expert, the rank that holds it; None if it stacks all experts.
    owners: dict[str, int | None]

    def own(self, experts: ExpertSet, rank: int) -> range:
        """The numbers of the experts that `rank` holds."""
        return range(*chunk(experts.size, rank, self.ranks))

    def piece(self, name: str, shape: Sequence[int], rank: int) -> ShardSpec:
        """What `rank` holds of an expert's parameter."""
        whole, owner = ShardSpec.whole(shape), self.owners[name]
        if owner is None:
            return whole.narrowed(0, [chunk(shape[0], rank, self.ranks)])
        return whole if owner == rank else whole.narrowed(0, [])

    def contains(self, name: str) -> bool:
        """Whether the module `name` is a set of experts or lies in one."""
        return any(blocks.within(name, experts.name) for experts in self.sets)

    def units(self, rank: int) -> list[blocks.Block]:
        """The modules that hold the experts of `rank`."""
        found = []
        for experts in self.sets:
            if experts.is_stacked:
                found.append(blocks.Block(experts.name, experts.module))
            else:
                found += [blocks.Block(f"{experts.name}.{at}", experts.module[at]) for at in self.own(experts, rank)]
        return found


def make_plan(module: nn.Module, options: Expert, ranks: int) -> ExpertPlan:
    """Divide the modules that `options` names, or else those called "experts", among so many `ranks`."""
    named = {name: layer for name, layer in module.named_modules() if name}
    if options.modules is None:
        chosen = {name for name in named if name.rpartition(".")[2] == "experts"}
    else:
        chosen = set(blocks.matching(options.modules, named, "Expert(modules=...)"))
    sets = [_expert_set(name, layer) for name, layer in named.items() if blocks.enclosing(name, chosen) == name]
    if not sets:
        raise LayoutError(
            'The model has no module called "experts". Name its lists of experts with dtf.Expert(modules=[...]).'
        )
    uses, owners = blocks.count_uses(module), dict[str, int | None]()
    for experts in sets:
        if experts.size % ranks:
            raise LayoutError(f"{ranks} ranks cannot share the {experts.size} experts of {experts.name} equally.")
        for name, layer, key, tensor in blocks.slots(experts.module, experts.name):
            if not isinstance(tensor, nn.Parameter):
                if not compat.is_non_persistent(layer, key):
                    raise LayoutError(f"An expert cannot store a buffer, as {name} is. Give it persistent=False.")
            elif uses[id(tensor)] > 1:
                raise LayoutError(f"{name} is tied to another parameter, but an expert lives on one rank. Untie it.")
            elif not tensor.dim():
                raise LayoutError(f"An expert's parameter needs a dimension. Give {name} the shape (1,).")
            elif experts.is_stacked:
                owners[name] = None
            else:
                number = name.removeprefix(f"{experts.name}.").partition(".")[0]
                if not number.isdecimal():
                    raise LayoutError(f"{name} belongs to no one expert. Move it out of the list.")
                owners[name] = int(number) // (experts.size // ranks)
    return ExpertPlan(sets, ranks, owners)


def stacked_names(layer: Any) -> list[str]:
    """The keys of the two matrices of Transformers' stacked experts."""
    return ["gate_up_proj" if layer.has_gate else "up_proj", "down_proj"]


def _expert_set(name: str, layer: Any) -> ExpertSet:
    if isinstance(layer, nn.ModuleList) and len(layer):
        return ExpertSet(name, layer, len(layer))
    if adapters.is_adapter_layer(layer):
        raise LayoutError(
            f"{name} has an adapter, whose matrices span all its experts. Put the adapter on other layers only, as "
            'with LoraConfig(target_modules=["q_proj", "v_proj"]).'
        )
    if all(hasattr(layer, flag) for flag in ("has_gate", "has_bias", "is_transposed")):
        keys = stacked_names(layer)
        keys += [f"{key}_bias" for key in keys if layer.has_bias]
        if set(keys) == set(dict(layer.named_parameters())) and not getattr(layer, "has_post_expert_norm", False):
            return ExpertSet(name, layer, len(layer.down_proj))
    raise LayoutError(
        f"dtf cannot divide {name}, a {type(layer).__name__}, into experts. It takes a dtf.ExpertList, an "
        "nn.ModuleList, or stacked experts of Transformers that have only an up and a down projection."
    )

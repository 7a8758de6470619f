"""What each rank of a pipeline, or any rank without one, holds and runs under a layout."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from dtf.parallel import blocks
from dtf.parallel.options import Layout
from dtf.parallel.parallel_plan import ParallelPlan
from dtf.parallel.planner.costs import Cost


@dataclass
class Weights:
    """The bytes of some parameters on one rank, before FSDP shards them."""

    held: float = 0
    trained: float = 0
    #: As FSDP gathers them, and their gradients as it reduces them.
    gathered: float = 0
    reduced: float = 0
    #: Of the largest that is trained, and of all before the layout has split them.
    largest: float = 0
    unsplit: float = 0
    #: Those of them that belong to experts which the ranks divide, if there are any.
    experts: "Weights | None" = None

    @property
    def share(self) -> float:
        """The fraction of these parameters that the rank holds."""
        return self.held / self.unsplit if self.unsplit else 1

    def dense(self, name: str) -> float:
        """The field `name`, without the experts."""
        return float(getattr(self, name) - getattr(self.experts, name, 0))

    def shard(self, name: str, layout: Layout) -> float:
        """What FSDP leaves a rank of the field `name`. It divides experts only among the ranks that have the same."""
        of_experts: float = getattr(self.experts, name, 0)
        return self.dense(name) / shard_count(layout) + of_experts / layout.sizes["sharded"]

    def add(self, parameter: nn.Parameter, values: int, mixed_precision: bool, *, is_expert: bool = False) -> None:
        """Count `parameter`, of which the rank holds so many `values`."""
        if is_expert:
            self.experts = self.experts or Weights()
            self.experts.add(parameter, values, mixed_precision)
        size, is_cast = parameter.element_size(), mixed_precision and parameter.is_floating_point()
        self.held += values * size
        self.unsplit += parameter.numel() * size
        self.gathered += values * (2 if is_cast else size)
        if parameter.requires_grad:
            self.trained += values * size
            self.reduced += values * (4 if is_cast else size)
            self.largest = max(self.largest, values * size)


@dataclass(frozen=True)
class Stage:
    """One pipeline stage, or the whole of a model that has no pipeline."""

    number: int
    total: Weights
    #: By the name of the block, and under "" what is outside the blocks.
    weights: Mapping[str, Weights]
    #: The parts of the forward pass that it runs.
    costs: Sequence[Cost]
    #: The blocks that can run on a part of a sequence, and those that activation checkpointing runs again.
    repeated: frozenset[str]
    checkpointed: frozenset[str]
    #: Whether tensor parallelism splits the repeated blocks' sequences too, where their length divides.
    splits_sequences: bool
    chunked_loss: bool

    def context(self, layout: Layout, cost: Cost) -> int:
        """The number of ranks among which context parallelism divides this part."""
        is_split = cost.name in self.repeated or (self.chunked_loss and not cost.name)
        return layout.sizes["context"] if is_split else 1


def stages_of(
    module: nn.Module, plan: ParallelPlan, costs: Sequence[Cost], *, splits_sequences: bool, chunked_loss: bool
) -> list[Stage]:
    """A `Stage` for each pipeline rank."""
    names = {cost.name for cost in costs if cost.name}
    repeated = frozenset(block.name for block in blocks.repeated(blocks.main_stack(module)))
    marked = {name for name in names if blocks.inherits(module.get_submodule(name), "GradientCheckpointingLayer")}
    runs = plan.pipeline.runs() if plan.pipeline else [[]]
    firsts = {run[0].name: number for number, run in enumerate(runs) if number}
    by_stage, number = [list[Cost]() for _ in runs], 0
    for cost in costs:
        number = firsts.get(cost.name, number)
        by_stage[number].append(cost)
    totals, weights = [Weights() for _ in runs], [defaultdict[str, Weights](Weights) for _ in runs]
    for name, parameter in module.named_parameters():
        values, block = math.prod(plan.piece(name, parameter.shape, 0).local_shape), blocks.enclosing(name, names)
        for number in range(len(runs)):
            for counted in (totals[number], weights[number][block or ""]) if plan.holds(number, name) else ():
                counted.add(
                    parameter, values, bool(plan.layout.sharded.mixed_precision), is_expert=plan.is_expert(name)
                )
    return [
        Stage(number, totals[number], weights[number], own, repeated, repeated | marked, splits_sequences, chunked_loss)
        for number, own in enumerate(by_stage)
    ]


def is_encoder_decoder(module: nn.Module) -> bool:
    """Whether this is a Transformers model such as T5 or BART."""
    return bool(getattr(getattr(module, "config", None), "is_encoder_decoder", False))


def shard_count(layout: Layout) -> int:
    """The number of ranks among which FSDP divides each parameter but an expert's."""
    sizes = layout.sizes
    return sizes["sharded"] * sizes["expert"] * sizes["context"] if sizes["sharded"] > 1 else 1


def attention_heads(layout: Layout, heads: int, key_heads: int) -> tuple[float, float]:
    """A rank's heads of queries, and of keys, under context parallelism. It repeats heads that do not divide."""
    tensor, context = layout.sizes["tensor"], layout.sizes["context"]
    heads, key_heads = math.ceil(heads / tensor), math.ceil(key_heads / tensor)
    if heads % context:
        return math.ceil(heads / context), math.ceil(heads / context)
    return heads / context, math.lcm(key_heads, context) / context

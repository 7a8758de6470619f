"""What a layout means for a model. Nothing here changes the model or needs the ranks."""

import functools
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from torch import nn

from dtf.checkpoint.format.shard_spec import ShardSpec
from dtf.cluster.hosts import list_some
from dtf.errors import UsageError
from dtf.parallel import blocks
from dtf.parallel.ddp.max_norm import limits_norm
from dtf.parallel.expert import plan as expert_plan
from dtf.parallel.options import KINDS, Layout, LayoutError, resolve
from dtf.parallel.pipeline import plan as pipeline_plan
from dtf.parallel.tensor import plan as tensor_plan


class ParallelPlan:
    """How a layout divides a model: its tensor splits, stages and FSDP units. Raises a LayoutError if it cannot."""

    def __init__(self, module: nn.Module, layout: Layout) -> None:
        self.layout, sizes = layout, layout.sizes
        self.parameters = [name for name, _ in module.named_parameters()]
        slots, uses = list(blocks.slots(module)), blocks.count_uses(module)
        self._tied = {slot.name for slot in slots if uses[id(slot.tensor)] > 1}
        self.tensor = tensor_plan.make_plan(module, layout.tensor, sizes["tensor"]) if sizes["tensor"] > 1 else None
        split = self.tensor.split_parameters(module) if self.tensor else {}
        by_tensor = {id(module.get_parameter(name)): how for name, how in split.items()}
        self.split = {slot.name: by_tensor[id(slot.tensor)] for slot in slots if id(slot.tensor) in by_tensor}
        is_encoder_decoder = getattr(getattr(module, "config", None), "is_encoder_decoder", False)
        if is_encoder_decoder and sizes["pipeline"] * sizes["context"] > 1:
            raise LayoutError("An encoder and a decoder cannot be pipelined, or have their sequences split.")
        self.pipeline = None
        if sizes["pipeline"] > 1:
            self.pipeline = pipeline_plan.make_plan(module, layout.pipeline, sizes["pipeline"])
        stack = blocks.repeated(blocks.main_stack(module))
        self._units = _find_units(module, layout.sharded.blocks) if sizes["sharded"] > 1 else []
        self.experts = expert_plan.make_plan(module, layout.expert, sizes["expert"]) if sizes["expert"] > 1 else None
        if experts := self.experts:
            if self.pipeline and any(experts.contains(block.name) for block in self.pipeline.stack):
                raise LayoutError("A pipeline needs a list of blocks, and this model's only list is its experts.")
            self._units = [[unit for unit in found if not experts.contains(unit.name)] for found in self._units]
        must_split_sequences = sizes["context"] > 1 or (self.tensor and layout.tensor.sequence)
        # dtf checks a block before FSDP gathers it, and so could not run a part of it that is gathered by itself.
        names = {block.name for block in stack}
        is_nested = any(blocks.enclosing(unit.name.rpartition(".")[0], names) for row in self._units for unit in row)
        if is_nested and must_split_sequences:
            raise LayoutError(
                "Sequences cannot be split if Sharded(blocks=...) names parts of blocks. Name whole ones."
            )
        is_reused = len({block.module for block in stack}) < len(stack)
        if is_reused and must_split_sequences:
            raise LayoutError("Sequences cannot be split in a model that lists one block several times.")
        #: `Tensor(sequence=...)`, whose default becomes False for blocks that are not from Transformers. Other code may
        #: pass tensors to a block through attributes, or read its output on only one rank, and no check can see that.
        self.sequence = layout.tensor.sequence
        if self.sequence is None and not all(blocks.inherits(b.module, "GradientCheckpointingLayer") for b in stack):
            self.sequence = False
        #: Each run of blocks along which sequences may stay split.
        self.sequence_runs: list[Sequence[blocks.Block]] = []
        if sizes["context"] > 1 or (self.tensor and not is_nested and not is_reused):
            for run in self.pipeline.runs() if self.pipeline else [stack]:
                if repeated := [block for block in run if block in stack]:
                    self.sequence_runs.append(repeated)
        if sizes["context"] > 1 and not stack:
            raise LayoutError("Context parallelism needs a model with a list of attention blocks.")

    def holds(self, stage: int, name: str) -> bool:
        """Whether the pipeline rank `stage` holds the parameter or buffer `name`."""
        return self.pipeline is None or stage in self.pipeline.holders[name]

    def is_partial(self, name: str) -> bool:
        """Whether a sum over such parameters would lack other ranks' slices, stages or experts."""
        if self.is_expert(name):
            return True
        stack = {block.name for block in self.pipeline.stack} if self.pipeline else set()
        return name in self.split or (blocks.enclosing(name, stack) is not None and name not in self._tied)

    def is_expert(self, name: str) -> bool:
        """Whether the parameter `name` belongs to experts that the ranks divide among them."""
        return self.experts is not None and name in self.experts.owners

    def piece(self, name: str, shape: Sequence[int], rank: int) -> ShardSpec:
        """The slice of a parameter that the tensor- or expert-parallel `rank` holds, before FSDP shards it."""
        if self.experts is not None and self.is_expert(name):
            return self.experts.piece(name, shape, rank)
        if name not in self.split:
            return ShardSpec.whole(shape)
        dim, cut = self.split[name]
        return ShardSpec.whole(shape).narrowed(dim, cut.spans(rank, self.layout.sizes["tensor"]))

    def units(self, stage: int) -> list[list[blocks.Block]]:
        """The lists of modules that a rank gathers one at a time."""
        if self.pipeline is None:
            return self._units
        lists = (
            [unit for unit in found if any(blocks.within(unit.name, block.name) for block in run)]
            for run in self.pipeline.runs(stage)
            for found in self._units
        )
        return [found for found in lists if found]

    def expert_units(self, stage: int, rank: int) -> list[blocks.Block]:
        """The modules with the experts of the expert-parallel `rank`, which are sharded apart from their blocks."""
        return [
            unit
            for unit in (self.experts.units(rank) if self.experts else ())
            if any(self.holds(stage, name) for name in self.parameters if blocks.within(name, unit.name))
        ]

    def describe(self) -> str:
        """A summary for the log."""
        notes = []
        if self.pipeline:
            notes.append(f"Stages begin at {', '.join(run[0].name for run in self.pipeline.runs())}.")
        if self.tensor:
            whole = f"; every rank holds {list_some(self.tensor.whole)} whole" if self.tensor.whole else ""
            notes.append(f"{len(self.tensor.cuts)} layers are split{whole}.")
        if self.experts:
            notes.append(f"The experts of {len(self.experts.sets)} layers are divided.")
        return " ".join([f"The layout is {self.layout}.", *notes])


def settled(layout: Layout, module: nn.Module, dtype: torch.dtype | None, on_gpu: bool) -> Layout:
    """`layout` with `mixed_precision` decided. Without it, autocast keeps a bf16 copy of each block on each rank."""
    if layout.sharded.mixed_precision is not None:
        return layout
    # Batch norms, and on the CPU other norms too, refuse bf16 weights beside float32 values.
    suits = on_gpu and not any(hasattr(layer, "running_mean") for layer in module.modules())
    wanted = suits and dtype == torch.bfloat16 and layout.sizes["sharded"] > 1
    return replace(layout, sharded=replace(layout.sharded, mixed_precision=wanted))


def all_layouts(ranks: int, kinds: Sequence[str] = tuple(KINDS)) -> Iterator[Layout]:
    """Every way to divide so many `ranks` among these `kinds` of parallelism."""
    divisors = [size for size in range(1, ranks + 1) if ranks % size == 0]
    for sizes in itertools.product(divisors, repeat=len(kinds) - 1):
        if ranks % math.prod(sizes):
            continue
        with suppress(LayoutError):
            yield resolve({kinds[0]: None, **dict(zip(kinds[1:], sizes, strict=True))}, ranks)


def alternatives(module: nn.Module, ranks: int, can_run: Callable[[Layout], bool]) -> str:
    """The layouts of one or two kinds that suit the model. Whether some suit its code shows only when that runs."""
    has_attention = any(re.search("att(n|ention)", name, re.IGNORECASE) for name, _ in module.named_modules())
    certain, possible = list[str](), list[str]()
    layouts = [layout for layout in all_layouts(ranks) if _count_kinds(layout) <= 2 and can_run(layout)]
    suits = functools.cache(functools.partial(_suits, module))
    for layout in sorted(layouts, key=lambda layout: (_count_kinds(layout), -layout.sizes["sharded"])):
        sizes = layout.sizes
        if all(itertools.starmap(suits, sizes.items())) and (has_attention or sizes["context"] == 1):
            (possible if layout.splits_passes else certain).append(str(layout))
    text = f"On {ranks} rank(s), these would work: {_some_of(certain)}."
    if possible:
        text += f" Depending on its forward(), which the first step checks, these may: {_some_of(possible)}."
    return text


def _suits(module: nn.Module, kind: str, size: int) -> bool:
    try:
        ParallelPlan(module, resolve(kind, size))
    except UsageError:
        return False
    return True


def _count_kinds(layout: Layout) -> int:
    return sum(size > 1 for size in layout.sizes.values())


def _some_of(layouts: list[str]) -> str:
    return ", ".join(layouts if len(layouts) <= 8 else [*layouts[:8], "and more"])


def _find_units(module: nn.Module, patterns: Sequence[str] | None) -> list[list[blocks.Block]]:
    if scalar := next((name for name, parameter in module.named_parameters() if not parameter.dim()), None):
        raise LayoutError(f"FSDP cannot shard {scalar}, which has no dimension. Give it the shape (1,).")
    if table := next((name for name, layer in module.named_modules() if limits_norm(layer)), None):
        raise LayoutError(f"{table} has a max_norm, and so changes its weight in the forward pass, which shards lose.")
    if patterns is None:
        lists = blocks.block_lists(module)
    else:
        named = dict(module.named_modules())
        chosen = blocks.matching(patterns, named, "Sharded(blocks=...)")
        outermost = [
            name for name in named if name in chosen and not any(name.startswith(f"{outer}.") for outer in chosen)
        ]
        families = itertools.groupby(outermost, lambda name: name.rpartition(".")[0])
        lists = [[blocks.Block(name, named[name]) for name in family if name] for _, family in families]
    # A parameter that two modules share must be gathered for both, so such modules are left to the root.
    uses = blocks.count_uses(module)

    def stands_alone(block: blocks.Block) -> bool:
        own = Counter(id(slot.tensor) for slot in blocks.slots(block.module) if isinstance(slot.tensor, nn.Parameter))
        return bool(own) and all(uses[key] == count for key, count in own.items())

    units = [kept for found in lists if (kept := list(filter(stands_alone, found)))]
    names = {unit.name for found in units for unit in found}
    dtypes: dict[str | None, torch.dtype] = {}
    for name, parameter in module.named_parameters():
        unit, dtype = blocks.enclosing(name, names), parameter.dtype
        if parameter.requires_grad and dtypes.setdefault(unit, dtype) != dtype:
            raise LayoutError(f"FSDP needs one type for a block's trained parameters, but {name} is of {dtype}.")
    return units

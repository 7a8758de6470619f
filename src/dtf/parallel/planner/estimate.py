"""A layout's peak memory and step time, for training with AdamW."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import nn

from dtf.cluster.device_specs import Device
from dtf.comm.mesh import DIMENSIONS
from dtf.parallel import blocks
from dtf.parallel.ddp.buckets import bucket_bytes
from dtf.parallel.options import Layout
from dtf.parallel.parallel_plan import ParallelPlan, settled
from dtf.parallel.planner.profile import Cost, Profile

#: The share of a device's peak that matrix products reach, and of its computing time that can hide transfers.
_EFFICIENCY, _OVERLAP = 0.45, 0.8
#: The share of a link's rate that headers leave, and of the memory's that simple kernels reach.
_PAYLOAD, _STREAMING = 0.95, 0.8
#: For each step of a ring. Gloo hands every message to a thread that has to wake up.
_GPU_LATENCY_S, _CPU_LATENCY_S = 1e-5, 1e-3
#: The rest of a device's memory goes to its runtime and to fragmentation.
USABLE = 0.9


@dataclass(frozen=True)
class Cluster:
    """The devices and network that the planner plans for."""

    device: Device
    ranks: int
    per_machine: int
    #: Each rank's share of its machine's network, in GB/s.
    network_gb_s: float


@dataclass(frozen=True)
class Workload:
    """The work of one training step, whatever the layout."""

    profile: Profile
    #: In a step, on all ranks together.
    micro_batches: int
    #: The dtype of autocast, if it is on.
    dtype: torch.dtype | None


@dataclass(frozen=True)
class Estimate:
    """A layout's predicted memory and step time."""

    layout: Layout
    #: In bytes, on the fullest rank. The state is weights, gradients and the optimizer's.
    state: float
    peak: float
    step_s: float
    #: Of `step_s`: transfers that nothing hides, and a pipeline's idle time.
    waiting_s: float


@dataclass(frozen=True)
class _Stage:
    """One pipeline stage, or the whole of a model that has no pipeline."""

    #: Its parameters' bytes before sharding: all, trained, the largest, outside the blocks, the largest block.
    held: float
    trained: float
    largest: float
    outside_blocks: float
    block: float
    #: The costs of its blocks, and of what else it runs.
    inner: list[Cost]
    outer: list[Cost]


def estimates(module: nn.Module, layout: Layout, work: Workload, cluster: Cluster) -> Iterator[Estimate]:
    """Estimate the layout without and with activation checkpointing. Raises if it does not suit the model."""
    layout = settled(layout, module, work.dtype, cluster.device.is_gpu)
    plan = ParallelPlan(module, layout)
    stages = [_stage(module, plan, work.profile, number) for number in range(layout.sizes["pipeline"])]
    is_half = work.dtype is not None or next(module.parameters()).element_size() == 2
    speed = (cluster.device.tflops if is_half else cluster.device.tflops_fp32) * 1e12 * _EFFICIENCY
    turns = math.ceil(work.micro_batches / (layout.sizes["data"] * layout.sizes["sharded"]))
    for checkpointing in (False, True) if blocks.repeated(blocks.main_stack(module)) else (False,):
        chosen = replace(layout, sharded=replace(layout.sharded, activation_checkpointing=checkpointing))
        memories = [_memory(chosen, stage, number, turns, cluster) for number, stage in enumerate(stages)]
        state, peak = max(memories, key=lambda memory: memory[1])
        step_s, busy_s = max(_time(chosen, stage, turns, speed, cluster) for stage in stages)
        yield Estimate(chosen, state, peak, step_s, step_s - busy_s)


def _stage(module: nn.Module, plan: ParallelPlan, profile: Profile, number: int) -> _Stage:
    sizes, trained, by_block = [0], 0, dict[str, float]()
    for name, parameter in module.named_parameters():
        if plan.holds(number, name):
            sizes.append(math.prod(plan.piece(name, parameter.shape, 0).local_shape) * parameter.element_size())
            if parameter.requires_grad:
                trained += sizes[-1]
            block = blocks.enclosing(name, profile.blocks) or ""
            by_block[block] = by_block.get(block, 0) + sizes[-1]
    outside = by_block.pop("", 0)
    names = [block.name for block in plan.pipeline.runs()[number]] if plan.pipeline else list(profile.blocks)
    inner = [profile.blocks[name] for name in names]
    outer = [profile.before] if number == 0 else []
    if number == plan.layout.sizes["pipeline"] - 1:
        outer.append(profile.after)
    return _Stage(sum(sizes), trained, max(sizes), outside, max(by_block.values(), default=0), inner, outer)


def _memory(layout: Layout, stage: _Stage, number: int, turns: int, cluster: Cluster) -> tuple[float, float]:
    """The bytes of the stage's state, and at its peak."""
    sizes, inner, outer = layout.sizes, stage.inner, stage.outer
    is_sharded, context = sizes["sharded"] > 1, sizes["context"]
    shards = sizes["sharded"] * context if is_sharded else 1
    gradients = stage.trained / shards
    resident = (stage.held + 2 * stage.trained) / shards

    def saved(cost: Cost) -> float:
        own = (cost.saved - cost.splittable * (1 - 1 / sizes["tensor"])) / context
        casts = 0 if layout.sharded.mixed_precision else cost.casts / sizes["tensor"]
        return own + casts + (cost.keys_and_values if context > 1 else 0)

    fullest = max(map(saved, inner), default=0)
    checkpointing = layout.sharded.activation_checkpointing
    in_blocks = sum(cost.hidden / context if checkpointing else saved(cost) for cost in inner)
    one_pass = in_blocks + sum(cost.saved + cost.casts for cost in outer)
    depth = min(turns, sizes["pipeline"] - number)
    queued = one_pass * (depth - 1)
    # Buckets keep their memory between steps, and later micro-batches find the gradients of earlier ones.
    kept = gradients if turns > depth or (not is_sharded and sizes["data"] * context > 1) else 0
    in_block = max((cost.extra for cost in inner), default=0) / sizes["tensor"] / context
    if checkpointing:
        in_block += fullest
    # FSDP holds what is outside the blocks, and at a block: itself, the next, and its gradients on their way.
    root, moving = (stage.outside_blocks, 3 * stage.block) if is_sharded else (0, 0)
    at_loss = kept + queued + one_pass + root + max((cost.extra for cost in outer), default=0)
    at_last_block = kept + queued + in_blocks + 2 * root + moving + in_block
    at_end = gradients + queued + max(2 * root + moving + in_block + fullest, 3 * root, 2 * stage.largest)
    # On a GPU, torch's optimizers update all tensors at once, through a copy of their size.
    at_update = gradients + (gradients if cluster.device.is_gpu else 2 * stage.largest / shards)
    return resident + gradients, resident + max(at_loss, at_last_block, at_end, at_update)


def _time(layout: Layout, stage: _Stage, turns: int, speed: float, cluster: Cluster) -> tuple[float, float]:
    """The seconds of the stage's step, and those in which it is busy."""
    sizes, inner, outer = layout.sizes, stage.inner, stage.outer
    passes = 4 if layout.sharded.activation_checkpointing else 3
    flops = passes * sum(cost.flops for cost in inner) / sizes["tensor"] / sizes["context"]
    computing = (flops + 3 * sum(cost.flops for cost in outer)) / speed
    # A CPU's cores do the sending too, so computing hides nothing.
    overlap, latency_s = (_OVERLAP, _GPU_LATENCY_S) if cluster.device.is_gpu else (0.0, _CPU_LATENCY_S)

    def touching(size: float) -> float:
        return size / (cluster.device.memory_gb_s * 1e9 * _STREAMING)

    def moving(size: float, calls: int, *kinds: str) -> float:
        """The time to gather or scatter `size` bytes among the ranks along `kinds`. An all-reduce does both."""
        ranks = math.prod(sizes[kind] for kind in kinds)
        outermost = next((DIMENSIONS.index(kind) for kind in kinds if sizes[kind] > 1), 0)
        reach = math.prod(sizes[kind] for kind in DIMENSIONS[outermost:])
        # A ring leaves a machine once, and has the network to itself if no other ring starts there.
        inside = max(1, cluster.per_machine * ranks // reach)
        gb_s = cluster.device.link_gb_s
        gb_s = gb_s if reach <= cluster.per_machine else min(gb_s, _PAYLOAD * cluster.network_gb_s * inside)
        return size * (ranks - 1) / ranks / (gb_s * 1e9) + calls * latency_s * (ranks - 1)

    def beside(transfer_s: float, computing_s: float) -> float:
        return max(transfer_s - overlap * computing_s, (1 - overlap) * transfer_s)

    hidden = max((cost.hidden for cost in inner), default=0)
    exposed = sum(moving(2 * cost.exchanged, 2 * cost.exchanges, "tensor") for cost in (*inner, *outer)) * passes / 3
    exposed += sum(moving(2 * cost.keys_and_values, 4, "context") for cost in inner) + moving(2 * hidden, 2, "context")
    exposed += moving(2 * hidden, 1, "pipeline")
    shards = sizes["sharded"] * sizes["context"] if sizes["sharded"] > 1 else 1
    if shards > 1:
        whole = (1 if layout.sharded.mixed_precision else 2) * stage.held + stage.trained
        # FSDP copies all that it sends or receives, out of one buffer and into another.
        exposed += beside(moving(whole, 3 * len(inner), "sharded", "context"), computing) + touching(3 * whole)
        reducing = beside(moving(2 * stage.trained / shards, 2 * len(inner), "data"), computing * 2 / 3)
    else:
        # The last bucket can leave only once the backward pass is over.
        last = min(stage.trained, bucket_bytes(layout.data, 0, compressed=False))
        reducing = beside(moving(2 * (stage.trained - last), 0, "data", "context"), computing * 2 / 3)
        reducing += moving(2 * last, 2, "data", "context")
        if sizes["data"] * sizes["context"] > 1:
            reducing += touching(2 * stage.trained)
    # Each pass writes its gradients and adds them up. AdamW reads four values for each weight, and writes three.
    busy = turns * computing + touching((3 * turns - 2 + 7) * stage.trained / shards)
    return busy + turns * exposed + (sizes["pipeline"] - 1) * (computing + exposed) + reducing, busy

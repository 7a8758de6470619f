"""A layout's peak memory and step time, for training with AdamW."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn

from dtf.cluster.device_specs import Device
from dtf.comm.mesh import DIMENSIONS
from dtf.parallel.ddp.buckets import bucket_bytes
from dtf.parallel.options import Layout
from dtf.parallel.parallel_plan import settled
from dtf.parallel.planner.memory import memory
from dtf.parallel.planner.stages import Stage, Weights, attention_heads, shard_count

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
    """The work of one training step."""

    module: nn.Module
    #: Gives what the ranks hold and run under a layout, or nothing if the layout does not suit.
    stages: Callable[[Layout], Sequence[Stage]]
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
    #: The peak without the optimizer's step, in which a fused optimizer needs no more than the state.
    peak_in_passes: float
    step_s: float
    #: Of `step_s`: transfers that nothing hides, and a pipeline's idle time.
    waiting_s: float


def estimates(layout: Layout, work: Workload, cluster: Cluster) -> Iterator[Estimate]:
    """Estimate the layout without and with activation checkpointing, if it suits the model."""
    on_gpu = cluster.device.is_gpu
    layout = settled(layout, work.module, work.dtype, on_gpu)
    if not (stages := work.stages(layout)):
        return
    turns = math.ceil(work.micro_batches / (layout.sizes["data"] * layout.sizes["sharded"] * layout.sizes["expert"]))
    for checkpointing in (False, True) if stages[0].repeated else (False,):
        chosen = replace(layout, sharded=replace(layout.sharded, activation_checkpointing=checkpointing))
        memories = [memory(chosen, stage, turns, on_gpu) for stage in stages]
        fullest, in_passes = max(memories), max(found.in_passes for found in memories)
        step_s, busy_s = max(_time(chosen, stage, turns, cluster) for stage in stages)
        yield Estimate(chosen, fullest.state, fullest.peak, in_passes, step_s, step_s - busy_s)


class _Links:
    """The times of collectives under one layout."""

    def __init__(self, layout: Layout, cluster: Cluster) -> None:
        self._sizes, self._cluster = layout.sizes, cluster
        self._latency_s = _GPU_LATENCY_S if cluster.device.is_gpu else _CPU_LATENCY_S

    def ring_s(self, size: float, calls: float, *kinds: str) -> float:
        """The time to gather or scatter `size` bytes among the ranks along `kinds`. An all-reduce does both."""
        (ranks, inside), gb_s = self._ranks(kinds), self._cluster.device.link_gb_s
        if inside < ranks:  # A ring leaves a machine once, and has the network to itself if no other ring starts there.
            gb_s = min(gb_s, _PAYLOAD * self._cluster.network_gb_s * inside)
        return size * (ranks - 1) / ranks / (gb_s * 1e9) + calls * self._latency_s * (ranks - 1)

    def all_to_all_s(self, size: float, calls: float, kind: str) -> float:
        """The time for each rank along `kind` to share out `size` bytes among them."""
        ranks, inside = self._ranks([kind])
        over_network_s = size * (ranks - inside) / ranks / (_PAYLOAD * self._cluster.network_gb_s * 1e9)
        over_links_s = size * (ranks - 1) / ranks / (self._cluster.device.link_gb_s * 1e9)
        return max(over_network_s, over_links_s) + (calls * self._latency_s if ranks > 1 else 0)

    def _ranks(self, kinds: Sequence[str]) -> tuple[int, int]:
        """The number of ranks along `kinds`, and how many of them share a machine."""
        ranks = math.prod(self._sizes[kind] for kind in kinds)
        outermost = min((DIMENSIONS.index(kind) for kind in kinds if self._sizes[kind] > 1), default=0)
        reach = math.prod(self._sizes[kind] for kind in DIMENSIONS[outermost:])
        return ranks, min(ranks, max(1, self._cluster.per_machine * ranks // reach))


def _micro_batch_time(layout: Layout, stage: Stage, device: Device, links: _Links) -> tuple[float, float]:
    """The seconds in which the stage computes for one micro-batch, and those in which it exchanges activations."""
    computing = exposed = 0.0
    for cost in stage.costs:
        forwards = 2 if layout.sharded.activation_checkpointing and cost.name in stage.checkpointed else 1
        context, in_float32 = stage.context(layout, cost), cost.float32_flops / cost.flops if cost.flops else 0
        flops = (forwards * cost.flops + cost.backward_flops) / context
        flops *= stage.weights[cost.name].share if layout.sizes["tensor"] > 1 else 1
        computing += flops * (in_float32 / device.tflops_fp32 + (1 - in_float32) / device.tflops) / 1e12 / _EFFICIENCY
        # Half of what is exchanged goes in the forward pass.
        exposed += links.ring_s(2 * cost.exchanged / context, 2 * cost.exchanges, "tensor") * (forwards + 1) / 2
        for routed in cost.routed:  # Tokens go to their experts and come back.
            exposed += links.all_to_all_s(2 * routed, 2, "expert") * (forwards + 1)
        for call in cost.attention if context > 1 else ():
            size = 2 * sum(attention_heads(layout, call.heads, call.key_heads)) * call.head_bytes
            exposed += links.all_to_all_s(size, 4, "context") * (forwards + 1)
    hidden = max((cost.hidden for cost in stage.costs), default=0)
    if not stage.chunked_loss:
        exposed += links.ring_s(2 * hidden, 2, "context")
    return computing, exposed + links.ring_s(2 * hidden, 1, "pipeline")


def _time(layout: Layout, stage: Stage, turns: int, cluster: Cluster) -> tuple[float, float]:
    """The seconds of the stage's step, and those in which it is busy."""
    sizes, total, links, shards = layout.sizes, stage.total, _Links(layout, cluster), shard_count(layout)
    computing, exposed = _micro_batch_time(layout, stage, cluster.device, links)
    # A CPU's cores do the sending too, so computing hides nothing.
    overlap, units = _OVERLAP if cluster.device.is_gpu else 0.0, len(stage.weights)

    def touching(size: float) -> float:
        return size / (cluster.device.memory_gb_s * 1e9 * _STREAMING)

    def beside(transfer_s: float, computing_s: float) -> float:
        return max(transfer_s - overlap * computing_s, (1 - overlap) * transfer_s)

    experts, sharing = total.experts or Weights(), ("sharded", "expert", "context")
    # FSDP copies all that it sends or receives, out of one buffer and into another.
    if shards > 1 and sizes["pipeline"] > 1:  # The stage is gathered before its first pass and reduced after its last.
        dense, of_experts = total.dense("gathered") + total.dense("reduced"), experts.gathered + experts.reduced
        once = links.ring_s(dense, 2 * units, *sharing) + links.ring_s(of_experts, 0, "sharded")
        once += touching(3 * (dense + of_experts)) + links.ring_s(2 * total.shard("reduced", layout), 2 * units, "data")
        summed = total.reduced
    elif shards > 1:  # What is outside the blocks stays gathered for the backward pass. Experts are not prefetched.
        dense = 2 * total.dense("gathered") - stage.weights[""].gathered + total.dense("reduced")
        hidden_s = links.ring_s(dense, 3 * units, *sharing) + links.ring_s(experts.reduced, 0, "sharded")
        exposed += beside(hidden_s, computing) + links.ring_s(2 * experts.gathered, 0, "sharded")
        exposed += touching(3 * (dense + 2 * experts.gathered + experts.reduced))
        once = beside(links.ring_s(2 * total.shard("reduced", layout), 2 * units, "data"), computing * 2 / 3)
        summed = total.shard("trained", layout)
    else:  # The last bucket, and the experts' gradients, can leave only once the backward pass is over.
        dense, peers, summed = total.dense("trained"), ("data", "expert", "context"), total.trained
        last = min(dense, bucket_bytes(layout.data, 0, compressed=False))
        once = beside(links.ring_s(2 * (dense - last), 0, *peers), computing * 2 / 3)
        once += links.ring_s(2 * last, 2, *peers) + links.ring_s(2 * experts.trained, 0, "data")
        if math.prod(sizes[kind] for kind in peers) > 1:
            once += touching(2 * dense)
    # Each pass writes its gradients and adds them up. AdamW reads four values for each weight, and writes three.
    busy = turns * computing + touching((3 * turns - 2) * summed + 7 * total.shard("trained", layout))
    return busy + turns * exposed + (sizes["pipeline"] - 1) * (computing + exposed) + once, busy

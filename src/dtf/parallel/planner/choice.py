"""Ranking the layouts, and saying why the first is first."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import psutil
import torch
from torch import nn

from dtf.cluster.device_specs import DEVICES, specs_of
from dtf.comm import transport
from dtf.comm.device import within_lent
from dtf.comm.world import World, island
from dtf.errors import UsageError
from dtf.log import get_logger
from dtf.parallel.options import Auto, Layout, Sharded
from dtf.parallel.parallel_plan import all_layouts
from dtf.parallel.planner.estimate import USABLE, Cluster, Estimate, estimates
from dtf.parallel.planner.workload import make_workload
from dtf.rpc import control


@dataclass(frozen=True)
class Ranking:
    """The layouts that suit a model, the best first."""

    #: Those that fit, the fastest first, and then the others, the smallest first.
    estimates: Sequence[Estimate]
    #: The bytes of a device that training can use.
    room: float

    @property
    def best(self) -> Estimate | None:
        """The fastest layout that fits in memory, if any does."""
        return self.estimates[0] if self.estimates[0].peak <= self.room else None

    def reason(self) -> str:
        """A sentence or two on why the first layout is first, or on what to do if none fits."""
        first, room = self.estimates[0], _gib(self.room)
        if self.best is None:
            return (
                f"No layout fits in {room}: the smallest, {spelled(first.layout)}, needs {_gib(first.peak)}. "
                "Use more devices, a smaller micro-batch, or dtf.Sharded(offload=True)."
            )
        text = f"{spelled(first.layout)} is the fastest that fits, with about {_gib(first.peak)} of {room}"
        text += f" and {first.step_s:.3g} s a step."
        if faster := [other for other in self.estimates if other.step_s < first.step_s]:
            rival = min(faster, key=lambda other: other.step_s)
            return f"{text} {spelled(rival.layout)} would be faster, but needs {_gib(rival.peak)}."
        if runner_up := next((other for other in self.estimates if other.layout.sizes != first.layout.sizes), None):
            return f"{text} {spelled(runner_up.layout)} would take {runner_up.step_s:.3g} s."
        return text


def rank_layouts(module: nn.Module, options: Auto, dtype: torch.dtype | None, cluster: Cluster) -> Ranking:
    """Estimate every layout that `options` allows on `cluster`, and sort them."""
    known = Auto().kinds
    if not options.kinds or isinstance(options.kinds, str) or set(options.kinds) - set(known):
        raise UsageError(f"kinds must be a list of some of {', '.join(known)}, not {options.kinds!r}.")
    work = make_workload(module, options, dtype, cluster)
    layouts = all_layouts(cluster.ranks, options.kinds)
    found = [estimate for layout in layouts for estimate in estimates(layout, work, cluster)]
    if not found:
        raise UsageError(
            f"No layout of {', '.join(options.kinds)} suits this model on {cluster.ranks} ranks. Allow more kinds."
        )
    room = USABLE * (options.memory_gib or cluster.device.memory_gib) * 2**30
    # With no batch to go by, the times are too rough to prefer a layout that asks more of the script.
    plain = [estimate for estimate in found if not estimate.layout.splits_passes]
    if options.example is None and any(estimate.peak <= room for estimate in plain):
        found = plain
    found.sort(key=lambda estimate: (0, estimate.step_s) if estimate.peak <= room else (1, estimate.peak))
    return Ranking(found, room)


def choose(module: nn.Module, options: Auto, dtype: torch.dtype | None) -> dict[str, Any]:
    """The `parallelism=` that "auto" stands for in this job. Rank 0 decides, for the device with the least memory."""
    here = cluster_here(island())

    def decide(memories: list[float]) -> Any:
        smallest = replace(here.device, memory_gib=min(memories))
        ranking = rank_layouts(module, options, dtype, replace(here, device=smallest))
        if ranking.best is None:
            raise UsageError(ranking.reason())
        get_logger().info("%s", ranking.reason())
        return [ranking.best.layout.sizes, ranking.best.layout.sharded.activation_checkpointing]

    memory = here.device.memory_gib
    sizes, checkpointing = control.current().gather_and_broadcast("the choice of a layout", memory, decide)
    return {**sizes, "sharded": Sharded(sizes["sharded"], activation_checkpointing=checkpointing)}


def cluster_here(world: World) -> Cluster:
    """This job's cluster, by its makers' figures. Nothing is timed, so a resumed run makes the same choice.

    An unknown GPU counts as an RTX 3090 with its own memory size.
    """
    if world.device.type in ("cuda", "xpu"):
        properties = torch.get_device_module(world.device).get_device_properties(world.device)
        device, memory_bytes = specs_of(properties.name) or DEVICES["3090"], properties.total_memory
    else:
        device, memory_bytes = DEVICES["cpu"], psutil.virtual_memory().total // world.local_size
    device = replace(device, memory_gib=within_lent(world.device, memory_bytes) / 2**30)
    is_slow = transport.SOCKETS in transport.in_use
    return Cluster(device, world.size, world.local_size, 1.25 / world.local_size if is_slow else 12.5)


def spelled(layout: Layout) -> str:
    """The layout as the Python source that `parallelism=` takes."""
    if not layout.sharded.activation_checkpointing:
        return str(layout)
    kinds = [f"dtf.{name.title()}({size})" for name, size in layout.sizes.items() if size > 1 and name != "sharded"]
    kinds.append(f"dtf.Sharded({layout.sharded.size}, activation_checkpointing=True)")
    return kinds[0] if len(kinds) == 1 else f"[{', '.join(kinds)}]"


def _gib(size: float) -> str:
    return f"{size / 2**30:.3g} GiB"

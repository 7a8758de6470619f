"""Ranking the layouts, and saying why the first is first."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from dtf.comm.batches import count_samples
from dtf.comm.world import island
from dtf.errors import UsageError
from dtf.link import control
from dtf.log import get_logger
from dtf.parallel import blocks
from dtf.parallel.blueprint import all_layouts
from dtf.parallel.options import KINDS, Auto, Layout, Sharded
from dtf.parallel.planner.estimate import USABLE, Estimate, Workload, estimates
from dtf.parallel.planner.hardware import Cluster, cluster_here
from dtf.parallel.planner.profile import Cost, Profile, profile

_LENGTHS = ("max_position_embeddings", "n_positions", "context", "block_size", "max_seq_len")
_LONGEST_GUESS = 4096


@dataclass(frozen=True)
class Ranking:
    #: Those that fit, the fastest first, and then the others, the smallest first.
    estimates: Sequence[Estimate]
    #: The bytes of a device that training can use.
    room: float

    @property
    def best(self) -> Estimate | None:
        return self.estimates[0] if self.estimates[0].peak <= self.room else None

    def reason(self) -> str:
        first, room = self.estimates[0], _gib(self.room)
        if self.best is None:
            return (
                f"No layout fits in {room}: the smallest, {spelled(first.layout)}, needs {_gib(first.peak)}. "
                "Use more devices, a smaller micro-batch, or dtf.Sharded(offload=True)."
            )
        text = f"{spelled(first.layout)} is the fastest that fits, with about {_gib(first.peak)} of {room}"
        text += f" and {first.step_s:.3g} s a step."
        if faster := [it for it in self.estimates if it.step_s < first.step_s]:
            rival = min(faster, key=lambda it: it.step_s)
            return f"{text} {spelled(rival.layout)} would be faster, but needs {_gib(rival.peak)}."
        if rival_ := next((it for it in self.estimates if it.layout.sizes != first.layout.sizes), None):
            return f"{text} {spelled(rival_.layout)} would take {rival_.step_s:.3g} s."
        return text


def rank_layouts(module: nn.Module, options: Auto, dtype: torch.dtype | None, cluster: Cluster) -> Ranking:
    if not options.kinds or isinstance(options.kinds, str) or set(options.kinds) - KINDS.keys():
        raise UsageError(f"kinds must be a list of some of {', '.join(KINDS)}, not {options.kinds!r}.")
    if options.example is None:
        costs, samples = _guess(module, dtype, cluster), 1
    else:
        costs = profile(module, options.example, dtype, on_gpu=cluster.device.is_gpu)
        samples = count_samples(options.example) or 1
    work = Workload(costs, math.ceil(options.batch_size / samples) if options.batch_size else cluster.ranks, dtype)
    has_attention = any(cost.keys_and_values for cost in costs.blocks.values())
    found: list[Estimate] = []
    for layout in all_layouts(cluster.ranks, options.kinds):
        with suppress(UsageError):
            if has_attention or layout.sizes["context"] == 1:
                found += estimates(module, layout, work, cluster)
    if not found:
        raise UsageError(
            f"No layout of {', '.join(options.kinds)} suits this model on {cluster.ranks} ranks. Allow more kinds."
        )
    room = USABLE * (options.memory_gib or cluster.device.memory_gib) * 2**30
    # With no batch to go by, the times are too rough to prefer a layout that asks more of the script.
    plain = [it for it in found if it.layout.sizes["data"] * it.layout.sizes["sharded"] == cluster.ranks]
    if options.example is None and any(it.peak <= room for it in plain):
        found = plain
    return Ranking(sorted(found, key=lambda it: (0, it.step_s) if it.peak <= room else (1, it.peak)), room)


def choose(module: nn.Module, options: Auto, dtype: torch.dtype | None) -> dict[str, Any]:
    """A parallelism for this job. Rank 0 decides, for the smallest device."""
    here = cluster_here(island())

    def decide(memories: list[float]) -> Any:
        ranking = rank_layouts(
            module, options, dtype, replace(here, device=replace(here.device, memory_gib=min(memories)))
        )
        if ranking.best is None:
            raise UsageError(ranking.reason())
        get_logger().info("%s", ranking.reason())
        return [ranking.best.layout.sizes, ranking.best.layout.sharded.activation_checkpointing]

    sizes, again = control.current().meet("the choice of a layout", here.device.memory_gib, decide)
    return {**sizes, "sharded": Sharded(sizes["sharded"], activation_checkpointing=again)}


def spelled(layout: Layout) -> str:
    """As `parallelism=` takes it."""
    if not layout.sharded.activation_checkpointing:
        return str(layout)
    kinds = [f"dtf.{name.title()}({size})" for name, size in layout.sizes.items() if size > 1 and name != "sharded"]
    kinds.append(f"dtf.Sharded({layout.sharded.size}, activation_checkpointing=True)")
    return kinds[0] if len(kinds) == 1 else f"[{', '.join(kinds)}]"


def token_length(module: nn.Module) -> int | None:
    """Of a language model's sequences, as its configuration has it."""
    lengths = (getattr(getattr(module, "config", None), name, None) for name in _LENGTHS)
    return next((min(length, _LONGEST_GUESS) for length in lengths if isinstance(length, int)), None)


def _guess(module: nn.Module, dtype: torch.dtype | None, cluster: Cluster) -> Profile:
    with suppress(UsageError):
        if length := token_length(module):
            return profile(module, torch.zeros(1, length, dtype=torch.long), dtype, on_gpu=cluster.device.is_gpu)
    return Profile(blocks={it.name: Cost(flops=2 * blocks.weight_of(it.module)) for it in blocks.main_stack(module)})


def _gib(size: float) -> str:
    return f"{size / 2**30:.3g} GiB"

"""Applies a layout to a plain module: `make_plan` decides what to do, and `parallelize` does it.

torchtitan's `parallelize_llama` has the same shape.
"""

from functools import partial

import torch
from torch import nn

from dtf.checkpoint.torch import pieces
from dtf.comm import compat
from dtf.comm.coordinator import Coordinator
from dtf.comm.group import of_island
from dtf.comm.mesh import group_among
from dtf.comm.world import island
from dtf.errors import UsageError
from dtf.log import get_logger
from dtf.parallel.activation_checkpointing import apply_activation_checkpointing
from dtf.parallel.compilation import Options, apply_compile
from dtf.parallel.compression import Codecs, build_reducer
from dtf.parallel.context import apply_context
from dtf.parallel.ddp.grad_sync import GradSync, apply_ddp
from dtf.parallel.dropout import apply_block_seeds
from dtf.parallel.expert.experts import apply_expert
from dtf.parallel.mappings import even_sharding
from dtf.parallel.materialize import materialize, require_same, require_supported
from dtf.parallel.options import Auto, Layout, LayoutError, Parallelism, resolve
from dtf.parallel.parallel_plan import ParallelPlan, alternatives, settled
from dtf.parallel.pipeline.stages import apply_pipeline
from dtf.parallel.quantization import refuse_merging
from dtf.parallel.sequence import apply_sequence_split
from dtf.parallel.split_checks import SplitChecks, guard_whole_weight_methods
from dtf.parallel.state import ParallelState
from dtf.parallel.tensor.regions import apply_tensor
from dtf.rpc import control

log = get_logger()


def parallelize(module: nn.Module, plan: ParallelPlan, codecs: Codecs, compile_options: Options | None) -> GradSync:
    """Turn `module`, in place, into this rank's part of the model. All ranks call this together.

    Each step wraps the earlier ones, so the order is from the inside out.
    """
    state = ParallelState(module, plan.layout)
    layout, mesh, tensor = plan.layout, state.mesh, None
    repeated = [block for run in plan.sequence_runs for block in run]
    with compat.default_group(of_island()):
        if plan.experts is not None:
            state.experts = apply_expert(module, plan.experts, mesh)
        if compile_options is not None and layout.is_split:  # DistributedModel compiles any other model whole.
            apply_compile(module, compile_options, layout)
        if plan.tensor is not None:
            tensor = apply_tensor(module, plan.tensor, mesh, repeated)
            state.tensor_layers = {layer.layer: layer for layer in tensor.layers.values()}
        context = apply_context(repeated, mesh.axis("context")) if mesh.size("context") > 1 else None
        apply_block_seeds(repeated)
        if layout.sharded.activation_checkpointing:
            apply_activation_checkpointing(module)
        if plan.pipeline is not None:
            state.stages = apply_pipeline(module, plan.pipeline, layout.pipeline.schedule, mesh)
        if mesh.size("sharded") > 1:
            from dtf.parallel.fsdp import apply_fsdp  # FSDP takes a while to import.

            state.shards = apply_fsdp(module, plan, mesh)
        materialize(module, plan, mesh, state.shards)
    if state.experts is not None:
        state.experts.finish_set_up(module)
    if layout.is_split:
        _record_parameters(module, plan, state)
        log.info("%s", plan.describe())
    # Even where no sequence is split, the check of a block settles its regions before they are compiled.
    if repeated and (context or (tensor and plan.sequence is not False) or compile_options is not None):
        state.sequences = apply_sequence_split(module, plan, mesh, tensor.blocks if tensor else {}, context or {})
    if state.splits_passes:
        state.checks = SplitChecks(module, plan, state.stages, tensor.layers if tensor else {})
    guard_whole_weight_methods(module)
    refuse_merging(module)
    return apply_ddp(module, state, build_reducer(module, state, codecs))


def make_plan(
    module: nn.Module, parallelism: Parallelism, dtype: torch.dtype | None, coordinator: Coordinator
) -> ParallelPlan:
    """The plan for `parallelism=`, or an error that names layouts that would work. All ranks call this together."""
    world = island()
    if pieces.is_split(module):
        raise UsageError("This module is split over the ranks already. Build a new one to wrap it again.")
    require_supported(module)
    parallelism = coordinator.local_parallelism(parallelism)
    if parallelism == "auto" or isinstance(parallelism, Auto):
        from dtf.parallel.planner.choice import choose  # Only this option needs the planner.

        auto = parallelism if isinstance(parallelism, Auto) else Auto()
        parallelism = choose(module, auto, dtype)
    try:
        layout = settled(resolve(parallelism, world.size), module, dtype, on_gpu=world.device.type != "cpu")
        plan = ParallelPlan(module, layout)
    except LayoutError as error:
        raise UsageError(f"{error} {alternatives(module, world.size, partial(_can_run, coordinator))}") from None
    if plan.experts and dtype == torch.float16:
        raise UsageError(
            'Expert parallelism does not work with precision="fp16", as the ranks\' loss weights would have to travel '
            'in its narrow range. Use "bf16".'
        )
    if problem := _backend_problem(layout):
        raise UsageError(f"{problem} Leave backend= to dtf.")
    if layout.sharded.offload and layout.sharded.size == 1:
        log.warning("offload=True has no effect, as only one rank shards this model.")
    require_same(list(module.parameters()), f" as {layout}" if layout.is_split else "")
    return plan


def _backend_problem(layout: Layout) -> str | None:
    world = island()
    if layout.is_split and world.backend == "mpi":
        return 'backend="mpi" runs only parallelism="data".'
    if layout.sizes["pipeline"] > 1 and world.backend == "gloo" and world.device.type in ("cuda", "xpu"):
        return "Gloo cannot send a pipeline's activations from GPU to GPU."
    return None


def _can_run(coordinator: Coordinator, layout: Layout) -> bool:
    """Whether this job's backend and coordinator allow the layout, whatever the model is."""
    return coordinator.allows_layout(layout) and _backend_problem(layout) is None


def _record_parameters(module: nn.Module, plan: ParallelPlan, state: ParallelState) -> None:
    """Note in `state` which of this rank's parameters are cut, counted by another rank, or tied across stages."""
    mesh, held = state.mesh, dict(module.named_parameters())
    holders = plan.pipeline.holders if plan.pipeline else {}
    for name, parameter in held.items():
        is_copy = bool(mesh.rank("data") if state.shards or plan.is_expert(name) else state.peers.rank)
        if state.experts and plan.is_expert(name) and state.experts.dispatcher.plan.owners[name] is None:
            state.cuts[id(parameter)] = even_sharding(len(parameter), 0, state.experts.dispatcher.axis)
        if name in plan.split:
            dim, cut = plan.split[name]
            state.cuts[id(parameter)] = cut.sharding(dim, state.tensor_ranks)
        in_earlier_stage = min(holders.get(name, [0])) != mesh.rank("pipeline")
        if is_copy or in_earlier_stage or (mesh.rank("tensor") and name not in plan.split):
            state.duplicates.add(id(parameter))
    for name in plan.parameters:
        if len(stages := sorted(holders.get(name, ()))) > 1:
            group = group_among([[line[stage] for stage in stages] for line in mesh.lines("pipeline")])
            if name in held:
                state.tied.append((held[name], group))
    if any(len(stages) > 1 for stages in holders.values()):
        # Rank 0 holds the store, and must not end while another rank is still connecting to such a group.
        control.current().gather_and_broadcast("the making of the model's groups")

"""Applying a layout to a module, and what a rank is left with."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from dtf.checkpoint import pieces
from dtf.comm import compat, islands
from dtf.comm.group import of_island
from dtf.comm.mesh import Axis, Mesh, group_among
from dtf.comm.world import island
from dtf.errors import UsageError
from dtf.link import control
from dtf.log import get_logger
from dtf.parallel import between, blocks, compilation, dropout, partial_losses, values
from dtf.parallel.activation_checkpointing import apply_activation_checkpointing
from dtf.parallel.admission import require_same, require_supported
from dtf.parallel.blueprint import Blueprint, alternatives, settled
from dtf.parallel.context import SplitSequences
from dtf.parallel.options import ACROSS, Auto, Layout, LayoutError, Parallelism, resolve, within_island
from dtf.parallel.pipeline.stages import Stages, vacate
from dtf.parallel.tensor.layers import Split, splits_sequence
from dtf.parallel.tensor.regions import split_layers

if TYPE_CHECKING:
    from dtf.parallel.sharded import Shards

log = get_logger()


def draw_up(module: nn.Module, parallelism: Parallelism, dtype: torch.dtype | None) -> Blueprint:
    world = island()
    if pieces.is_split(module):
        raise UsageError("This module is split over the ranks already. Build a new one to wrap it again.")
    require_supported(module)
    if parallelism == "auto" or isinstance(parallelism, Auto):
        from dtf.parallel.planner.choice import choose

        auto = parallelism if isinstance(parallelism, Auto) else Auto()
        auto = replace(auto, kinds=[it for it in auto.kinds if it in ACROSS]) if islands.current() else auto
        parallelism = choose(module, auto, dtype)
    elif islands.current():
        parallelism = within_island(parallelism, world.size)
    try:
        blueprint = Blueprint(
            module, settled(resolve(parallelism, world.size), module, dtype, world.device.type != "cpu")
        )
    except LayoutError as error:
        raise UsageError(f"{error} {alternatives(module, world.size, _can_run)}") from None
    if problem := _backend_problem(blueprint.layout):
        raise UsageError(f"{problem} Leave backend= to dtf.")
    may_hang = blueprint.pipeline and blueprint.layout.pipeline.schedule == "interleaved"
    if may_hang and world.device.type == "cuda" and os.environ.get("CUDA_MODULE_LOADING") != "EAGER":
        log.warning("An interleaved pipeline can hang while CUDA loads a kernel. Set CUDA_MODULE_LOADING=EAGER.")
    if blueprint.layout.sharded.offload and blueprint.layout.sharded.size == 1:
        log.warning("offload=True has no effect, as only one rank shards this model.")
    require_same(list(module.parameters()), f" as {blueprint.layout}" * blueprint.layout.is_split)
    return blueprint


def _backend_problem(layout: Layout) -> str | None:
    world = island()
    if layout.is_split and world.backend == "mpi":
        return 'backend="mpi" runs only parallelism="data".'
    if layout.sizes["pipeline"] > 1 and world.backend == "gloo" and world.device.type in ("cuda", "xpu"):
        return "Gloo cannot send a pipeline's activations from GPU to GPU."
    return None


def _can_run(layout: Layout) -> bool:
    """Whether this job's backend and islands allow the layout, whatever the model is."""
    crosses_islands = islands.current() and any(size > 1 and kind not in ACROSS for kind, size in layout.sizes.items())
    return not crosses_islands and _backend_problem(layout) is None


class Parts:
    """This rank's part of a model. Making one changes the module in place; all ranks do so together."""

    def __init__(self, module: nn.Module, blueprint: Blueprint, *, compile: compilation.Options | None) -> None:
        layout = self.layout = blueprint.layout
        self.mesh = mesh = Mesh(layout.sizes)
        self.is_split = layout.is_split
        #: The ranks that hold the same layers, and whose gradients are added up.
        self.peers: Axis = mesh.axis("data", "sharded", "context")
        #: The ranks that hold the very same parameters, and those that hold other slices of them.
        self.copies = mesh.axis("data") if mesh.size("sharded") > 1 else self.peers
        self.tensor_ranks = mesh.axis("tensor")
        self.data_rank, self.data_size = mesh.rank("data", "sharded"), mesh.size("data", "sharded")
        #: Whether this is the one rank that speaks for its share of the data.
        self.leads = mesh.rank("context", "tensor") == 0 and mesh.rank("pipeline") == mesh.size("pipeline") - 1
        self.shards: Shards | None = None
        self.stages: Stages | None = None
        self._sequences: SplitSequences | None = None
        #: Parameters that several stages hold, each with the group of those.
        self.tied: list[tuple[nn.Parameter, Any]] = []
        #: The ids of the parameters that another rank counts in a norm.
        self.duplicates: set[int] = set()
        #: Wide enough for sums of weights and of norms.
        self.dtype = torch.float64 if any(p.dtype == torch.float64 for p in module.parameters()) else torch.float32
        #: By their ids, the dimension along which tensor parallelism has cut parameters.
        self.cut_dims: dict[int, int] = {}
        #: Whether several ranks take part in one sample's forward pass.
        self.splits_passes = mesh.size("tensor", "pipeline", "context") > 1
        #: By their ids, the names of the parameters that are a part of what other ranks hold.
        self._partial: dict[int, str] = {}
        self._layers: dict[str, Split] = {}
        self._unproven: dict[int, str] = {}
        with compat.default_group(of_island()):
            self._rewire(module, blueprint, compile)
            if self.is_split or (island().device.type != "meta" and _has_meta(module)):
                self._fill(module, blueprint)
            else:
                module.to(island().device)
        if self.is_split:
            self._take_stock(module, blueprint)
            self._guard(module, blueprint)

    @contextmanager
    def generating(self) -> Iterator[None]:
        control.current().meet("model.generate")
        with ExitStack() as stack:
            if self._sequences is not None:
                stack.callback(setattr, self._sequences, "paused", False)
                self._sequences.paused = True
            if self.shards is not None:
                stack.enter_context(self.shards.generating())
            yield

    def check_loss(self, loss: torch.Tensor) -> None:
        """Refuse a loss that uses results or weights of which this rank has only a part."""
        if not self.splits_passes:
            return
        reached = partial_losses.check_loss(loss)
        self.check_gradients(reached)
        if names := sorted(self._partial[key] for key in reached & self._partial.keys()):
            raise UsageError(
                f"The loss uses {names[0]}, or a result from inside its block, but a rank has only a part of "
                'the model. For a penalty on weights, use weight_decay in the optimizer. Else use parallelism="data".'
            )

    def check_gradients(self, touched: set[int]) -> None:
        """Refuse a split weight that has a gradient though its layer has never run."""
        for name in [self._unproven.pop(key) for key in touched & self._unproven.keys()]:
            if not self._layers[name].has_run:
                raise UsageError(
                    f"The model reads the weight of {name} without calling it, and so gets only this rank's slice. "
                    f'Use dtf.Tensor(plan={{"{name}": "replicate"}}).'
                )

    def _guard(self, module: nn.Module, blueprint: Blueprint) -> None:
        weights = {name: module.get_submodule(name)._parameters.get("weight") for name in self._layers}
        tied = Counter(map(id, weights.values()))
        self._unproven = {id(it): name for name, it in weights.items() if it is not None and tied[id(it)] == 1}
        for run in blueprint.sequence_runs:
            is_split = self._sequences.is_split if self._sequences else splits_sequence
            between.seal(run, is_split)
            for block in run:
                dropout.vary_along_sequence(block.module, self.mesh.rank("context", "tensor"), is_split)
        if blueprint.sequence_runs or self.stages:
            module.register_forward_pre_hook(between.refuse_collected, prepend=True, with_kwargs=True)
        stage = self.mesh.rank("pipeline")
        runs = blueprint.pipeline.runs(stage) if blueprint.pipeline else blueprint.sequence_runs
        partial_losses.mark_blocks(runs, last_of_pipeline=blueprint.pipeline.stack[-1] if blueprint.pipeline else None)
        self._partial = {id(p): name for name, p in module.named_parameters() if blueprint.is_partial(name)}

    def _rewire(self, module: nn.Module, blueprint: Blueprint, compile: compilation.Options | None) -> None:
        """From the inside out: the layers, the compiled block, split sequences, and checkpointing around those."""
        mesh, layout = self.mesh, self.layout
        stack = blocks.repeated(blocks.main_stack(module))
        if compile is not None and self.is_split:
            compilation.apply_compile(module, compile, layout)
        if blueprint.tensor is not None:
            self._layers = split_layers(module, blueprint.tensor, mesh.axis("tensor"), blueprint.sequence_runs)
        if mesh.size("context") > 1:
            self._sequences = SplitSequences(module, stack, mesh.axis("context"))
        if layout.sharded.activation_checkpointing:
            apply_activation_checkpointing(module)
        if blueprint.pipeline is not None:
            self.stages = Stages(module, blueprint.pipeline, layout.pipeline.schedule, mesh)
        if mesh.size("sharded") > 1:
            from dtf.parallel.sharded import Shards  # FSDP takes a while to import.

            lists = [[it.module for it in found] for found in blueprint.units(mesh.rank("pipeline"))]
            self.shards = Shards(module, lists, layout.sharded, mesh)

    def _fill(self, module: nn.Module, blueprint: Blueprint) -> None:
        """Give every tensor its values, cut it, and shard each block before the next is made."""
        stage, device = self.mesh.rank("pipeline"), island().device
        initialiser = values.Initialiser(module) if _has_meta(module) else None
        places: dict[int, list[tuple[str, nn.Module, str]]] = {}
        for name, layer, key, tensor in blocks.slots(module):
            places.setdefault(id(tensor), []).append((name, layer, key))
        stored = set(module.state_dict(keep_vars=True))
        absent, unset = dict[str, tuple[int, ...]](), set[str]()
        units = {unit.name: unit.module for found in blueprint.units(stage) for unit in found} if self.shards else {}
        for block, slots in values.portions(module):
            todo = [slot for slot in slots if id(slot[3]) in places]
            needs_new = any(tensor.is_meta and blueprint.holds(stage, name) for name, _, _, tensor in todo)
            new = initialiser.values(slots) if initialiser and needs_new else {}
            for name, _, _, tensor in todo:
                if (names := places.pop(id(tensor), None)) is None:
                    continue
                whole, is_set = new.get(name, (None, False)) if tensor.is_meta else (values.from_first(tensor), True)
                vars(tensor)["_dtf_replaced"] = True
                if whole is None or not blueprint.holds(stage, name):
                    absent |= {alias: tuple(tensor.shape) for alias, _, _ in names if alias in stored}
                    for alias, layer, key in names:
                        if key in layer._parameters or key in layer._buffers:
                            vacate(alias, layer, key, device)
                    continue
                if not is_set:
                    unset.add(name)
                if isinstance(tensor, nn.Parameter):
                    piece = blueprint.piece(name, tensor.shape, self.mesh.rank("tensor"))
                    whole = nn.Parameter(piece.cut(whole, device), tensor.requires_grad)
                    whole = pieces.mark(whole, piece) if self.is_split else whole
                elif blueprint.pipeline is not None and blueprint.pipeline.owners[name] != stage:
                    whole = whole.clone()
                    vars(whole)["_dtf_spare"] = True
                for _, layer, key in names:
                    blocks.put(layer, key, whole)
            if self.shards is not None:
                for name in [name for name in units if block and blocks.within(name, block)]:
                    self.shards.shard(units.pop(name))
        if self.shards is not None:
            for unit in (*units.values(), module):
                self.shards.shard(unit)
        vars(module)["_dtf_unset"] = unset
        if self.is_split:
            vars(module).update(_dtf_absent=absent, _dtf_layout=self.layout.sizes)

    def _take_stock(self, module: nn.Module, blueprint: Blueprint) -> None:
        mesh, held = self.mesh, dict(module.named_parameters())
        holders = blueprint.pipeline.holders if blueprint.pipeline else {}
        is_copy = bool(mesh.rank("data") if self.shards else self.peers.rank)
        for name, parameter in held.items():
            if name in blueprint.split:
                self.cut_dims[id(parameter)] = blueprint.split[name][0]
            in_earlier_stage = min(holders.get(name, [0])) != mesh.rank("pipeline")
            if is_copy or in_earlier_stage or (mesh.rank("tensor") and name not in blueprint.split):
                self.duplicates.add(id(parameter))
        for name in blueprint.parameters:
            if len(stages := sorted(holders.get(name, ()))) > 1:
                group = group_among([[line[stage] for stage in stages] for line in mesh.lines("pipeline")])
                self.tied += [(held[name], group)] if name in held else []
        if any(len(stages) > 1 for stages in holders.values()):
            # Rank 0 holds the store, and must not end while another rank is still connecting to such a group.
            control.current().meet("the making of the model's groups")
        log.info("%s", blueprint.describe())


def _has_meta(module: nn.Module) -> bool:
    return any(tensor.is_meta for *_, tensor in blocks.slots(module))

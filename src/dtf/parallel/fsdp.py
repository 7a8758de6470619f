"""Sharded parameters through FSDP2 (ZeRO-3; Rajbhandari et al., 2020), and keeping its collectives in step."""

import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard

from dtf.checkpoint.format.shard_spec import chunk
from dtf.checkpoint.torch import pieces
from dtf.comm import compat
from dtf.comm.batches import map_tensors, tensors_in
from dtf.comm.mesh import Mesh
from dtf.comm.world import island
from dtf.compress.reducer import Reducer
from dtf.errors import UsageError
from dtf.parallel import blocks, split_checks
from dtf.parallel.ddp.drift import ForwardChanges
from dtf.parallel.fsdp_collectives import Gather, ReduceScatter, ShardSums, ZeroingReduceScatter
from dtf.parallel.fsdp_sums import GradientSums
from dtf.parallel.options import Sharded
from dtf.parallel.parallel_plan import ParallelPlan
from dtf.parallel.turns import Turns

#: The dimensions of the mesh along which all parameters but experts are sharded.
_SHARDING = ("sharded", "expert", "context")

# We copy such outputs, except the root's, which needs no gathering for its backward pass.
warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")


def apply_fsdp(module: nn.Module, plan: ParallelPlan, mesh: Mesh) -> "ShardedModel":
    """Prepare `module` for sharding. `materialize` then shards each of the plan's units once it has its values."""
    return ShardedModel(module, plan, mesh)


class ShardedModel:
    """Applies `fully_shard` to a model's blocks, and keeps all ranks' collectives in the same order.

    The plan's units are gathered one at a time, in the order in which a forward pass usually calls them. Each
    all-gather and reduction needs all ranks. So a rank that skips a block runs a dummy pass through it, and layers
    that the rank did not use add gradients of zero. A pipeline's stage needs no dummy passes, since it runs only
    inside `keeping_gathered`.

    Under expert parallelism a rank's experts are units of their own, over only the ranks that hold the same experts.
    """

    def __init__(self, root: nn.Module, plan: ParallelPlan, mesh: Mesh) -> None:
        options, stage = plan.layout.sharded, mesh.rank("pipeline")
        lists: list[list[Any]] = [[unit.module for unit in found] for found in plan.units(stage)]
        self._root: Any = root
        self._lists, self._device = lists, island().device
        self._units: list[Any] = [unit for units in lists for unit in units]
        #: While the model generates: how the ranks agree on the unit that is next.
        self.turns = Turns(mesh.axis(*_SHARDING, on_host=True))
        self.turns.jobs = {number: partial(_join_gather, unit) for number, unit in enumerate(self._units)}
        self._axis = mesh.axis(*_SHARDING)
        self._is_hybrid, self._data_size = mesh.size("data") > 1, mesh.size("data", "sharded", "expert")
        self._options = _fsdp_options(options, mesh, _SHARDING, self._device)
        self._experts: list[Any] = [unit.module for unit in plan.expert_units(stage, mesh.rank("expert"))]
        self._expert_options = _fsdp_options(options, mesh, ("sharded",), self._device) if plan.experts else {}
        self._expert_axis = mesh.axis("sharded") if plan.experts else self._axis
        self._expert_sets = plan.experts.sets if plan.experts else ()
        self._reshard = options.reshard_after_forward
        #: Called for each parameter when it is first gathered, with its shard and the whole that autograd sees.
        self.on_gathered: Callable[[nn.Parameter, nn.Parameter], None] = lambda shard, whole: None
        self.gathered: list[tuple[nn.Parameter, nn.Parameter]] = []
        #: A checksum of the order of this rank's collectives.
        self.order_checksum = 0
        self._zero_filled: dict[int, nn.Parameter] = {}
        #: Each unit that has parameters of its own, with FSDP's record of them.
        self._groups: list[tuple[Any, Any]] = []
        self._zeroing: list[ZeroingReduceScatter] = []
        self._seen: set[int] = set()
        self._next: dict[int, int] = {}
        self._takes_gradient: dict[int, bool] = {}
        self._dummy_outputs: list[Tensor] = []
        self._in_pass = self._in_unit = self._in_dummy_pass = self._generating = False
        #: Whether all parameters stay gathered, for a backward pass through another backward pass.
        self._holding = False
        #: Inside `keeping_gathered`, and inside `accumulating`.
        self._keeps_gathered = False
        self._sums: GradientSums | None = None
        self._sum_dtype = torch.float32 if options.mixed_precision else None
        blocks.intercept(root, self._forward)

    def shard(self, unit: nn.Module) -> None:
        """Shard one unit, once it has its values. The root must come last."""
        is_root, is_expert = unit is self._root, unit in self._experts
        axis, options = self._axis, self._options
        if is_expert:
            axis = self._expert_axis
            options = {**self._expert_options, "shard_placement_fn": partial(_expert_placement, axis.size)}
        elif self._expert_sets:
            options = {**options, "ignored_params": self._absent_experts(unit)}
        before = {name: pieces.piece_of(p) for name, p in unit.named_parameters() if not compat.is_dtensor(p)}
        with compat.fsdp_taking_integers(unit):
            sharded: Any = fully_shard(unit, reshard_after_forward=self._reshard and not is_root, **options)
        sharded.set_force_sum_reduction_for_comms(True)
        if is_expert:  # A plain loop takes the mean over all ranks that have sent it tokens.
            sharded.set_gradient_divide_factor(float(self._data_size))
        for name, parameter in unit.named_parameters():
            if piece := before.get(name):
                dim = parameter.placements[-1].dim  # type: ignore[attr-defined]
                pieces.mark(parameter, piece.narrowed(dim, [chunk(piece.local_shape[dim], axis.rank, axis.size)]))
        number = None if is_expert else len(self._units) if is_root else self._units.index(unit)
        if (group := compat.fsdp_group(unit)) is not None:
            self._groups.append((sharded, group))
            if self._device.type == "cpu":
                sharded.set_custom_reduce_scatter(ReduceScatter())
                sharded.set_custom_all_gather(Gather())
            compat.before_fsdp_reduces(group, partial(self._complete_gradients, number, group))
            compat.skip_fsdp_cleanup_while(group, lambda: self._holding or self._keeps_gathered)
            compat.before_fsdp_reduces(
                group, partial(self._accumulate, group, is_expert)
            )  # Runs even if the rest is skipped.
            unit.register_forward_pre_hook(partial(self._note_first_gather, group))
            ForwardChanges(unit, self._root, group)
        if is_root:
            unit.register_forward_pre_hook(self._begin_pass, prepend=True)
            unit.register_forward_hook(self._end_pass, prepend=True)
            unit.register_forward_hook(self._after_pass)
            if any(experts.is_looped for experts in self._expert_sets):
                self._prefetch_only_blocks()
        elif not is_expert:
            row = next(row for row, units in enumerate(self._lists) if unit in units)
            enter = partial(self._enter, row, self._lists[row].index(unit), self._units.index(unit))
            unit.register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
            unit.register_forward_hook(self._leave, prepend=True)

    def _prefetch_only_blocks(self) -> None:
        """By default a backward pass prefetches the unit that ran before, but ranks run different experts in a loop.

        They would gather a block at different places among their all-to-alls. A unit that names itself prefetches none.
        """
        for unit in (self._root, *self._experts):
            unit.set_modules_to_backward_prefetch([unit])
        for units in self._lists:
            for earlier, unit in zip([*units[:1], *units], units, strict=False):
                unit.set_modules_to_backward_prefetch([earlier])

    def _absent_experts(self, unit: nn.Module) -> set[nn.Parameter]:
        """The parameters in `unit` of other ranks' experts, which have no rows and which FSDP cannot take.

        They become DTensors all the same, since fused optimizers refuse a mix with plain tensors.
        """
        grid, inside, found = self._expert_options["mesh"], set(unit.modules()), set()
        placements = [Replicate(), Shard(0)] if self._is_hybrid else [Shard(0)]
        for experts in (experts for experts in self._expert_sets if experts.module in inside):
            for _, layer, key, tensor in list(blocks.slots(experts.module)):
                if isinstance(tensor, nn.Parameter) and not tensor.numel():
                    if not compat.is_dtensor(tensor) and (piece := pieces.piece_of(tensor)):
                        empty = DTensor.from_local(tensor.detach(), grid, placements)
                        tensor = nn.Parameter(empty, tensor.requires_grad)
                        blocks.put(layer, key, pieces.mark(tensor, piece))
                    found.add(tensor)
        return found

    def reduce_through(self, reducer: Reducer) -> None:
        """Send the gradients through the reducer's codec: between the replicas under HSDP, else among the shards."""
        names = {id(shard): name for name, shard in self._root.named_parameters()}
        for unit, group in self._groups:
            sums = ShardSums(group, self._axis.size, reducer, names)
            if self._is_hybrid:
                compat.replace_fsdp_all_reduce(group, sums.between_copies)
            else:
                unit.set_custom_reduce_scatter(sums)

    @contextmanager
    def keeping_gathered(self) -> Iterator[None]:
        """Gather all parameters now, and keep them until the context ends. Passes inside make no collective."""
        if self._keeps_gathered:
            yield
            return
        self._gather_all()
        try:
            yield
        finally:
            self._keeps_gathered = False
            for unit, _ in self._groups:  # `release` leaves the blocks to FSDP, which has been kept from freeing them.
                unit.reshard()

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """As `keeping_gathered`, for a step: whole gradients add up on this rank, and are reduced once at the end."""
        with self.keeping_gathered():
            self._sums = GradientSums(self._sum_dtype)
            try:
                yield
                self._keeps_gathered = False
                compat.end_fsdp_backward(self._root)
            finally:
                self._sums = None

    def _gather_all(self) -> None:
        compat.start_fsdp(self._root)
        self.release()  # Whatever is still gathered may be older than the shards.
        for unit, group in self._groups:
            unit.unshard()
            self._note_first_gather(group)
        self._keeps_gathered = True

    def _accumulate(self, group: Any, is_expert: bool) -> None:
        if self._sums is not None:
            self._sums.add([whole for _, whole in compat.fsdp_pairs(group)], are_experts=is_expert)

    @contextmanager
    def dropping_if_zero(self, weight: Tensor) -> Iterator[None]:
        """Around a backward pass, whose gradients count as zeros if `weight`, on the device, is 0."""
        if self._sums is not None:
            with self._sums.dropping_if_zero(weight):
                yield
            return
        if not self._zeroing:  # Most runs never need them.
            for unit, group in self._groups:
                if unit not in self._experts:  # Their gradients are other ranks' too.
                    self._zeroing.append(ZeroingReduceScatter(compat.fsdp_reduce_scatter(group)))
                    unit.set_custom_reduce_scatter(self._zeroing[-1])
        is_zero = weight == 0
        for zeroing in self._zeroing:
            zeroing.is_zero = is_zero
        try:
            yield
        finally:
            for zeroing in self._zeroing:
                zeroing.is_zero = None

    def divide_by(self, divisor: int) -> None:
        """Set the number by which FSDP divides the summed gradients."""
        for unit in (self._root, *self._units, *self._experts):
            unit.set_gradient_divide_factor(float(divisor))

    def set_requires_all_reduce(self, wanted: bool) -> None:
        """Under HSDP, set whether the next backward pass also all-reduces between the replicas."""
        if self._is_hybrid:
            self._root.set_requires_all_reduce(wanted)
            for experts in self._expert_sets:  # The last backward pass may not reach an expert in a loop.
                for unit in experts.module if experts.is_looped else ():
                    if unit in self._experts:
                        unit.set_requires_all_reduce(True)

    def release(self) -> None:
        """Let go of the gathered parameters that FSDP keeps for a backward pass, which may not come."""
        for unit in [self._root] if self._reshard else [self._root, *self._units, *self._experts]:
            unit.reshard()

    def finish_backward(self) -> None:
        """After a backward pass: reduce the gradients that `_hold` has kept whole."""
        if self._holding:
            self._holding = False
            compat.end_fsdp_backward(self._root)

    def conclude(self, used: set[int]) -> None:
        """After a reduction: drop the zero gradients of parameters not `used` by any rank, so optimizers skip them."""
        for key, parameter in self._zero_filled.items():
            if key not in used:
                parameter.grad = None
        self._zero_filled, self.order_checksum = {}, 0
        self.release()

    @contextmanager
    def generating(self) -> Iterator[None]:
        """A context in which ranks may call any blocks any number of times.

        A rank that has finished goes on joining the others' all-gathers until all have finished.
        """
        compat.start_fsdp(self._root)
        self._root.unshard()
        self._generating = True
        try:
            with torch.no_grad():
                yield
                self.turns.finish()
        finally:
            self._generating = False
            self.release()

    def _forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # A block in a reentrant checkpoint is gathered in another order than its dummy pass on a rank that skips it.
        with compat.checkpoints_not_reentrant(lambda: not self._in_unit):
            return forward(*args, **kwargs)

    def _begin_pass(self, *_: Any) -> None:
        self._next, self._dummy_outputs, self._in_pass, self._in_unit = {}, [], True, False
        if not self._generating:
            self.release()  # The script may have changed the shards since the last pass, as it does a moving average.

    def _hold(self, _: Tensor) -> None:
        """At the start of a backward pass. One with `create_graph` makes a graph that needs the gathered parameters."""
        if torch.is_grad_enabled() and not self._holding:
            self._holding = True
            for unit, _group in self._groups:
                unit.unshard()

    def _enter(self, row: int, place: int, number: int, unit: nn.Module, args: Any, kwargs: Any) -> Any:
        if self._generating:
            unit.reshard()  # type: ignore[operator]
            return self.turns.wait(number)
        if compat.in_backward():
            return None
        if self._keeps_gathered:
            self._in_unit = True
            return None
        if not self._in_pass:
            raise UsageError(
                "Only model(...) and model.generate gather a sharded model's weights. Call this from forward."
            )
        if not self._in_dummy_pass:
            x = blocks.first_input(args, kwargs)
            self._takes_gradient[row] = isinstance(x, Tensor) and x.is_floating_point()
            self._run_skipped(row, place)
            self._next[row] = max(self._next.get(row, 0), place + 1)
            # FSDP reduces when a block's input has its gradient, or else at the very end. Ranks must not differ.
            if self._takes_gradient[row] and not x.requires_grad and torch.is_grad_enabled() and _is_trained(unit):
                args, kwargs = blocks.with_first_input(x.detach().requires_grad_().clone(), args, kwargs)
        self._note(number)
        self._in_unit = True
        return args, kwargs

    def _leave(self, _: nn.Module, __: Any, output: Any) -> Any:
        self._in_unit = False
        return map_tensors(blocks.unviewed, output)

    def _run_skipped(self, row: int, until: int) -> None:
        for unit in self._lists[row][self._next.get(row, 0) : until]:
            if name := next((found.name for found in self._expert_sets if found.module in unit.modules()), None):
                raise UsageError(
                    f"This rank has skipped the block of {name}, whose experts other ranks may be waiting for. "
                    "With sharded experts, every forward pass must run all such blocks."
                )
            anchor = torch.zeros((), device=self._device, requires_grad=True)
            x = anchor.detach().requires_grad_(self._takes_gradient.get(row, True))
            self._in_dummy_pass = True
            try:
                with blocks.replacing_forwards({unit: partial(lambda anchor, x: (x + anchor) * 0, anchor)}):
                    self._dummy_outputs.append(unit(x))
                split_checks.dummy_outputs[self._dummy_outputs[-1]] = True
            finally:
                self._in_dummy_pass = False

    def _end_pass(self, _: nn.Module, __: Any, output: Any) -> Any:
        for row, units in enumerate(self._lists):
            if not self._generating and not self._keeps_gathered:
                self._run_skipped(row, len(units))
        output = map_tensors(_copy_if_parameter, output)
        dummy_outputs, self._dummy_outputs, self._in_pass = self._dummy_outputs, [], False
        if dummy_outputs and torch.is_grad_enabled():
            nothing = torch.stack(dummy_outputs).sum() * 0  # The inference of a loss's weight ignores a term times 0.
            output = map_tensors(
                lambda tensor: tensor + nothing.to(tensor.dtype) if tensor.requires_grad else tensor, output
            )
        output = output if self._units else map_tensors(blocks.unviewed, output)
        for tensor in tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(self._hold)
        return output

    def _after_pass(self, _: nn.Module, __: Any, output: Any) -> None:
        if not self._generating and not any(tensor.requires_grad for tensor in tensors_in(output)):
            self.release()

    def _note_first_gather(self, group: Any, *_: Any) -> None:
        if id(group) not in self._seen:
            self._seen.add(id(group))
            for pair in compat.fsdp_pairs(group):
                self.gathered.append(pair)
                self.on_gathered(*pair)

    def _complete_gradients(self, number: int | None, group: Any) -> None:
        """Just before a reduction: give FSDP a gradient for each of the group's trained parameters.

        Experts have no `number`, since ranks hold different ones.
        """
        if number is not None:
            self._note(~number)
        pairs = compat.fsdp_pairs(group)
        for shard, whole in pairs:
            has_sum = self._sums is not None and whole in self._sums
            if whole.requires_grad and whole.grad is None and not has_sum:
                whole.grad = torch.zeros_like(whole)
                if shard.grad is None:
                    self._zero_filled[id(shard)] = shard
        if self._sums is not None:
            self._accumulate(group, number is None)  # The zeros too, since FSDP needs one type for all.
            compat.set_fsdp_gradients(group, [self._sums.pop(whole) for _, whole in pairs])

    def _note(self, event: int) -> None:
        self.order_checksum = zlib.crc32(event.to_bytes(4, "little", signed=True), self.order_checksum)


def _fsdp_options(options: Sharded, mesh: Mesh, names: Sequence[str], device: torch.device) -> dict[str, Any]:
    """For parameters that are sharded along the dimensions `names`."""
    within, across = mesh.axis(*names), mesh.axis("data")
    if across.size == 1:
        grid = DeviceMesh.from_group(within.group, device.type)
    else:
        ranks = next(line for line in mesh.lines("data", *names) if island().rank in line)
        table = torch.tensor(ranks, device="cpu").view(across.size, within.size)
        groups = [across.group, within.group]
        grid = DeviceMesh.from_group(groups, device.type, table, mesh_dim_names=("data", "sharded"))
    mixed = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
    return {
        "mesh": grid,
        "mp_policy": mixed if options.mixed_precision else MixedPrecisionPolicy(),
        "offload_policy": CPUOffloadPolicy(pin_memory=device.type != "cpu") if options.offload else OffloadPolicy(),
    }


def _expert_placement(shards: int, parameter: nn.Parameter) -> Shard:
    """A stack may have fewer experts than there are shards. FSDP cuts another dimension only if that divides evenly."""
    return Shard(1 if parameter.dim() == 3 and len(parameter) % shards and parameter.shape[1] % shards == 0 else 0)


def _join_gather(unit: Any) -> None:
    unit.unshard()
    unit.reshard()


def _copy_if_parameter(output: Tensor) -> Tensor:
    """A model may return a gathered parameter, such as a temperature, whose memory FSDP frees after the pass."""
    return output.clone() if isinstance(compat.view_base(output), nn.Parameter) else output


def _is_trained(unit: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in unit.parameters())

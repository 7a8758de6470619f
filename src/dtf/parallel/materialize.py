"""A model's first values, a block at a time: rank 0's, or new ones for what was built on the meta device.

All ranks call these functions together.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from dtf.checkpoint.torch import pieces
from dtf.comm import compat, marks, messages
from dtf.comm.batches import as_bytes, fingerprint, map_tensors
from dtf.comm.deferred_init import draw_seed, value_of
from dtf.comm.group import of_island
from dtf.comm.mesh import Mesh
from dtf.comm.replay import Call, Value, blank_like, calls_behind, leaf_tensors, map_leaves, replay
from dtf.comm.world import island
from dtf.compress import nf4
from dtf.errors import UsageError
from dtf.parallel import blocks
from dtf.parallel.initialisers import find_values
from dtf.parallel.parallel_plan import ParallelPlan
from dtf.parallel.pipeline.stages import replace_with_placeholder
from dtf.rpc import control

if TYPE_CHECKING:
    from dtf.parallel.fsdp import ShardedModel

_DATA = (torch.Tensor, np.ndarray, np.generic, int, float, str)
#: The tensors that `materialize` has taken out of a model, which an optimizer from before may still hold.
replaced: Any = WeakIdKeyDictionary()


def require_supported(module: nn.Module) -> None:
    """Refuse lazy layers and sparse gradients, and give values to plain attributes on the meta device."""
    for name, layer in module.named_modules():
        if any(map(nn.parameter.is_lazy, layer.parameters(recurse=False))):
            raise UsageError(f"{name or 'The model'} is lazy. Run one batch through the model before wrapping it.")
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse and layer.weight.requires_grad:
            raise UsageError(f"{name or 'The model'} has sparse gradients, which dtf cannot reduce. Set sparse=False.")
    if island().device.type != "meta" and any(_meta_attributes(module)):
        Initialiser(module).fill_attributes(module)


def require_same(parameters: Sequence[nn.Parameter], how: str = "") -> None:
    """Raise unless all ranks have parameters of the same shapes, and the same description `how`."""
    shapes = hash(tuple((*parameter.shape, parameter.is_meta) for parameter in parameters)) & 0xFFFFFF
    summary = f"wrapping {sum(p.numel() for p in parameters):,} values in {len(parameters)} tensors ({shapes:06x})"
    control.current().require_same("DistributedModel", summary + how, "Every rank must build the same model")


def materialize(module: nn.Module, plan: ParallelPlan, mesh: Mesh, shards: "ShardedModel | None") -> None:
    """Give `module` this rank's part of its values, on the device.

    Each block is cut and sharded before the next is made, so no device ever holds the whole model.
    """
    device = island().device
    is_quantised = any(map(nf4.shape_before, module.modules()))
    if not plan.layout.is_split and not is_quantised and (device.type == "meta" or not _has_meta(module)):
        module.to(device)
        return
    replacer = _TensorReplacer(module, plan, mesh)
    stage = mesh.rank("pipeline")
    # Experts come first, since a block's own unit takes all parameters that no unit inside it has.
    units = dict(plan.expert_units(stage, mesh.rank("expert")))
    units |= {unit.name: unit.module for found in plan.units(stage) for unit in found}
    for block, slots in _slots_by_block(module):
        replacer.replace(slots)
        if shards is not None and block:
            for name in [name for name in units if blocks.within(name, block)]:
                shards.shard(units.pop(name))
    if shards is not None:
        for unit in (*units.values(), module):
            shards.shard(unit)
    vars(module)[marks.UNSET] = replacer.unset
    if plan.layout.is_split:
        # A resume compares layouts, and older checkpoints have no entry for experts.
        sizes = plan.layout.sizes
        vars(module)[marks.LAYOUT] = {kind: size for kind, size in sizes.items() if kind != "expert" or size > 1}
    pieces.record_in_layers(module, replacer.absent)


class _TensorReplacer:
    """Replaces a module's parameters and buffers by this rank's part of each, or by placeholders."""

    def __init__(self, module: nn.Module, plan: ParallelPlan, mesh: Mesh) -> None:
        self._plan, self._device = plan, island().device
        self._stage, self._slice = mesh.rank("pipeline"), mesh.rank("expert", "tensor")
        self._initialiser = Initialiser(module) if _has_meta(module) else None
        #: By its id, each tensor that is not yet replaced: its names, each with the layer and the key there.
        self._aliases: dict[int, list[tuple[str, nn.Module, str]]] = {}
        for name, layer, key, tensor in blocks.slots(module):
            self._aliases.setdefault(id(tensor), []).append((name, layer, key))
        self._stored = set(module.state_dict(keep_vars=True))
        #: The shapes of the `state_dict` entries that only other pipeline stages hold.
        self.absent: dict[str, tuple[int, ...]] = {}
        #: The names of the meta tensors to which the model's own code gave no values.
        self.unset: set[str] = set()

    def replace(self, slots: Sequence[blocks.TensorSlot]) -> None:
        """Replace the tensors of one block."""
        pending = [slot for slot in slots if id(slot.tensor) in self._aliases]
        needs_new = any(slot.tensor.is_meta and self._plan.holds(self._stage, slot.name) for slot in pending)
        new = self._initialiser.values(slots) if self._initialiser and needs_new else {}
        for name, holder, own_key, tensor in pending:
            if (aliases := self._aliases.pop(id(tensor), None)) is None:
                continue
            whole, is_set = new.pop(name, (None, False)) if tensor.is_meta else (_from_rank_0(tensor), True)
            replaced[tensor] = True
            if whole is None or not self._plan.holds(self._stage, name):
                self._leave_out(aliases, tuple(tensor.shape))
                continue
            if not is_set:
                self.unset.add(name)
            if own_key == "weight" and nf4.shape_before(holder) and whole.is_floating_point():
                whole = nf4.pack(whole)
            part = self._own_part(name, tensor, whole)
            for _, layer, key in aliases:
                blocks.put(layer, key, part)

    def _leave_out(self, aliases: list[tuple[str, nn.Module, str]], shape: tuple[int, ...]) -> None:
        for name, layer, key in aliases:
            if name in self._stored:
                self.absent[name] = shape
            if key in compat.parameter_table(layer) or key in compat.buffer_table(layer):
                replace_with_placeholder(name, layer, key, self._device)

    def _own_part(self, name: str, old: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
        plan = self._plan
        if isinstance(old, nn.Parameter):
            piece = plan.piece(name, whole.shape, self._slice)
            parameter = nn.Parameter(piece.cut(whole, self._device), old.requires_grad)
            return pieces.mark(parameter, piece) if plan.layout.is_split else parameter
        if plan.pipeline is not None and plan.pipeline.owners[name] != self._stage:
            whole = whole.clone()
            vars(whole)[marks.SPARE] = True
        return whole


def _has_meta(module: nn.Module) -> bool:
    return any(slot.tensor.is_meta for slot in blocks.slots(module))


def _slots_by_block(module: nn.Module) -> Iterator[tuple[str | None, list[blocks.TensorSlot]]]:
    """The tensors outside the blocks, and then those of each block, with its name."""
    listed = [block for found in blocks.block_lists(module) for block in found]
    inner = {block.name: list(blocks.slots(block.module, block.name)) for block in listed}
    taken = {slot.name for found in inner.values() for slot in found}
    yield None, [slot for slot in blocks.slots(module) if slot.name not in taken]
    while inner:  # Dropped as they go, so that the whole model's memory is freed meanwhile.
        name = next(iter(inner))
        yield name, inner.pop(name)


def _from_rank_0(tensor: torch.Tensor) -> torch.Tensor:
    """Rank 0's value of `tensor`, on this rank's device."""
    world = island()
    value = tensor.detach().to(world.device).contiguous()
    if world.size > 1 and value.numel():
        dist.broadcast(as_bytes(value), 0, of_island())
    return value


def _kind_of(device: torch.device) -> str:
    """What a GPU draws from a seed depends on its number of multiprocessors."""
    if device.type not in ("cuda", "xpu"):
        return device.type
    properties = torch.get_device_module(device).get_device_properties(device)
    return f"{properties.name} {getattr(properties, 'multi_processor_count', '')}"


class Initialiser:
    """Makes a module's meta tensors by replaying the calls that built them.

    Each call has a seed of its own, so the values do not depend on the layout.
    """

    def __init__(self, module: nn.Module) -> None:
        self._values = find_values(module)
        attributes = [value_of(tensor) for *_, held in _meta_attributes(module) for tensor in leaf_tensors(held)]
        calls = calls_behind(filter(None, [*self._values.values(), *attributes]))
        for call in calls:
            call.seed = draw_seed() if call.seed is None else call.seed
        inputs = [(call.seed, call.arguments) for call in calls]
        steps = fingerprint([call.function.__name__ for call in calls])
        devices_match, inputs_match = control.current().gather_and_broadcast(
            "the replay of the model's __init__", [steps, _kind_of(island().device), fingerprint(inputs)], _compare
        )
        self._device = island().device if devices_match else torch.device("cpu")
        if not inputs_match:  # As for a model with real values, rank 0's count.
            _take_first_ranks_arguments(calls)

    def values(self, slots: Sequence[blocks.TensorSlot]) -> dict[str, tuple[torch.Tensor, bool]]:
        """The meta tensors among `slots` by name, each with whether the model's own code has set it."""
        device = island().device
        known = {name: value for name, *_ in slots if (value := self._values.get(name))}
        made = dict(zip(known, replay(list(known.values()), self._device), strict=True))
        return {
            name: (made[name].to(device).contiguous(), _is_set(known[name], made[name]))
            if name in made
            else (blank_like(tensor, device), False)
            for name, _, _, tensor in slots
            if tensor.is_meta
        }

    def fill_attributes(self, module: nn.Module) -> None:
        """Replace the meta tensors that are no parameters or buffers. Every rank holds them whole."""
        registered = [tensor for *_, tensor in blocks.slots(module) if tensor.is_meta]
        made = {id(tensor): tensor for tensor in registered}
        taken = {value.view.storage_id for tensor in registered if (value := value_of(tensor))}

        def make(name: str, tensor: torch.Tensor) -> torch.Tensor:
            if tensor.is_meta and id(tensor) not in made:
                value = value_of(tensor)
                if value and value.view.storage_id in taken:
                    raise UsageError(f"{name} is a view of a parameter or buffer. Take that view in forward().")
                if not value or not _is_set(value, real := replay([value], self._device)[0]):
                    raise UsageError(
                        f"{name} is a plain attribute on the meta device, and its values are not known. "
                        'Set them inside `with torch.device("meta")`, or make it with device="cpu".'
                    )
                made[id(tensor)] = real.to(island().device).requires_grad_(tensor.requires_grad and tensor.is_leaf)
            return made.get(id(tensor), tensor)

        for name, layer, key, held in list(_meta_attributes(module)):
            vars(layer)[key] = map_tensors(partial(make, name), held)


def _meta_attributes(module: nn.Module) -> Iterator[tuple[str, nn.Module, str, Any]]:
    """The attributes that are or hold meta tensors which are no parameters or buffers, in the form of `slots`."""
    registered = {id(tensor) for *_, tensor in blocks.slots(module)}
    has_meta = _has_meta(module)
    for path, layer in module.named_modules():
        for key, held in vars(layer).items():
            tensors = leaf_tensors(held) if has_meta or isinstance(held, torch.Tensor) else []
            if any(tensor.is_meta and id(tensor) not in registered for tensor in tensors):
                yield f"{path or 'model'}.{key}", layer, key, held


def _compare(ranks: list[Any]) -> list[bool]:
    steps, devices, inputs = (set(column) for column in zip(*ranks, strict=True))
    if len(steps) > 1:
        raise UsageError(
            "Every rank must build the same model, but they set its values on the meta device differently."
        )
    return [len(devices) == 1, len(inputs) == 1]


def _take_first_ranks_arguments(calls: list[Call]) -> None:
    """The seeds, numbers and real tensors. All else in a call, such as a dtype, is the same on every rank."""
    world, own = island(), list[Any]()
    inputs = [(call.seed, call.arguments) for call in calls]
    map_leaves(lambda leaf: own.append(leaf) if isinstance(leaf, _DATA) else None, inputs)
    rule = "Every rank must build the same model"
    control.current().require_same("the replay of the model's __init__", f"using {len(own)} values for it", rule)
    firsts = iter(messages.broadcast(None if world.rank else own, 0, of_island(), world.device))

    def take(leaf: Any) -> Any:
        first = next(firsts) if isinstance(leaf, _DATA) else leaf
        return first.to(leaf.device) if isinstance(leaf, torch.Tensor) else first

    for call, (seed, arguments) in zip(calls, map_leaves(take, inputs), strict=True):
        call.seed, call.arguments = seed, arguments


def _is_set(value: Value, made: torch.Tensor) -> bool:
    if made.numel() == 0:
        return True
    if value.writer.is_blank:
        return False
    return not (any(call.is_blank for call in calls_behind([value])) and made.isnan().any())

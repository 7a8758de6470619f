"""A model's first values, a block at a time: rank 0's, or new ones for what was built on the meta device."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from dtf.comm.batches import as_bytes, fingerprint, map_tensors
from dtf.comm.deferred_init import draw_seed, value_of
from dtf.comm.group import of_island
from dtf.comm.replay import Value, blank_like, calls_behind, leaf_tensors, replay
from dtf.comm.world import island
from dtf.errors import UsageError
from dtf.link import control
from dtf.parallel import blocks
from dtf.parallel.initialisers import find_values

Slot = tuple[str, nn.Module, str, torch.Tensor]


def portions(module: nn.Module) -> Iterator[tuple[str | None, list[Slot]]]:
    """The tensors outside the blocks, and then those of each block, with its name."""
    listed = [block for found in blocks.block_lists(module) for block in found]
    inner = {block.name: list(blocks.slots(block.module, block.name)) for block in listed}
    taken = {slot[0] for found in inner.values() for slot in found}
    yield None, [slot for slot in blocks.slots(module) if slot[0] not in taken]
    while inner:  # Dropped as they go, so that the whole model's memory is freed meanwhile.
        name = next(iter(inner))
        yield name, inner.pop(name)


def from_first(tensor: torch.Tensor) -> torch.Tensor:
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
    """Makes a module's meta tensors by replaying the calls that built them. All ranks construct one together.

    Each call has a seed of its own, so the values do not depend on the layout.
    """

    def __init__(self, module: nn.Module) -> None:
        self._values = find_values(module)
        attributes = [value_of(tensor) for *_, held in meta_attributes(module) for tensor in leaf_tensors(held)]
        calls = calls_behind(filter(None, [*self._values.values(), *attributes]))
        for call in calls:
            call.seed = draw_seed() if call.seed is None else call.seed
        inputs = [(call.seed, call.arguments) for call in calls]
        steps = fingerprint([call.function.__name__ for call in calls])
        devices_match, inputs_match = control.current().meet(
            "the replay of the model's __init__", [steps, _kind_of(island().device), fingerprint(inputs)], _compare
        )
        self._device = island().device if devices_match else torch.device("cpu")
        if not inputs_match:  # As for a model with real values, rank 0's count.
            dist.broadcast_object_list(inputs, 0, of_island(), island().device)
            for call, (seed, arguments) in zip(calls, inputs, strict=True):
                call.seed, call.arguments = seed, arguments

    def values(self, slots: Sequence[Slot]) -> dict[str, tuple[torch.Tensor, bool]]:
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

        for name, layer, key, held in list(meta_attributes(module)):
            vars(layer)[key] = map_tensors(partial(make, name), held)


def meta_attributes(module: nn.Module) -> Iterator[tuple[str, nn.Module, str, Any]]:
    """The attributes that are or hold meta tensors which are no parameters or buffers, in the form of `slots`."""
    registered = {id(tensor) for *_, tensor in blocks.slots(module)}
    has_meta = any(tensor.is_meta for *_, tensor in blocks.slots(module))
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


def _is_set(value: Value, made: torch.Tensor) -> bool:
    if made.numel() == 0:
        return True
    if value.writer.is_blank:
        return False
    return not (any(call.is_blank for call in calls_behind([value])) and made.isnan().any())

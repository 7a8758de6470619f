"""A model's first values, a block at a time: rank 0's, or new ones for what was built on the meta device."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from dtf.comm import compat, generators
from dtf.comm.batches import as_bytes
from dtf.comm.group import of_island
from dtf.comm.world import island
from dtf.link import control
from dtf.parallel import blocks
from dtf.sampling.seeds import derive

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
    """Each layer draws from a generator that is seeded by its name, so its values do not depend on the layout."""

    def __init__(self, module: nn.Module) -> None:
        self._module, device = module, island().device
        drawn = int(torch.randint(1 << 62, (), device="cpu"))  # So that two models of one kind differ.
        self._seed, are_alike = control.current().meet(
            "DistributedModel", _kind_of(device), lambda kinds: [drawn, len(set(kinds)) == 1]
        )
        self._device = device if are_alike else torch.device("cpu")
        self._blocks = [block.name for found in blocks.block_lists(module) for block in found]

    def values(self, block: str | None, slots: Sequence[Slot]) -> dict[str, tuple[torch.Tensor, bool]]:
        """By name, each with whether the model's own code has set it. The layers keep the tensors that they had."""
        fresh, versions = {}, {}
        with ExitStack() as stack, torch.no_grad(), generators.preserved(self._device):
            for name, layer, key, tensor in slots:
                blank = torch.full_like(tensor, torch.nan if tensor.is_floating_point() else 0, device=self._device)
                fresh[name] = nn.Parameter(blank, requires_grad=False) if key in layer._parameters else blank
                versions[name] = compat.version(fresh[name])
                stack.callback(blocks.put, layer, key, getattr(layer, key))
                blocks.put(layer, key, fresh[name])
            self._visit(block or "", self._module.get_submodule(block or ""), self._owners(block or ""), block is None)
            found = {name: getattr(layer, key) for name, layer, key, _ in slots}

        def is_set(name: str, tensor: torch.Tensor) -> bool:
            if tensor.is_floating_point():
                return not tensor.isnan().any()
            return tensor is not fresh[name] or compat.version(tensor) != versions[name]

        return {name: (tensor.detach().to(island().device), is_set(name, tensor)) for name, tensor in found.items()}

    def _owners(self, name: str) -> Any:
        """The nearest module around `name` that initialises its layers, as Transformers' and nanoGPT's models do."""
        parts = name.split(".") if name else []
        around = (self._module.get_submodule(".".join(parts[:length])) for length in range(len(parts), -1, -1))
        return next((it for it in around if hasattr(type(it), "_init_weights")), None)

    def _visit(self, name: str, layer: Any, owner: Any, skip_blocks: bool) -> None:
        owner = layer if hasattr(type(layer), "_init_weights") else owner
        for key, child in layer.named_children():
            if not (skip_blocks and f"{name}.{key}".lstrip(".") in self._blocks):
                self._visit(f"{name}.{key}".lstrip("."), child, owner, skip_blocks)
        generators.seed(derive(self._seed, "initial", name), self._device)
        for method in ("reset_parameters", "_reset_parameters"):
            if hasattr(type(layer), method):
                getattr(layer, method)()
        if owner is not None:
            owner._init_weights(layer)
        for adapter in layer.lora_A if hasattr(type(layer), "reset_lora_parameters") else ():
            layer.reset_lora_parameters(adapter, True)

"""Dropout on split activations. Ranks that split a model share their random numbers, but their masks must differ.

So they draw from seeds of their own meanwhile, as with Megatron-LM's RNG tracker. All that is needed to go back is in
the generator's own seed, which activation checkpointing saves and restores.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from dtf.comm.world import island
from dtf.parallel import blocks
from dtf.seeds import derive

#: A seed that is one rank's own has this mark above so many random bits. dtf's other seeds are smaller.
_MARK, _BITS = 0xD7F0, 48


def has_dropout(module: nn.Module) -> bool:
    """Whether the module has a dropout rate above 0, in a layer or in an attribute."""
    rates = (
        rate
        for layer in module.modules()
        for key, rate in vars(layer).items()
        if "drop" in key or (key == "p" and isinstance(layer, nn.Dropout))
    )
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def use_own_seed(rank: int) -> bool:
    """Switch the device's generator to a seed of this rank's own. Returns False if it already had such a seed."""
    generator = _generator()
    if generator.initial_seed() >> _BITS == _MARK:
        return False
    shared = int(torch.randint(1 << _BITS, (), device="cpu"))
    generator.manual_seed(_MARK << _BITS | shared ^ _key(rank))
    return True


@torch.compiler.disable  # type: ignore[untyped-decorator]
def use_shared_seed(rank: int) -> None:
    """Undo `use_own_seed`: switch to a new seed that is the same on all ranks that split the model."""
    generator = _generator()
    if (seed := generator.initial_seed()) >> _BITS == _MARK:
        generator.manual_seed(derive("after dropout", seed ^ _key(rank)))


def with_own_seed(rank: int, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` with this rank's own random numbers."""
    was_shared = use_own_seed(rank)
    result = function(*args, **kwargs)
    if was_shared:
        use_shared_seed(rank)
    return result


def vary_along_sequence(block: nn.Module, rank: int, is_split: Callable[[], bool]) -> None:
    """Give the `nn.Dropout` layers of `block` this rank's own masks while the sequence is split."""

    def forward(layer: nn.Module, inner: Callable[..., Any], x: torch.Tensor) -> Any:
        # A vector for each sample is whole on every rank.
        return with_own_seed(rank, inner, x) if layer.training and x.dim() > 2 and is_split() else inner(x)

    for layer in block.modules():
        if isinstance(layer, nn.Dropout) and layer.p > 0:
            blocks.intercept_inside_block(layer, partial(forward, layer))


def _key(rank: int) -> int:
    return derive("dropout", rank) % (1 << _BITS)


def _generator() -> Any:
    device = island().device
    if device.type in ("cuda", "xpu"):
        return torch.get_device_module(device).default_generators[device.index]
    return torch.default_generator

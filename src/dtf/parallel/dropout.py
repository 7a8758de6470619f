"""Dropout on split activations. Ranks that split a model share their random numbers, but their masks must differ.

So they draw from seeds of their own meanwhile, as with Megatron-LM's RNG tracker. All that is needed to go back is in
the generator's own seed, which activation checkpointing saves and restores.

A block in which every dropout covers only this rank's part has such a seed for its whole call, and compiles to one
graph. Any other block switches around each layer that needs it, and each switch ends a graph.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dtf.comm.world import island
from dtf.parallel import blocks
from dtf.seeds import derive

#: A seed that is one rank's own, for some layers or for a block, has such a mark above so many random bits. dtf's other
#: seeds are smaller.
_LAYER_MARK, _BLOCK_MARK, _BITS = 0xD7F0, 0xD7F1, 48
_ATTENTION = (F.scaled_dot_product_attention, torch.ops.aten.scaled_dot_product_attention)
#: The place of `dropout_p` among the arguments of attention.
_RATE = 4
#: For compiled code, which cannot read the mark.
_has_block_seed = False
_probe: "DropoutProbe | None" = None


def has_dropout(module: nn.Module) -> bool:
    """Whether the module has a dropout rate above 0, in a layer or in an attribute."""
    rates = (
        rate
        for layer in module.modules()
        for key, rate in vars(layer).items()
        if "drop" in key or (key == "p" and isinstance(layer, nn.Dropout))
    )
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


def use_own_seed(rank: int) -> bool:
    """Switch the device's generator to a seed of this rank's own. Returns False if it already had such a seed."""
    return not _has_block_seed and _enter_seed(_LAYER_MARK, rank)


def use_shared_seed(rank: int) -> None:
    """Undo `use_own_seed`: switch to a new seed that is the same on all ranks that split the model."""
    if not _has_block_seed:
        _leave_seed(_LAYER_MARK, rank)


def with_own_seed(rank: int, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` with this rank's own random numbers."""
    was_shared = use_own_seed(rank)
    result = function(*args, **kwargs)
    if was_shared:
        use_shared_seed(rank)
    return result


def apply_block_seeds(repeated: Sequence[blocks.Block]) -> None:
    """Run a block with one rank's own random numbers in a call that has this rank as the keyword `dtf_seed_rank`."""
    for block in repeated:
        blocks.intercept(block.module, _with_block_seed)


def vary_along_sequence(block: nn.Module, part_rank: Callable[[], int | None]) -> None:
    """Give the `nn.Dropout` layers of `block` other masks for each `part_rank()`, which is None on whole sequences."""

    def forward(layer: nn.Module, inner: Callable[..., Any], x: Tensor) -> Any:
        # A vector for each sample is whole on every rank.
        rank = part_rank() if not _has_block_seed and layer.training and x.dim() > 2 else None
        return inner(x) if rank is None else with_own_seed(rank, inner, x)

    for layer in block.modules():
        if isinstance(layer, nn.Dropout) and layer.p > 0:
            blocks.intercept_inside_block(layer, partial(forward, layer))


class DropoutProbe(TorchFunctionMode):
    """For a parity check: turns off the dropout on split activations, and notes how a module uses random numbers."""

    def __init__(self, is_split: Callable[[Tensor], bool]) -> None:
        """`is_split` says whether the ranks would each have a part of a tensor."""
        super().__init__()
        self._is_split = is_split
        #: Whether the rank would have a seed of its own now. No seed changes under a probe.
        self.has_own_seed = False
        #: Whether there was dropout on split activations, and whether any of it had the seed that the ranks share.
        self.has_dropout = self.repeats_masks = False
        #: Whether anything else drew random numbers, such as stochastic depth.
        self.draws_others = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """The context in which to run the module."""
        global _probe
        before = _generator().get_state()
        outer, _probe = _probe, self
        try:
            with self:
                yield
        finally:
            _probe = outer
        self.draws_others = not _generator().get_state().equal(before)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.dropout and kwargs["training"] and kwargs["p"] and self._is_split(args[0]):
            self._note_dropout()
            return args[0]
        if func in _ATTENTION and len(args) > _RATE and args[_RATE]:
            self._note_dropout()
            args = (*args[:_RATE], 0.0, *args[_RATE + 1 :])
        elif func in _ATTENTION and kwargs.get("dropout_p"):
            self._note_dropout()
            kwargs = kwargs | {"dropout_p": 0.0}
        return func(*args, **kwargs)

    def _note_dropout(self) -> None:
        self.has_dropout = True
        self.repeats_masks |= not self.has_own_seed


def _with_block_seed(forward: Any, /, *args: Any, dtf_seed_rank: int | None = None, **kwargs: Any) -> Any:
    global _has_block_seed
    if dtf_seed_rank is None:
        return forward(*args, **kwargs)
    _enter_seed(_BLOCK_MARK, dtf_seed_rank)
    _has_block_seed = True
    try:
        return forward(*args, **kwargs)
    finally:
        _has_block_seed = False
        _leave_seed(_BLOCK_MARK, dtf_seed_rank)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _enter_seed(mark: int, rank: int) -> bool:
    if _probe is not None:
        was_shared, _probe.has_own_seed = not _probe.has_own_seed, True
        return was_shared
    generator = _generator()
    if generator.initial_seed() >> _BITS in (_LAYER_MARK, _BLOCK_MARK):
        return False
    shared = int(torch.randint(1 << _BITS, (), device="cpu"))
    generator.manual_seed(mark << _BITS | shared ^ _key(rank))
    return True


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _leave_seed(mark: int, rank: int) -> None:
    generator = _generator()
    if _probe is not None:
        _probe.has_own_seed = False
    elif (seed := generator.initial_seed()) >> _BITS == mark:
        generator.manual_seed(derive("after dropout", seed ^ _key(rank)))


def _key(rank: int) -> int:
    return derive("dropout", rank) % (1 << _BITS)


def _generator() -> Any:
    device = island().device
    if device.type in ("cuda", "xpu"):
        return torch.get_device_module(device).default_generators[device.index]
    return torch.default_generator

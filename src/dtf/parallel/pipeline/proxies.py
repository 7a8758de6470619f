"""What takes the place of a block while a pipeline runs the model's own forward."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from dtf.comm import compat
from dtf.errors import UsageError
from dtf.parallel import blocks


class BlockProxy(nn.Module):
    """Takes a block's place during a call. It has the block's attributes, and runs `act` as its forward."""

    def __init__(self, block: nn.Module, act: Callable[..., Any]) -> None:
        super().__init__()
        vars(self).update(_block=block, forward=act)
        compat.share_tables(self, block)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_block"], name)


def form_of(output: Any) -> int:
    """What a block returns, as a number: 0 for a tensor, and for a tuple a 1 and then a bit for each item but None."""
    return int("1" + "".join("0" if item is None else "1" for item in output), 2) if isinstance(output, tuple) else 0


def in_form(hidden: Tensor, form: int) -> Any:
    """A block's output of that `form`, with `hidden` for each of its tensors."""
    bits = f"{form:b}"[1:]
    return tuple(hidden if bit == "1" else None for bit in bits) if bits else hidden


def stage_input(name: str, args: Any, kwargs: Any) -> Tensor:
    """The tensor that crosses the cut before the block `name`, which is called with these arguments."""
    if not isinstance(hidden := blocks.first_input(args, kwargs), Tensor):
        raise UsageError(f"A stage begins at {name}, whose first argument must therefore be one tensor.")
    return hidden


def with_received(block: nn.Module, received: Tensor, args: Any, kwargs: Any) -> blocks.Arguments:
    """The arguments of a stage's first block, with the activation from the previous stage."""
    # Autograd lets no layer work in place on a leaf.
    return blocks.with_first_input(received.clone() if getattr(block, "inplace", False) else received, args, kwargs)

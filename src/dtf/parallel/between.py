"""Keeping a model's own code away from results of which a rank has only a part."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from torch import Tensor, nn

from dtf.comm import compat
from dtf.comm.batches import map_tensors
from dtf.errors import UsageError
from dtf.parallel import blocks

_HARMLESS = ("to", "contiguous", "detach", "requires_grad_", "view_as", "__get__")
#: Transformers collects these by hooks, from whatever blocks ran on this rank.
_COLLECTED = ("output_router_logits", "output_hidden_states", "output_attentions")


class _Part(Tensor):
    """A block's output, of which only the next block can make sense."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        try:
            result = super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        except RuntimeError:  # It has met a whole sequence.
            _refuse(name)
        if name not in _HARMLESS and not compat.in_backward():
            map_tensors(lambda _: _refuse(name), result)
        return result


def seal(run: Sequence[blocks.Block], is_split: Callable[[nn.Module], bool]) -> None:
    """Call it last, so that its hooks are the outermost."""

    def close(block: nn.Module, _: Any, output: Any) -> Any:
        if is_split(block):
            return blocks.map_first_output(lambda it: it.as_subclass(_Part) if it.dim() else it, output)
        return None

    def open_(_: nn.Module, args: Any, kwargs: Any) -> Any:
        if isinstance(hidden := blocks.first_input(args, kwargs), _Part):
            return blocks.with_first_input(hidden.as_subclass(Tensor), args, kwargs)
        return None

    for block in run[:-1]:
        block.module.register_forward_hook(close)
    for block in run[1:]:
        block.module.register_forward_pre_hook(open_, prepend=True, with_kwargs=True)


def refuse_collected(module: nn.Module, _: Any, kwargs: dict[str, Any]) -> None:
    for name in _COLLECTED:
        if kwargs.get(name, getattr(getattr(module, "config", None), name, False)):
            raise UsageError(
                f'{name} would cover only this rank\'s blocks or positions. Turn it off, or use "data" or "sharded".'
            )


def _refuse(name: str) -> NoReturn:
    raise UsageError(
        f"The model calls {name} on a block's output before the next block has it, but that holds only a part of each "
        "sequence. Move that code into the block, or use a layout that splits no sequence."
    )

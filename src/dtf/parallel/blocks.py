"""Finds a model's repeated blocks, such as a transformer's layers, and wraps their forward passes."""

import fnmatch
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from dtf.comm import compat
from dtf.errors import UsageError

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Block(NamedTuple):
    """A submodule and its qualified name."""

    name: str
    module: nn.Module


class TensorSlot(NamedTuple):
    """A parameter or buffer under one of its qualified names, with the layer that holds it and its key there."""

    name: str
    layer: nn.Module
    key: str
    tensor: torch.Tensor


def is_transformers(module: nn.Module) -> bool:
    """Whether this is a Transformers model, with or without PEFT around it."""
    return hasattr(module, "can_generate")


def count_parameters(module: nn.Module) -> int:
    """The number of values in the module's parameters."""
    return sum(parameter.numel() for parameter in module.parameters())


def block_lists(module: nn.Module, name: str = "") -> list[list[Block]]:
    """The contents of the outermost ModuleLists and Sequentials that have parameters."""
    if not isinstance(module, nn.ModuleList | nn.Sequential):
        return [found for key, child in module.named_children() for found in block_lists(child, _join(name, key))]
    total = count_parameters(module)
    blocks: list[Block] = []
    for key, child in compat.child_table(module).items():
        assert child is not None
        inner = block_lists(child, _join(name, key))
        is_bulk = count_parameters(child) > 0.6 * total and any(_repeats(found) for found in inner)
        opened = isinstance(child, nn.ModuleList) or is_bulk
        blocks += [block for found in inner for block in found] if opened else [Block(_join(name, key), child)]
    return [blocks] if total else []


def main_stack(module: nn.Module) -> list[Block]:
    """The list with the most parameters, together with any other lists of the same kind of block."""
    lists = block_lists(module)
    main = max(lists, key=lambda blocks: sum(count_parameters(block.module) for block in blocks), default=[])
    kinds = {type(block.module) for block in main}
    alike = (blocks for blocks in lists if blocks is main or len(kinds | {type(block.module) for block in blocks}) == 1)
    return [block for blocks in alike for block in blocks]


def repeated(stack: Sequence[Block]) -> list[Block]:
    """`stack` without the embeddings and heads that a Sequential has at its ends."""
    places = [at for at, (_, block) in enumerate(stack) if compat.child_table(block) and count_parameters(block)]
    return list(stack[places[0] : places[-1] + 1]) if places else []


def matching(patterns: Iterable[str], names: Iterable[str], option: str) -> dict[str, str]:
    """Each name that fits a pattern, with the last that it fits. A * stands for one part of a name."""
    found, names = dict[str, str](), list(names)
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        hits = [name for name in names if fits(name, pattern)]
        if not hits:
            raise UsageError(f"{option} has {pattern!r}, which fits no layer. Use names from model.named_modules().")
        found |= dict.fromkeys(hits, pattern)
    return found


def fits(name: str, pattern: str) -> bool:
    """Whether a qualified name matches a glob pattern, in which * stands for one part of the name."""
    return name.count(".") == pattern.count(".") and fnmatch.fnmatchcase(name, pattern)


def within(name: str, outer: str) -> bool:
    """Whether `name` is the module `outer` or lies inside it."""
    return not outer or name == outer or name.startswith(f"{outer}.")


def enclosing(name: str, outer: Container[str]) -> str | None:
    """Which of the `outer` names `name` is within."""
    prefixes = itertools.accumulate(name.split("."), lambda prefix, key: f"{prefix}.{key}")
    return next((prefix for prefix in prefixes if prefix in outer), None)


def slots(module: nn.Module, prefix: str = "") -> Iterator[TensorSlot]:
    """Each parameter and buffer of the module. A tied tensor comes once for each of its names."""
    for name, layer in module.named_modules(prefix=prefix, remove_duplicate=False):
        for key, tensor in [*compat.parameter_table(layer).items(), *compat.buffer_table(layer).items()]:
            if tensor is not None:
                yield TensorSlot(_join(name, key), layer, key, tensor)


def count_uses(module: nn.Module) -> Counter[int]:
    """By the id of each parameter and buffer, its number of names in the module."""
    return Counter(id(slot.tensor) for slot in slots(module))


def table_of(layer: nn.Module, key: str) -> dict[str, Any]:
    """The layer's dict of parameters if `key` is a parameter, and else its dict of buffers."""
    parameters = compat.parameter_table(layer)
    return parameters if key in parameters else compat.buffer_table(layer)


def put(layer: nn.Module, key: str, tensor: Any) -> None:
    """Replace the layer's parameter or buffer `key` by any tensor."""
    table_of(layer, key)[key] = tensor


def call_replacing(
    replacements: Sequence[tuple[nn.Module, str, Any]], function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call `function` while each layer's parameter of that key is replaced by that value."""
    before = [(layer, key, compat.parameter_table(layer)[key]) for layer, key, _ in replacements]
    for layer, key, value in replacements:
        compat.parameter_table(layer)[key] = value
    try:
        return function(*args, **kwargs)
    finally:
        for layer, key, value in before:
            compat.parameter_table(layer)[key] = value


def intercept(module: nn.Module, around: Callable[..., Any]) -> None:
    """Have `around(forward, *args, **kwargs)` run in place of the module's forward, inside all its hooks."""
    forward = vars(module).get("forward") or functools.partial(_forward_of_class, module)
    vars(module)["forward"] = functools.update_wrapper(functools.partial(around, forward), module.forward)


def intercept_inside_block(layer: nn.Module, around: Callable[..., Any]) -> None:
    """As `intercept`, but the forward loses its signature, and all blocks of a kind can share one compiled graph."""
    vars(layer)["forward"] = _Intercepted(around, layer.forward).forward


@dataclass
class _Intercepted:
    """Dynamo compares a module's own forward by its code if that is a method, but a partial by its identity."""

    around: Callable[..., Any]
    inner: Callable[..., Any]

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.around(self.inner, *args, **kwargs)


@contextmanager
def replacing_forwards(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Replace these modules' forward methods, until the context ends."""
    before = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, own in before.items():
            del vars(module)["forward"]
            if own is not None:
                vars(module)["forward"] = own


def _forward_of_class(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Looked up at each call: FSDP changes a block's class, and Transformers checkpoints only in the newest."""
    return type(module).forward(module, *args, **kwargs)


def first_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A block's hidden states: its first argument, or else `hidden_states` or its first keyword argument."""
    if args:
        return args[0]
    return kwargs["hidden_states"] if "hidden_states" in kwargs else next(iter(kwargs.values()), None)


def with_first_input(value: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """The arguments, with `value` in place of the one that `first_input` finds."""
    if args:
        return (value, *args[1:]), kwargs
    return args, {**kwargs, "hidden_states" if "hidden_states" in kwargs else next(iter(kwargs)): value}


def map_first_output(change: Callable[[torch.Tensor], torch.Tensor], output: Any) -> Any:
    """Apply `change` to a block's output, or to its first item if it is a tuple."""
    return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)


def unviewed(output: torch.Tensor) -> torch.Tensor:
    """Copy `output` if it is a view, which would lose its hooks if the caller changed it in place."""
    return output.clone() if output.requires_grad and compat.is_view(output) else output


def inherits(value: object, class_name: str) -> bool:
    """`isinstance` by name, so that Transformers need not be imported."""
    return any(kind.__name__ == class_name for kind in type(value).__mro__)


def _repeats(blocks: Sequence[Block]) -> bool:
    return len(blocks) > 1 and len({type(block.module) for block in blocks}) == 1


def _join(prefix: str, key: str) -> str:
    return f"{prefix}.{key}" if prefix else key

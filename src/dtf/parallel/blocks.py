"""Finding a model's repeated blocks, and getting between a block and its caller."""

import fnmatch
import functools
import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from dtf.errors import UsageError

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Block(NamedTuple):
    name: str
    module: nn.Module


def weight_of(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def block_lists(module: nn.Module, name: str = "") -> list[list[Block]]:
    """The contents of the outermost ModuleLists and Sequentials that have parameters."""
    if not _is_list(module):
        return [found for key, child in module.named_children() for found in block_lists(child, _join(name, key))]
    total = weight_of(module)
    blocks: list[Block] = []
    for key, child in module._modules.items():
        assert child is not None
        inner = block_lists(child, _join(name, key))
        is_bulk = weight_of(child) > 0.6 * total and any(_repeats(found) for found in inner)
        opened = isinstance(child, nn.ModuleList) or is_bulk
        blocks += [block for found in inner for block in found] if opened else [Block(_join(name, key), child)]
    return [blocks] if total else []


def main_stack(module: nn.Module) -> list[Block]:
    """The list with the most parameters, together with any other lists of the same kind of block."""
    lists = block_lists(module)
    main = max(lists, key=lambda blocks: sum(weight_of(block.module) for block in blocks), default=[])
    kinds = {type(block.module) for block in main}
    alike = (blocks for blocks in lists if blocks is main or len(kinds | {type(it.module) for it in blocks}) == 1)
    return [block for blocks in alike for block in blocks]


def repeated(stack: Sequence[Block]) -> list[Block]:
    """`stack` without the embeddings and heads that a Sequential has at its ends."""
    places = [at for at, block in enumerate(stack) if block.module._modules and weight_of(block.module)]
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
    return name.count(".") == pattern.count(".") and fnmatch.fnmatchcase(name, pattern)


def within(name: str, outer: str) -> bool:
    return not outer or name == outer or name.startswith(f"{outer}.")


def enclosing(name: str, outer: Container[str]) -> str | None:
    """Which of the `outer` names `name` is within."""
    prefixes = itertools.accumulate(name.split("."), lambda prefix, key: f"{prefix}.{key}")
    return next((prefix for prefix in prefixes if prefix in outer), None)


def slots(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module, str, torch.Tensor]]:
    """Each parameter and buffer under each of its names: the name, its layer, its key there, and the tensor."""
    for name, layer in module.named_modules(prefix=prefix, remove_duplicate=False):
        for key, tensor in [*layer._parameters.items(), *layer._buffers.items()]:
            if tensor is not None:
                yield _join(name, key), layer, key, tensor


def put(layer: nn.Module, key: str, tensor: Any) -> None:
    (layer._parameters if key in layer._parameters else layer._buffers)[key] = tensor


def intercept(module: nn.Module, around: Callable[..., Any]) -> None:
    """Have `around(forward, *args, **kwargs)` run in place of the module's forward, inside all its hooks."""
    forward = vars(module).get("forward") or functools.partial(_forward_of_class, module)
    vars(module)["forward"] = functools.update_wrapper(functools.partial(around, forward), module.forward)


def _forward_of_class(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Looked up at each call: FSDP changes a block's class, and Transformers checkpoints only in the newest."""
    return type(module).forward(module, *args, **kwargs)


def first_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if args:
        return args[0]
    return kwargs["hidden_states"] if "hidden_states" in kwargs else next(iter(kwargs.values()), None)


def with_first_input(value: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    if args:
        return (value, *args[1:]), kwargs
    return args, {**kwargs, "hidden_states" if "hidden_states" in kwargs else next(iter(kwargs)): value}


def map_first_output(change: Callable[[torch.Tensor], torch.Tensor], output: Any) -> Any:
    return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)


def unviewed(output: torch.Tensor) -> torch.Tensor:
    """A view loses its hooks, and its place in the graph, if the caller changes it in place."""
    return output.clone() if output.requires_grad and output._base is not None else output


def _is_list(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList | nn.Sequential)


def _repeats(blocks: Sequence[Block]) -> bool:
    return len(blocks) > 1 and len({type(block.module) for block in blocks}) == 1


def _join(prefix: str, key: str) -> str:
    return f"{prefix}.{key}" if prefix else key

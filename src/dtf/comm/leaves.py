"""The tensors and numbers inside a collective's argument, and the ways to reduce them."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from dtf.errors import UsageError
from dtf.link.numbers import reduction

_OPS = {
    "mean": dist.ReduceOp.SUM,
    **{op: getattr(dist.ReduceOp, op.upper()) for op in ("sum", "max", "min", "product")},
}


def walk(value: Any, path: str, visit: Callable[[str, Any], Any]) -> Any:
    if isinstance(value, Mapping):
        return {key: walk(item, f"{path}[{key!r}]", visit) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [walk(item, f"{path}[{index}]", visit) for index, item in enumerate(value)]
        return items if isinstance(value, list) else tuple(items)
    return visit(path, value)


def describe(what: str, value: Any, ragged: bool) -> tuple[dict[str, Any], list[str], list[Any]]:
    """Its leaves by their paths; and in the order of those, their kinds, and each number or tensor's length."""
    leaves: dict[str, Any] = {}
    walk(value, "value", leaves.__setitem__)
    paths = sorted(leaves)  # Dicts may have been filled in a different order on each rank.
    kinds: list[str] = []
    numbers: list[Any] = []
    for path in paths:
        leaf = leaves[path]
        if isinstance(leaf, torch.Tensor):
            shape = ["any", *leaf.shape[1:]] if ragged else list(leaf.shape)
            kinds.append(f"{path}: {leaf.dtype} {shape}")
            numbers.append(len(leaf) if leaf.dim() else 1)
        elif isinstance(leaf, int | float | np.number | np.bool_):
            kinds.append(f"{path}: a number")
            numbers.append(leaf.item() if isinstance(leaf, np.generic) else leaf)
        else:
            raise UsageError(
                f"{what} takes tensors and numbers, in dicts or lists, but {path} is a {type(leaf).__name__}."
            )

    return leaves, kinds, numbers


def operation(op: str) -> tuple[Any, Callable[[list[Any]], Any]]:
    reduce_numbers = reduction(op)
    return _OPS[op], reduce_numbers


def summable(tensor: torch.Tensor, op: str) -> torch.Tensor:
    return tensor.long() if tensor.dtype == torch.bool and op in ("sum", "mean") else tensor

"""The tensors and numbers inside a collective's argument, and the ways to reduce them."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from dtf.errors import UsageError
from dtf.rpc.numbers import reduction

_OPS = {
    "mean": dist.ReduceOp.SUM,
    **{op: getattr(dist.ReduceOp, op.upper()) for op in ("sum", "max", "min", "product")},
}


def walk(value: Any, visit: Callable[[str, Any], Any], path: str = "value") -> Any:
    """A copy of nested dicts, lists and tuples in which each leaf is replaced by `visit(path, leaf)`."""
    if isinstance(value, Mapping):
        return {key: walk(item, visit, f"{path}[{key!r}]") for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [walk(item, visit, f"{path}[{index}]") for index, item in enumerate(value)]
        return items if isinstance(value, list) else tuple(items)
    return visit(path, value)


def by_path(value: Any) -> dict[str, Any]:
    """The leaves by their paths, such as `value['loss']`. They are sorted, as ranks may fill a dict in any order."""
    leaves: dict[str, Any] = {}
    walk(value, leaves.__setitem__)
    return {path: leaves[path] for path in sorted(leaves)}


def describe(what: str, value: Any, ragged: bool) -> tuple[dict[str, Any], list[str], list[Any]]:
    """Flatten the argument of the collective `what`, so that the ranks can compare theirs.

    Returns the leaves by path, a description of each, and its value (for a number) or its length (for a tensor).
    With `ragged`, descriptions leave out the first dimension.
    """
    leaves = by_path(value)
    kinds: list[str] = []
    numbers: list[Any] = []
    for path, leaf in leaves.items():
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
    """Torch's ReduceOp for `op`, and the function that reduces plain numbers in the same way."""
    reduce_numbers = reduction(op)
    return _OPS[op], reduce_numbers


def summable(tensor: torch.Tensor, op: str) -> torch.Tensor:
    """`tensor`, converted to integers if it is boolean and `op` adds it up."""
    return tensor.long() if tensor.dtype == torch.bool and op in ("sum", "mean") else tensor

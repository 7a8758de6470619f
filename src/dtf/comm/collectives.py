"""The collectives. They return their result, leave their argument alone, and check that ranks agree.

Each begins with a meeting in which the ranks compare shapes. Numbers travel in that meeting; only tensors
go through the backend. Across islands, each is one round, and its one group is the whole job.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from dtf.comm import carried, compat, islands
from dtf.comm.batches import as_bytes, map_tensors
from dtf.comm.world import init
from dtf.errors import UsageError
from dtf.link import control
from dtf.store import tree

Value = TypeVar("Value")
Op = Literal["sum", "mean", "max", "min", "product"]
Group = dist.ProcessGroup | None

_OPS: dict[str, tuple[Any, Callable[[list[Any]], Any]]] = {
    "sum": (dist.ReduceOp.SUM, sum),
    "mean": (dist.ReduceOp.SUM, lambda values: sum(values) / len(values)),
    "max": (dist.ReduceOp.MAX, lambda values: np.max(values).item()),  # Python's own max can drop a NaN.
    "min": (dist.ReduceOp.MIN, lambda values: np.min(values).item()),
    "product": (dist.ReduceOp.PRODUCT, math.prod),
}


def all_reduce(value: Value, op: Op = "sum", *, group: Group = None) -> Value:
    """The element-wise sum (or other `op`) of all ranks' tensors or numbers, or dicts or lists of them."""
    reduce_op, reduce_numbers = _op(op)

    def reduce(tensor: torch.Tensor, _: Any) -> torch.Tensor:
        result = _to_backend(_summable(tensor, op))
        if _size(group) > 1:
            dist.all_reduce(result, reduce_op, group)
        return _finish(result, op, group).to(tensor.device)

    if across := _across():
        return _reduce_across(across, f"all_reduce({op})", value, op)  # type: ignore[no-any-return]
    return _collective(f"all_reduce({op})", value, group, reduce, reduce_numbers)  # type: ignore[no-any-return]


def all_gather(value: Any, *, group: Group = None) -> Any:
    """All ranks' tensors joined along their first dimension, which may differ; numbers as a list."""

    def gather(tensor: torch.Tensor, lengths: list[int]) -> torch.Tensor:
        mine = _to_backend(torch.atleast_1d(tensor))
        longest = max(lengths)
        if len(lengths) == 1 or not longest:
            return mine.to(tensor.device)
        if len(mine) < longest:
            mine = torch.cat([mine, mine.new_zeros(longest - len(mine), *mine.shape[1:])])
        result = mine.new_empty(len(lengths) * longest, *mine.shape[1:])
        compat.all_gather_into(as_bytes(result), as_bytes(mine), group)
        if min(lengths) < longest:
            result = torch.cat([part[:length] for part, length in zip(result.split(longest), lengths, strict=True)])
        return result.to(tensor.device)

    def join(column: list[Any]) -> Any:
        return (
            torch.cat([torch.atleast_1d(it.cpu()) for it in column]) if isinstance(column[0], torch.Tensor) else column
        )

    if across := _across():
        return _carry(across, "all_gather", value, join, ragged=True)[0]
    return _collective("all_gather", value, group, gather, list, ragged=True)


def reduce_scatter(value: Value, op: Op = "sum", *, group: Group = None) -> Value:
    """This rank's equal part, along the first dimension, of what `all_reduce` would give."""
    reduce_op, _ = _op(op)
    size = _size(group)

    def scatter(tensor: torch.Tensor, _: Any) -> torch.Tensor:
        _require_divisible(tensor, size)
        whole = _to_backend(_summable(tensor, op))
        if size == 1:
            return _finish(whole, op, group).to(tensor.device)
        result = whole.new_empty(len(whole) // size, *whole.shape[1:])
        compat.reduce_scatter_into(result, whole, reduce_op, group)
        return _finish(result, op, group).to(tensor.device)

    def refuse(_: list[Any]) -> None:
        raise UsageError("reduce_scatter cannot cut a single number into parts. Use all_reduce, or a tensor.")

    def cut(_: str, total: Any) -> torch.Tensor:
        if not isinstance(total, torch.Tensor):
            refuse([])
        _require_divisible(total, size)
        return total.chunk(size)[min(init().rank, size - 1)].clone()  # type: ignore[no-any-return]

    if across := _across():
        return _walk(_reduce_across(across, f"reduce_scatter({op})", value, op), "value", cut)  # type: ignore[no-any-return]
    return _collective(f"reduce_scatter({op})", value, group, scatter, refuse)  # type: ignore[no-any-return]


def broadcast(value: Value, src: int = 0, *, group: Group = None) -> Value:
    """The value of rank `src` (its rank in the whole job), on every rank. The others may pass None.

    It may also hold strings and arrays. A tensor arrives on the kind of device that it was on.
    """
    world = init()
    members = list(range(world.size)) if group is None else dist.get_process_group_ranks(group)
    if src not in members:
        raise UsageError(f"broadcast's src is {src}, but the ranks here are {members[0]} to {members[-1]}.")
    if across := _across():
        return _broadcast_across(across, value, src)  # type: ignore[no-any-return]
    arrays: dict[str, Any] = {}
    outline = tree.flatten(value, "the value", arrays) if world.rank == src else None
    tensors = {name: torch.from_numpy(a.copy()) if isinstance(a, np.ndarray) else a for name, a in arrays.items()}
    shapes = {name: [tree.flatten(t.dtype, name, {}), list(t.shape), t.is_cpu] for name, t in tensors.items()}
    outline, shapes = _meet(f"broadcast(src={src})", [outline, shapes], group, lambda sent: sent[members.index(src)])
    for name, (dtype, shape, on_cpu) in shapes.items():
        if world.rank == src:
            tensor = _to_backend(tensors[name])
        else:
            tensor = torch.empty(shape, dtype=tree.restore(dtype, {}), device=world.device)
        if len(members) > 1 and tensor.numel():
            dist.broadcast(as_bytes(tensor), src, group)
        tensors[name] = tensor.cpu() if on_cpu else tensor
    return tree.restore(outline, tensors)  # type: ignore[no-any-return]


def barrier(*, group: Group = None) -> None:
    """Wait until every rank's script has come here."""
    _meet("barrier", None, group, lambda _: None)


def _collective(
    what: str,
    value: Any,
    group: Group,
    on_tensor: Callable[[torch.Tensor, Any], torch.Tensor],
    on_numbers: Callable[[list[Any]], Any],
    ragged: bool = False,
) -> Any:
    leaves, kinds, numbers = _describe(what, value, ragged)
    paths = sorted(leaves)

    def decide(sent: list[Any]) -> list[Any]:
        _require_alike(what, sent)
        columns = map(list, zip(*(theirs for _, theirs in sent), strict=True))
        return [
            (column if ragged else None) if isinstance(leaves[path], torch.Tensor) else on_numbers(column)
            for path, column in zip(paths, columns, strict=True)
        ]

    for path, answer in zip(paths, _meet(what, [kinds, numbers], group, decide), strict=True):
        leaves[path] = on_tensor(leaves[path], answer) if isinstance(leaves[path], torch.Tensor) else answer
    return _walk(value, "value", lambda path, _: leaves[path])


def _describe(what: str, value: Any, ragged: bool) -> tuple[dict[str, Any], list[str], list[Any]]:
    """Its leaves by their paths; and in the order of those, their kinds, and each number or tensor's length."""
    leaves: dict[str, Any] = {}
    _walk(value, "value", leaves.__setitem__)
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


def _require_alike(what: str, sent: list[Any]) -> None:
    kinds = sent[0][0]
    if any(theirs != kinds for theirs, _ in sent):
        shared = set(kinds).intersection(*(theirs for theirs, _ in sent))
        odd = ("passing " + (", ".join(sorted(set(theirs) - shared)[:3]) or "fewer values") for theirs, _ in sent)
        raise UsageError(f"{what} needs the same shapes and keys on every rank, but {control.describe_ranks(odd)}.")


def _require_divisible(tensor: torch.Tensor, size: int) -> None:
    if tensor.dim() == 0 or len(tensor) % size:
        raise UsageError(f"reduce_scatter cannot cut shape {list(tensor.shape)} into {size} equal parts. Pad it.")


def _across() -> islands.Islands | None:
    init()
    return islands.current()


def _carry(across: islands.Islands, what: str, value: Any, join: Callable[[list[Any]], Any], *, ragged: bool) -> Any:
    """In one round, as the members may change between two. Also returns the ranks that took part."""
    leaves, kinds, numbers = _describe(what, value, ragged)
    paths = sorted(leaves)
    mine = [
        it if isinstance(it := leaves[path], torch.Tensor) else number
        for path, number in zip(paths, numbers, strict=True)
    ]

    def merge(sent: list[Any]) -> Any:
        _require_alike(what, sent)
        columns = zip(*(theirs for _, (_, theirs) in sent), strict=True)
        return [sent[0][0], [sum(ranks for _, (ranks, _) in sent), [join(list(column)) for column in columns]]]

    ranks, results = across.combine(what, [kinds, [1, mine]], merge, None if ragged else merge)[1]
    for path, result in zip(paths, results, strict=True):
        leaves[path] = result.to(leaves[path].device, copy=True) if isinstance(result, torch.Tensor) else result
    return _walk(value, "value", lambda path, _: leaves[path]), ranks


def _reduce_across(across: islands.Islands, what: str, value: Any, op: str) -> Any:
    plain = "sum" if op == "mean" else op

    def join(column: list[Any]) -> Any:
        if isinstance(column[0], torch.Tensor):
            return carried.reduce_all(plain.upper(), [_summable(it, op) for it in column])
        return _op(plain)[1](column)

    total, ranks = _carry(across, what, value, join, ragged=False)
    return _walk(total, "value", lambda _, it: it / ranks) if op == "mean" else total


def _broadcast_across(across: islands.Islands, value: Any, src: int) -> Any:
    on_cpu: list[bool] = []
    if is_source := init().rank == src:
        map_tensors(lambda tensor: on_cpu.append(tensor.is_cpu), value)
    sent = across.meet(
        f"broadcast(src={src})", [[value, on_cpu]] * is_source, lambda lists: [it for its in lists for it in its]
    )
    if not sent:
        across.quit("broken", f"rank {src} was lost in the middle of a broadcast")
    places = iter(sent[0][1])
    return map_tensors(lambda tensor: tensor.to("cpu" if next(places) else init().device, copy=True), sent[0][0])


def _walk(value: Any, path: str, visit: Callable[[str, Any], Any]) -> Any:
    if isinstance(value, Mapping):
        return {key: _walk(item, f"{path}[{key!r}]", visit) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_walk(item, f"{path}[{index}]", visit) for index, item in enumerate(value)]
        return items if isinstance(value, list) else tuple(items)
    return visit(path, value)


def _meet(what: str, value: Any, group: Group, decide: Callable[[list[Any]], Any]) -> Any:
    if _size(group) == init().size:
        return islands.whole_job().meet(what, value, decide)
    sent: list[Any] = [None] * _size(group)
    dist.all_gather_object(sent, value, group)
    return decide(sent)


def _size(group: Group) -> int:
    size = init().size if group is None else dist.get_world_size(group)
    if size < 1:
        raise UsageError(f"Rank {init().rank} is not in that group. Call the collective on its members only.")
    return size


def _op(op: str) -> tuple[Any, Callable[[list[Any]], Any]]:
    if op not in _OPS:
        raise UsageError(f"op must be one of {', '.join(_OPS)}, not {op!r}.")
    return _OPS[op]


def _summable(tensor: torch.Tensor, op: str) -> torch.Tensor:
    return tensor.long() if tensor.dtype == torch.bool and op in ("sum", "mean") else tensor


def _finish(total: torch.Tensor, op: str, group: Group) -> torch.Tensor:
    return total / _size(group) if op == "mean" else total


def _to_backend(tensor: torch.Tensor) -> torch.Tensor:
    device = init().device if init().size > 1 else tensor.device
    return tensor.detach().to(device, copy=True, memory_format=torch.contiguous_format)

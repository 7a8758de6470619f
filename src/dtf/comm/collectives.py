"""The collectives. They return their result, leave their argument alone, carry gradients, and check that ranks agree.

Each begins with a meeting in which the ranks compare shapes. Numbers travel in that meeting; only tensors
go through the backend.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from dtf.comm import across, compat, islands
from dtf.comm.batches import as_bytes
from dtf.comm.differentiable import Leaves, by_path, connect, requiring_grad
from dtf.comm.leaves import describe, operation, summable, walk
from dtf.comm.world import init
from dtf.errors import UsageError
from dtf.link.numbers import require_alike
from dtf.store import tree

Value = TypeVar("Value")
Op = Literal["sum", "mean", "max", "min", "product"]
Group = dist.ProcessGroup | None


def all_reduce(value: Value, op: Op = "sum", *, group: Group = None) -> Value:
    """The element-wise sum (or other `op`) of all ranks' tensors or numbers, or dicts or lists of them."""
    reduce_op, reduce_numbers = operation(op)

    def reduce(tensor: torch.Tensor, _: Any) -> torch.Tensor:
        result = _to_backend(summable(tensor, op))
        if _size(group) > 1:
            dist.all_reduce(result, reduce_op, group)
        return _finish(result, op, group).to(tensor.device)

    def backward(gradients: Leaves) -> Leaves:
        totals = all_reduce(gradients, group=group)
        return {path: totals[path] * slope for path, slope in _slopes(inputs, op, group).items()}

    what, inputs = f"all_reduce({op})", requiring_grad(value)
    if joined := _joined():
        result = across.reduce(joined, what, value, op)
    else:
        result = _collective(what, value, group, reduce, reduce_numbers)
    return connect(what, inputs, result, backward, is_whole_job=group is None)  # type: ignore[no-any-return]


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

    def backward(gradients: Leaves) -> Leaves:
        lengths = all_gather({path: len(torch.atleast_1d(tensor)) for path, tensor in inputs.items()}, group=group)
        totals = all_reduce(gradients, group=group)
        return {path: totals[path].split(lengths[path])[_rank(group)].view_as(inputs[path]) for path in inputs}

    inputs = requiring_grad(value)
    if joined := _joined():
        result = across.carry(joined, "all_gather", value, join, ragged=True)[0]
    else:
        result = _collective("all_gather", value, group, gather, list, ragged=True)
    return connect("all_gather", inputs, result, backward, is_whole_job=group is None)


def reduce_scatter(value: Value, op: Op = "sum", *, group: Group = None) -> Value:
    """This rank's equal part, along the first dimension, of what `all_reduce` would give."""
    reduce_op, _ = operation(op)
    size = _size(group)

    def scatter(tensor: torch.Tensor, _: Any) -> torch.Tensor:
        _require_divisible(tensor, size)
        whole = _to_backend(summable(tensor, op))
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

    def backward(gradients: Leaves) -> Leaves:
        wholes = all_gather(gradients, group=group)
        return {path: wholes[path] * slope for path, slope in _slopes(inputs, op, group).items()}

    what, inputs = f"reduce_scatter({op})", requiring_grad(value)
    if joined := _joined():
        result = walk(across.reduce(joined, what, value, op), "value", cut)
    else:
        result = _collective(what, value, group, scatter, refuse)
    return connect(what, inputs, result, backward, is_whole_job=group is None)  # type: ignore[no-any-return]


def broadcast(value: Value, src: int = 0, *, group: Group = None) -> Value:
    """The value of rank `src` (its rank in the whole job), on every rank. The others may pass None.

    It may also hold strings and arrays. A tensor arrives on the kind of device that it was on.
    """
    world = init()
    members = list(range(world.size)) if group is None else dist.get_process_group_ranks(group)
    if src not in members:
        raise UsageError(f"broadcast's src is {src}, but the ranks here are {members[0]} to {members[-1]}.")
    is_source = world.rank == src
    paths = list(requiring_grad(value)) if is_source else []
    if joined := _joined():
        result, paths = across.broadcast(joined, [value, paths], src)
    else:
        result, paths = _broadcast(value, paths, src, members, group)
    # The other ranks take part in the backward pass with stand-ins for the source's tensors.
    leaves = by_path(value if is_source else result) if paths else {}
    inputs = {path: leaves[path] if is_source else leaves[path].detach().requires_grad_() for path in paths}
    backward = partial(all_reduce, group=group)
    return connect("broadcast", inputs, result, backward, is_whole_job=group is None)  # type: ignore[no-any-return]


def barrier(*, group: Group = None) -> None:
    """Wait until every rank's script has come here."""
    _meet("barrier", None, group, lambda _: None)


def _broadcast(value: Any, paths: list[str], src: int, members: list[int], group: Group) -> tuple[Any, list[str]]:
    """The source's `value` and `paths`."""
    world = init()
    arrays: dict[str, Any] = {}
    outline = tree.flatten(value, "the value", arrays) if world.rank == src else None
    tensors = {name: torch.from_numpy(a.copy()) if isinstance(a, np.ndarray) else a for name, a in arrays.items()}
    shapes = {name: [tree.flatten(t.dtype, name, {}), list(t.shape), t.is_cpu] for name, t in tensors.items()}
    mine = [outline, shapes, paths]
    outline, shapes, paths = _meet(f"broadcast(src={src})", mine, group, lambda sent: sent[members.index(src)])
    for name, (dtype, shape, on_cpu) in shapes.items():
        if world.rank == src:
            tensor = _to_backend(tensors[name])
        else:
            tensor = torch.empty(shape, dtype=tree.restore(dtype, {}), device=world.device)
        if len(members) > 1 and tensor.numel():
            dist.broadcast(as_bytes(tensor), src, group)
        tensors[name] = tensor.cpu() if on_cpu else tensor
    return tree.restore(outline, tensors), paths


def _slopes(inputs: Leaves, op: Op, group: Group) -> dict[str, torch.Tensor | float]:
    """The derivative of each reduced tensor by this rank's term of it."""
    if op in ("sum", "mean"):
        return dict.fromkeys(inputs, 1 / _size(group) if op == "mean" else 1.0)
    reduce = {"max": torch.amax, "min": torch.amin, "product": torch.prod}[op]
    slopes: dict[str, torch.Tensor | float] = {}
    with torch.enable_grad():
        terms = all_gather({path: tensor.detach()[None] for path, tensor in inputs.items()}, group=group)
        for path, stack in terms.items():
            slopes[path] = torch.autograd.grad(reduce(stack.requires_grad_(), 0).sum(), stack)[0][_rank(group)]  # type: ignore[operator]
    return slopes


def _collective(
    what: str,
    value: Any,
    group: Group,
    on_tensor: Callable[[torch.Tensor, Any], torch.Tensor],
    on_numbers: Callable[[list[Any]], Any],
    ragged: bool = False,
) -> Any:
    leaves, kinds, numbers = describe(what, value, ragged)
    paths = sorted(leaves)

    def decide(sent: list[Any]) -> list[Any]:
        require_alike(what, sent)
        columns = map(list, zip(*(theirs for _, theirs in sent), strict=True))
        return [
            (column if ragged else None) if isinstance(leaves[path], torch.Tensor) else on_numbers(column)
            for path, column in zip(paths, columns, strict=True)
        ]

    for path, answer in zip(paths, _meet(what, [kinds, numbers], group, decide), strict=True):
        leaves[path] = on_tensor(leaves[path], answer) if isinstance(leaves[path], torch.Tensor) else answer
    return walk(value, "value", lambda path, _: leaves[path])


def _require_divisible(tensor: torch.Tensor, size: int) -> None:
    if tensor.dim() == 0 or len(tensor) % size:
        raise UsageError(f"reduce_scatter cannot cut shape {list(tensor.shape)} into {size} equal parts. Pad it.")


def _joined() -> islands.Islands | None:
    init()
    return islands.current()


def _meet(what: str, value: Any, group: Group, decide: Callable[[list[Any]], Any]) -> Any:
    if _size(group) == init().size:
        return islands.whole_job().meet(what, value, decide)
    sent: list[Any] = [None] * _size(group)
    dist.all_gather_object(sent, value, group)
    return decide(sent)


def _rank(group: Group) -> int:
    return init().rank if group is None else dist.get_rank(group)


def _size(group: Group) -> int:
    size = init().size if group is None else dist.get_world_size(group)
    if size < 1:
        raise UsageError(f"Rank {init().rank} is not in that group. Call the collective on its members only.")
    return size


def _finish(total: torch.Tensor, op: str, group: Group) -> torch.Tensor:
    return total / _size(group) if op == "mean" else total


def _to_backend(tensor: torch.Tensor) -> torch.Tensor:
    device = init().device if init().size > 1 else tensor.device
    return tensor.detach().to(device, copy=True, memory_format=torch.contiguous_format)

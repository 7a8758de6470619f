"""The collectives. They return their result, leave their argument alone, carry gradients, and check that ranks agree.

This module adds the backward passes. The coordinator's `Collectives` compute the results.
"""

from functools import partial
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist

from dtf.comm.differentiable import Leaves, connect, requiring_grad
from dtf.comm.direct_collectives import Group
from dtf.comm.leaves import by_path, operation
from dtf.comm.world import coordinator, init
from dtf.errors import UsageError

Value = TypeVar("Value")
Op = Literal["sum", "mean", "max", "min", "product"]


def all_reduce(value: Value, op: Op = "sum", *, group: Group = None) -> Value:
    """The element-wise sum (or other `op`) of all ranks' tensors or numbers, or dicts or lists of them."""
    operation(op)  # A wrong name is refused before the ranks connect.

    def backward(gradients: Leaves) -> Leaves:
        totals = all_reduce(gradients, group=group)
        return {path: totals[path] * slope for path, slope in _slopes(inputs, op, group).items()}

    what, inputs = f"all_reduce({op})", requiring_grad(value)
    result = coordinator().collectives.all_reduce(what, value, op, group)
    return connect(what, inputs, result, backward, group)  # type: ignore[no-any-return]


def all_gather(value: Any, *, group: Group = None) -> Any:
    """All ranks' tensors joined along their first dimension, which may differ; numbers as a list."""

    def backward(gradients: Leaves) -> Leaves:
        lengths = all_gather({path: len(torch.atleast_1d(tensor)) for path, tensor in inputs.items()}, group=group)
        totals = all_reduce(gradients, group=group)
        rank = coordinator().collectives.rank(group)
        return {path: totals[path].split(lengths[path])[rank].view_as(inputs[path]) for path in inputs}

    inputs = requiring_grad(value)
    result = coordinator().collectives.all_gather("all_gather", value, group)
    return connect("all_gather", inputs, result, backward, group)


def reduce_scatter(value: Value, op: Op = "sum", *, group: Group = None) -> Value:
    """This rank's equal part, along the first dimension, of what `all_reduce` would give."""
    operation(op)

    def backward(gradients: Leaves) -> Leaves:
        wholes = all_gather(gradients, group=group)
        return {path: wholes[path] * slope for path, slope in _slopes(inputs, op, group).items()}

    what, inputs = f"reduce_scatter({op})", requiring_grad(value)
    result = coordinator().collectives.reduce_scatter(what, value, op, group)
    return connect(what, inputs, result, backward, group)  # type: ignore[no-any-return]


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
    result, paths = coordinator().collectives.broadcast(value, paths, src, members, group)
    # The other ranks take part in the backward pass with stand-ins for the source's tensors.
    leaves = by_path(value if is_source else result) if paths else {}
    inputs = {path: leaves[path] if is_source else leaves[path].detach().requires_grad_() for path in paths}
    backward = partial(all_reduce, group=group)
    return connect("broadcast", inputs, result, backward, group)  # type: ignore[no-any-return]


def barrier(*, group: Group = None) -> None:
    """Wait until every rank's script has come here."""
    coordinator().collectives.barrier(group)


def _slopes(inputs: Leaves, op: Op, group: Group) -> dict[str, torch.Tensor | float]:
    """The derivative of each reduced tensor by this rank's term of it."""
    if op in ("sum", "mean"):
        return dict.fromkeys(inputs, 1 / coordinator().collectives.size(group) if op == "mean" else 1.0)
    reduce = {"max": torch.amax, "min": torch.amin, "product": torch.prod}[op]
    slopes: dict[str, torch.Tensor | float] = {}
    with torch.enable_grad():
        terms = all_gather({path: tensor.detach()[None] for path, tensor in inputs.items()}, group=group)
        rank = coordinator().collectives.rank(group)
        for path, stack in terms.items():
            slopes[path] = torch.autograd.grad(reduce(stack.requires_grad_(), 0).sum(), stack)[0][rank]  # type: ignore[operator]
    return slopes

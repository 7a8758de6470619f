"""`optimizer.step(closure)`. L-BFGS chooses its step by the closure's loss, which must be that of all ranks."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from dtf.comm.collectives import all_gather
from dtf.comm.world import init
from dtf.parallel import scaling
from dtf.parallel.replica import Replica
from dtf.parallel.scaling import Factor


def with_global_loss(owners: list[Replica], args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    """New arguments for the step of an optimizer that trains `owners`, if it has a closure."""
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure) or not owners:
        return None
    # Under sparse updates and local steps, each copy of the model steps by its own gradient, and so by its own loss.
    if any(owner.reducer.is_sparse or (owner.crossing and owner.crossing.sends_updates) for owner in owners):
        return None
    wrapped = functools.partial(_call, closure, owners[0])
    return ((args[0], wrapped, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": wrapped})


def _call(closure: Callable[..., Any], replica: Replica, *args: Any, **kwargs: Any) -> Any:
    outer, weight = replica.closure_losses, scaling.batch_weight
    replica.closure_losses = inner_loops = list[list[tuple[torch.Tensor, Factor]]]()
    try:
        loss = closure(*args, **kwargs)
    finally:
        replica.closure_losses = outer
    is_number = isinstance(loss, int | float) or (isinstance(loss, torch.Tensor) and loss.numel() == 1)
    if not inner_loops and (init().size == 1 or not is_number):
        return loss
    value = _as_float(loss) if is_number else None
    terms = inner_loops[-1] if inner_loops else [(loss, _factor_of(weight))]
    pairs = [(_as_float(term), float(count)) for term, count in terms if count]
    is_of_one_micro_batch = bool(inner_loops) and value in [term for term, _ in pairs]
    mine = [0.0 if value is None else value, is_of_one_micro_batch or value is None]
    values, are_local, sums, counts = all_gather([*mine, sum(a * b for a, b in pairs), sum(b for _, b in pairs)])
    if (len(set(values)) == 1 and not any(are_local)) or not sum(counts):  # The script has made it global itself.
        return loss
    mean = sum(sums) / sum(counts)
    return torch.full_like(loss, mean, requires_grad=False) if isinstance(loss, torch.Tensor) else mean


def _factor_of(weight: scaling.BatchWeight | None) -> Factor:
    """The weight that this rank's gradients had in the mean over the ranks."""
    if weight is None:
        return 1.0
    return weight.factor if weight.label_factor is None else weight.label_factor


def _as_float(loss: Any) -> float:
    return float(loss.detach() if isinstance(loss, torch.Tensor) else loss)

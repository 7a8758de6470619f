"""`optimizer.step(closure)`. L-BFGS chooses its step by the closure's loss, which must be that of all ranks."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from dtf.comm.collectives import all_gather
from dtf.comm.world import init
from dtf.parallel import scaling
from dtf.parallel.ddp.grad_sync import GradSync
from dtf.parallel.scaling import Factor


class _LossReport(NamedTuple):
    """What a rank knows of the loss that its closure has returned."""

    value: float
    #: Whether the value is one micro-batch's, or no number, and so cannot be the loss of all ranks.
    is_local: bool
    weighted_sum: float
    total_weight: float


def with_global_loss(owners: list[GradSync], args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    """New arguments for the step of an optimizer that trains `owners`, if it has a closure."""
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure) or not owners:
        return None
    # Under sparse updates and local steps, each copy of the model steps by its own gradient, and so by its own loss.
    if any(owner.reducer.is_sparse or owner.coordinator.sends_updates for owner in owners):
        return None
    wrapped = functools.partial(_call_closure, closure, owners[0])
    return ((args[0], wrapped, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": wrapped})


def _call_closure(closure: Callable[..., Any], grad_sync: GradSync, *args: Any, **kwargs: Any) -> Any:
    """Call the closure, and return the weighted mean of all ranks' losses in place of this rank's loss."""
    outer, batch_weight = grad_sync.closure_losses, scaling.batch_weight
    grad_sync.closure_losses = inner_loops = list[list[tuple[torch.Tensor, Factor]]]()
    try:
        loss = closure(*args, **kwargs)
    finally:
        grad_sync.closure_losses = outer
    if inner_loops:  # Of a Run, which has noted each micro-batch's loss and weight.
        report = _report_of_run(loss, inner_loops[-1])
    elif init().size > 1 and _is_number(loss):
        value, weight = _as_float(loss), float(_factor_of(batch_weight))
        report = _LossReport(value, False, value * weight if weight else 0.0, weight)
    else:
        return loss
    values, are_local, sums, weights = all_gather(list(report))
    is_global_already = len(set(values)) == 1 and not any(are_local)  # The script has averaged it itself.
    if is_global_already or not sum(weights):
        return loss
    mean = sum(sums) / sum(weights)
    return torch.full_like(loss, mean, requires_grad=False) if isinstance(loss, torch.Tensor) else mean


def _report_of_run(loss: Any, micro_batches: list[tuple[torch.Tensor, Factor]]) -> _LossReport:
    terms = [(_as_float(term), float(weight)) for term, weight in micro_batches if weight]
    weighted_sum, total_weight = sum(term * weight for term, weight in terms), sum(weight for _, weight in terms)
    if not _is_number(loss):
        return _LossReport(0.0, True, weighted_sum, total_weight)
    value = _as_float(loss)
    return _LossReport(value, any(value == term for term, _ in terms), weighted_sum, total_weight)


def _is_number(loss: Any) -> bool:
    return isinstance(loss, int | float) or (isinstance(loss, torch.Tensor) and loss.numel() == 1)


def _factor_of(weight: scaling.BatchWeight | None) -> Factor:
    """The weight that this rank's gradients had in the mean over the ranks."""
    if weight is None:
        return 1.0
    return weight.factor if weight.label_factor is None else weight.label_factor


def _as_float(loss: Any) -> float:
    return float(loss.detach() if isinstance(loss, torch.Tensor) else loss)

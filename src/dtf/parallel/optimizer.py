"""What an attached optimizer's `step()` checks before it changes the weights."""

import functools
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from dtf.comm import compat
from dtf.comm.world import init
from dtf.compress import updates
from dtf.errors import UsageError
from dtf.parallel import across, clipping, closures
from dtf.parallel.buckets import bucket_bytes
from dtf.parallel.norms import total_norm
from dtf.parallel.optimizer_check import check_optimizer
from dtf.parallel.precision import LossScale
from dtf.parallel.replica import Replica


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


@functools.cache
def watch_all_optimizers() -> None:
    """From now on, even optimizers that are not attached are checked, and torch's clipping sees all ranks' parts."""
    register_optimizer_step_pre_hook(_before_any_step)
    compat.replace_total_norm(functools.partial(clipping.total_norm_of_parts, Replica.live))


def check_parameters(optimizer: torch.optim.Optimizer) -> None:
    """Raise unless the optimizer can train its parameters as one process would. The ranks call this together."""
    if vars(optimizer).get("_dtf_checked") == _outline(optimizer):
        return
    parameters = parameters_of(optimizer)
    if any(hasattr(parameter, "_dtf_replaced") for parameter in parameters):
        raise UsageError(
            "The optimizer was built before dtf.DistributedModel replaced the parameters, so it would train nothing. "
            "Build it afterwards, from model.parameters()."
        )
    for group in optimizer.param_groups:  # A GPU's default would put shards and whole tensors in one operation.
        if group.get("foreach", False) is None and len(set(map(compat.is_dtensor, group["params"]))) > 1:
            group["foreach"] = False
    for replica in _owners(parameters):
        if replica.parts.is_split:
            check_optimizer(optimizer, replica.parts)
    vars(optimizer)["_dtf_checked"] = _outline(optimizer)


def _outline(optimizer: torch.optim.Optimizer) -> list[int]:
    return [len(group["params"]) for group in optimizer.param_groups]


def _owners(parameters: list[torch.Tensor]) -> list[Replica]:
    owners = [replica for replica in Replica.live if any(map(replica.owns, parameters))]
    return sorted(owners, key=lambda replica: replica._number)


def _refuse_strays(parameters: list[torch.Tensor]) -> None:
    owners = _owners(parameters)
    for replica in owners:
        replica.refresh()
    for parameter in parameters if owners and init().size > 1 else ():
        if parameter.grad is not None and not any(replica.owns(parameter) for replica in owners):
            raise UsageError(
                f"The optimizer has a parameter of shape {list(parameter.shape)} that is in no DistributedModel, so "
                "each rank would train its own. Make it a part of the model, or if that is meant, give it an optimizer "
                "of its own."
            )


def _before_any_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
    if vars(optimizer).get("_dtf_checked") != _outline(optimizer):
        check_parameters(optimizer)
        _refuse_strays(parameters_of(optimizer))
    guard = vars(optimizer).get("_dtf_guard")
    owners = _owners([group["params"][0] for group in optimizer.param_groups if group["params"]])
    for replica in owners:
        if replica.shards is not None:
            replica.shards.release()
        replica.hand_scaling.measure()
    for replica in Replica.live:
        is_stranger = replica.reducer.is_sparse and not (guard and replica in guard.replicas)
        if is_stranger and any(map(replica.owns, parameters_of(optimizer))):
            raise UsageError(updates.NOT_ATTACHED)
    return closures.with_global_loss(owners, args, kwargs)


class Guard:
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.steps = 0
        self.replicas: set[Replica] = set()
        #: The loss scales that its gradients may have passed through: a run's, or else all that there are.
        self.scales: Iterable[LossScale] = LossScale.live
        inner = optimizer.step

        @functools.wraps(inner)
        def step(optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
            if any(map(callable, (*args, *kwargs.values()))) and any(r.wrapper._loss_scale for r in self.replicas):
                raise UsageError("With fp16, call backward before optimizer.step(), not in a closure. Or use bf16.")
            for replica in (replica for replica in self.replicas if replica.reducer.is_sparse):
                size = bucket_bytes(replica.parts.layout.data, 0, compressed=False)
                given = optimizer, replica.reducer, replica.named_parameters(), size
                return self._step(optimizer, functools.partial(updates.step, *given, *args, **kwargs))
            own = functools.partial(inner, *args, **kwargs)
            if apart := [it for it in self.in_order if it.crossing and it.crossing.sends_updates]:
                result = self._step(optimizer, lambda: across.step_alone(optimizer, apart, own, *args, **kwargs))
                across.after_step(optimizer, apart)
                return result
            return self._step(optimizer, own)

        watch_all_optimizers()
        # A bound method, since a scheduler made later wraps its __func__.
        vars(optimizer).update(step=types.MethodType(step, optimizer), _dtf_guard=self)

    @property
    def in_order(self) -> list[Replica]:
        return sorted(self.replicas, key=lambda replica: replica._number)

    @staticmethod
    def of(optimizer: torch.optim.Optimizer) -> "Guard":
        guard: Guard = vars(optimizer).get("_dtf_guard") or Guard(optimizer)
        return guard

    def _step(self, optimizer: torch.optim.Optimizer, step: Callable[[], Any]) -> Any:
        for replica in self.replicas:
            if replica.driver is not None:
                raise UsageError(
                    "optimizer.step() came before the inner loop had run to its end, so the gradients are not "
                    "reduced. Step after `for batch in step`, and do not leave that loop with break."
                )
            if replica.buckets is not None and replica.touched and replica.used_mask():
                raise UsageError(
                    "optimizer.step() came after a backward pass under no_sync(), so the gradients are not "
                    "reduced. Run the last backward pass of each step outside no_sync()."
                )
        self.steps += 1
        scales = list(self.scales)
        parameters = parameters_of(optimizer) if scales else []
        replicas = self.in_order
        if not scales or not (any(r.parts.is_split for r in replicas) or any(p.grad is not None for p in parameters)):
            return step()
        overflowed = ~total_norm(parameters, replicas).isfinite()
        for scale in scales:
            scale.update(overflowed)
        if compat.skips_steps_on_device(optimizer) and not any(r.shards or r.reducer.is_sparse for r in replicas):
            vars(optimizer)["found_inf"] = overflowed.float()
            try:
                return step()
            finally:
                del vars(optimizer)["found_inf"]
        if not overflowed.is_meta and overflowed.item():
            compat.count_as_stepped(optimizer)
            return None
        return step()

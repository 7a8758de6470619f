"""What an attached optimizer's `step()` checks before it changes the weights."""

import functools
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from dtf.comm import compat, marks
from dtf.comm.world import coordinator, init
from dtf.compress import updates
from dtf.errors import UsageError
from dtf.parallel import closures, materialize, muon
from dtf.parallel.ddp.buckets import bucket_bytes
from dtf.parallel.ddp.grad_sync import GradSync, in_order
from dtf.parallel.norms import total_norm, total_norm_of_parts
from dtf.parallel.optimizer_check import check_optimizer
from dtf.parallel.precision import LossScale

#: By optimizer, the sizes of its groups when `check_parameters` last passed it.
_checked: Any = WeakIdKeyDictionary()


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    """The parameters of all the optimizer's groups."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


@functools.cache
def watch_all_optimizers() -> None:
    """From now on, even unattached optimizers are checked, and torch's clipping and Muon know of the ranks' parts."""
    register_optimizer_step_pre_hook(_before_any_step)
    compat.replace_total_norm(functools.partial(total_norm_of_parts, GradSync.live))
    compat.clip_each_mesh_apart()
    compat.replace_muon_update(muon.update_shards)


def check_parameters(optimizer: torch.optim.Optimizer) -> None:
    """Raise unless the optimizer can train its parameters as one process would. The ranks call this together."""
    if _checked.get(optimizer) == _group_sizes(optimizer):
        return
    parameters = parameters_of(optimizer)
    if any(parameter in materialize.replaced for parameter in parameters):
        raise UsageError(
            "The optimizer was built before dtf.DistributedModel replaced the parameters, so it would train nothing. "
            "Build it afterwards, from model.parameters()."
        )
    for group in optimizer.param_groups:  # A GPU's default would put shards and whole tensors in one operation.
        if group.get("foreach", False) is None and len(set(map(compat.is_dtensor, group["params"]))) > 1:
            group["foreach"] = False
    for grad_sync in _owners(parameters):
        if grad_sync.parallel_state.is_split:
            check_optimizer(optimizer, grad_sync.parallel_state)
    _checked[optimizer] = _group_sizes(optimizer)


def _group_sizes(optimizer: torch.optim.Optimizer) -> list[int]:
    return [len(group["params"]) for group in optimizer.param_groups]


def _owners(parameters: list[torch.Tensor]) -> list[GradSync]:
    """The models that have any of these parameters."""
    return in_order(grad_sync for grad_sync in GradSync.live if any(map(grad_sync.owns, parameters)))


def _refuse_unwrapped(parameters: list[torch.Tensor]) -> None:
    owners = _owners(parameters)
    for grad_sync in owners:
        grad_sync.refresh()
    if not owners or init().size == 1:
        return
    for parameter in parameters:
        if parameter.grad is not None and not any(grad_sync.owns(parameter) for grad_sync in owners):
            raise UsageError(
                f"The optimizer has a parameter of shape {list(parameter.shape)} that is in no DistributedModel, so "
                "each rank would train its own. Make it a part of the model, or if that is meant, give it an optimizer "
                "of its own."
            )


def _before_any_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
    """The step pre-hook of every optimizer in the process, attached or not."""
    if _checked.get(optimizer) != _group_sizes(optimizer):
        check_parameters(optimizer)
        _refuse_unwrapped(parameters_of(optimizer))
    guard = vars(optimizer).get(marks.GUARD)
    owners = _owners([group["params"][0] for group in optimizer.param_groups if group["params"]])
    for grad_sync in owners:
        if grad_sync.shards is not None:
            grad_sync.shards.release()
        grad_sync.hand_scaling.measure()
    for grad_sync in GradSync.live:
        is_unattached_sparse = grad_sync.reducer.is_sparse and not (guard and grad_sync in guard.grad_syncs)
        if is_unattached_sparse and any(map(grad_sync.owns, parameters_of(optimizer))):
            raise UsageError(updates.NOT_ATTACHED)
    return closures.with_global_loss(owners, args, kwargs)


class OptimizerGuard:
    """Replaces an attached optimizer's `step`, to refuse unreduced gradients, skip overflows or send sparse updates."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        #: The calls of `step` so far, skipped ones too.
        self.steps = 0
        #: Of the models to which the optimizer is attached.
        self.grad_syncs: set[GradSync] = set()
        #: The loss scales that its gradients may have passed through: a run's, or else all that there are.
        self.scales: Iterable[LossScale] = LossScale.live
        inner = optimizer.step

        @functools.wraps(inner)
        def step(optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
            has_closure = any(map(callable, (*args, *kwargs.values())))
            if has_closure and any(grad_sync.loss_scale for grad_sync in self.grad_syncs):
                raise UsageError("With fp16, call backward before optimizer.step(), not in a closure. Or use bf16.")
            for grad_sync in self.grad_syncs:
                if grad_sync.reducer.is_sparse:  # Such a model has the optimizer to itself.
                    size = bucket_bytes(grad_sync.parallel_state.layout.data, 0, compressed=False)
                    arguments = optimizer, grad_sync.reducer, grad_sync.named_parameters(), size
                    return self._step(optimizer, functools.partial(updates.step, *arguments, *args, **kwargs))
            plain_step = functools.partial(inner, *args, **kwargs)
            return coordinator().step_optimizer(optimizer, self.grad_syncs, plain_step, self._step)

        watch_all_optimizers()
        # A bound method, since a scheduler made later wraps its __func__.
        vars(optimizer).update({"step": types.MethodType(step, optimizer), marks.GUARD: self})

    @staticmethod
    def of(optimizer: torch.optim.Optimizer) -> "OptimizerGuard":
        """The optimizer's guard, made on first use."""
        guard: OptimizerGuard = vars(optimizer).get(marks.GUARD) or OptimizerGuard(optimizer)
        return guard

    def _step(self, optimizer: torch.optim.Optimizer, step: Callable[[], Any]) -> Any:
        """Call `step` if the gradients are reduced, and under fp16 finite."""
        for grad_sync in self.grad_syncs:
            if grad_sync.driver is not None:
                raise UsageError(
                    "optimizer.step() came before the inner loop had run to its end, so the gradients are not "
                    "reduced. Step after `for batch in step`, and do not leave that loop with break."
                )
            if grad_sync.buckets is not None and grad_sync.touched and grad_sync.used_mask():
                raise UsageError(
                    "optimizer.step() came after a backward pass under no_sync(), so the gradients are not "
                    "reduced. Run the last backward pass of each step outside no_sync()."
                )
        self.steps += 1
        scales = list(self.scales)
        if not scales:
            return step()
        parameters, grad_syncs = parameters_of(optimizer), in_order(self.grad_syncs)
        # Under a split layout, other ranks may have gradients and need this rank for their norm.
        if not any(sync.parallel_state.is_split for sync in grad_syncs) and all(p.grad is None for p in parameters):
            return step()
        overflowed = ~total_norm(parameters, grad_syncs).isfinite()
        for scale in scales:
            scale.update(overflowed)
        is_plain = not any(sync.shards or sync.reducer.is_sparse for sync in grad_syncs)
        if is_plain and compat.skips_steps_on_device(optimizer):
            vars(optimizer)["found_inf"] = overflowed.float()
            try:
                return step()
            finally:
                del vars(optimizer)["found_inf"]
        if not overflowed.is_meta and overflowed.item():
            compat.count_as_stepped(optimizer)
            return None
        return step()

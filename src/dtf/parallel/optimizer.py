"""What an attached optimizer's `step()` checks before it changes the weights."""

import functools
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch

from dtf.comm import compat
from dtf.errors import UsageError
from dtf.parallel.precision import LossScale
from dtf.parallel.replica import Replica


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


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
            return self._step(optimizer, functools.partial(inner, *args, **kwargs))

        # A bound method, since a scheduler made later wraps its __func__.
        vars(optimizer).update(step=types.MethodType(step, optimizer), _dtf_guard=self)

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
        gradients = [p.grad for p in parameters_of(optimizer) if p.grad is not None] if scales else []
        if not gradients:
            return step()
        overflowed = ~torch.nn.utils.get_total_norm(gradients).isfinite()
        for scale in scales:
            scale.update(overflowed)
        if compat.skips_steps_on_device(optimizer):
            vars(optimizer)["found_inf"] = overflowed.float()
            try:
                return step()
            finally:
                del vars(optimizer)["found_inf"]
        if not overflowed.is_meta and overflowed.item():
            compat.count_as_stepped(optimizer)
            return None
        return step()

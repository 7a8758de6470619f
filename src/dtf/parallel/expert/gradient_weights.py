"""Weighting the gradients that a rank sends to the experts.

dtf applies some of a micro-batch's weight late, when gradients reach the parameters: the share of a plain loop's batch,
and the zero that cancels filler or a NaN. An expert's gradient is a sum over all ranks' tokens by then. So each rank
applies its own factor to the gradients of its tokens before they leave, and removes it from those that come back.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dtf.errors import UsageError
from dtf.parallel import scaling


class GradientWeights:
    """Marks the tensors that go to the experts of one model, and those that come from them."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        #: The model's GradSync, which is made later.
        self.grad_sync: Any = None

    def on_input(self, rows: Tensor) -> Tensor:
        """`rows`, which are about to leave for the experts."""
        return _map_gradient(rows, self._unweighted)

    def on_output(self, rows: Tensor) -> Tensor:
        """`rows`, which have come back from the experts."""
        return _map_gradient(rows, self._weighted)

    def _factor(self) -> scaling.Factor:
        # A plain loop takes the mean over the ranks. FSDP divides by all of them, but an all-reduce only by its own.
        is_mean = self.grad_sync.driver is None and self.grad_sync.shards is None
        return scaling.total_factor() / self._ranks if is_mean else scaling.total_factor()

    def _weighted(self, gradient: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            raise UsageError('create_graph=True does not work through experts on other ranks. Use parallelism="data".')
        self.grad_sync.note_expert_backward()
        if (weight := self.grad_sync.device_weight) is not None:
            gradient = torch.where(weight != 0, gradient, 0)
        return _times(gradient, self._factor())

    def _unweighted(self, gradient: Tensor) -> Tensor:
        factor = self._factor()
        if isinstance(factor, Tensor):
            return _times(gradient, torch.where(factor != 0, 1 / factor, 0))
        return _times(gradient, 1 / factor if factor else 0.0)


def _times(gradient: Tensor, factor: scaling.Factor) -> Tensor:
    """A factor of zero clears even a NaN."""
    if isinstance(factor, Tensor):
        return torch.where(factor != 0, gradient * factor, 0)
    if factor == 1:
        return gradient
    return gradient * factor if factor else torch.zeros_like(gradient)


def _map_gradient(value: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    return _MapGradient.apply(value, change)  # type: ignore[no-any-return, no-untyped-call]


class _MapGradient(torch.autograd.Function):
    """The identity, with a function applied to its gradient."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, change: Any) -> Any:
        ctx.change = change
        return value.view_as(value)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return ctx.change(gradient), None

"""The whole gradients of a sharded pipeline stage, added up over a step's micro-batches.

FSDP can accumulate too, but without mixed precision it leaves that to autograd. A micro-batch of weight 0 could then
not be dropped, and its NaNs would reach the sum.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from dtf.comm import compat


class GradientSums:
    """A sum for each gathered parameter, in `dtype`, or with None in the parameter's own type."""

    def __init__(self, dtype: torch.dtype | None) -> None:
        self._dtype = dtype
        self._sums: dict[Tensor, Tensor] = {}
        self._is_zero: Tensor | None = None

    def __contains__(self, parameter: Tensor) -> bool:
        return parameter in self._sums

    @contextmanager
    def dropping_if_zero(self, weight: Tensor) -> Iterator[None]:
        """Around a backward pass, whose gradients count as zeros if `weight`, on the device, is 0."""
        self._is_zero = weight == 0
        try:
            yield
        finally:
            self._is_zero = None

    @torch.no_grad()
    def add(self, parameters: Sequence[nn.Parameter], *, are_experts: bool) -> None:
        """Move the parameters' gradients into their sums. Those of experts are other ranks' too, and never dropped."""
        totals, terms = [], []
        for parameter in parameters:
            gradient, parameter.grad = parameter.grad, None
            if gradient is None:
                continue
            if self._is_zero is not None and not are_experts:
                gradient.masked_fill_(self._is_zero, 0)
            if parameter in self._sums:
                totals.append(self._sums[parameter])
                terms.append(gradient)
            else:
                self._sums[parameter] = gradient.to(self._dtype or gradient.dtype)
        if totals:
            compat.add_all(totals, terms)

    def pop(self, parameter: Tensor) -> Tensor | None:
        """Remove and return the parameter's sum, if it has one."""
        return self._sums.pop(parameter, None)

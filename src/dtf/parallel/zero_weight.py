"""Dropping a micro-batch's gradients when its weight is 0, without reading that weight from the device.

A mean over no tokens is NaN, and so are its gradients, however they are scaled. They must become zeros before they
are added to anything. That is done for many parameters at once, since a kernel for each would slow the host down.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dtf.comm import compat
from dtf.parallel.ddp.buckets import DEFAULT_BUCKET_BYTES, Buckets

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class GradientFilter:
    """Accumulates the gradients of one backward pass in autograd's place. Until `finish`, every `.grad` is None."""

    def __init__(self, parameters: Sequence[nn.Parameter], buckets: Buckets | None, weight: Tensor) -> None:
        self._buckets, self._weight = buckets, weight
        self._sums: dict[Tensor, Tensor] = {}
        self._arrived: dict[Tensor, Tensor] = {}
        #: Of the arrived gradients that are freed once they have been added up.
        self._held_bytes = 0
        self._most_bytes = DEFAULT_BUCKET_BYTES if buckets is None else buckets.bucket_bytes
        self._masks: dict[torch.dtype, Tensor] = {}
        for parameter in parameters:
            self._set_aside(parameter)

    def take(self, parameter: Tensor, gradient: Tensor) -> None:
        """Take over a gradient from the parameter's hook. Gradients are added up a bucket's worth at a time."""
        if parameter in self._arrived:
            self._accumulate()
        self._arrived[parameter], parameter.grad = gradient, None
        if self._buckets is not None or parameter in self._sums:
            self._held_bytes += gradient.nbytes
        if self._held_bytes >= self._most_bytes:
            self._accumulate()

    def finish(self) -> None:
        """Add up the remaining gradients, and give each parameter its `.grad` back."""
        self._accumulate()
        for parameter, total in self._sums.items():
            parameter.grad = total

    def _set_aside(self, parameter: Tensor) -> None:
        if parameter.grad is not None:
            self._sums[parameter], parameter.grad = parameter.grad, None

    @torch.no_grad()
    def _accumulate(self) -> None:
        arrived, self._arrived, self._held_bytes = self._arrived, {}, 0
        self._zero_if_weightless(list(arrived.values()))
        to_add, to_copy = dict[Tensor, Tensor](), dict[Tensor, Tensor]()  # Each gradient, by where it goes.
        for parameter, gradient in arrived.items():
            if parameter in self._sums:
                to_add[self._sums[parameter]] = gradient
            elif self._buckets is not None and (view := self._buckets.view_for(parameter)) is not None:
                self._sums[parameter] = view
                to_copy[view] = gradient
            else:
                self._sums[parameter] = gradient
        if to_add:
            compat.add_all(list(to_add), list(to_add.values()))
        if to_copy:
            compat.copy_all(list(to_copy), list(to_copy.values()))
        if self._buckets is not None:
            for parameter in arrived:
                self._buckets.take(parameter, self._sums[parameter])
                self._set_aside(parameter)

    def _zero_if_weightless(self, gradients: list[Tensor]) -> None:
        """Torch has no `where` for a list of tensors. Multiplying their bits, as integers, by 0 or 1 does the same."""
        bits: dict[torch.dtype, list[Tensor]] = {}
        for gradient in gradients:
            real = torch.view_as_real(gradient) if gradient.is_complex() else gradient
            dtype = _INTEGERS[real.element_size()]
            bits.setdefault(dtype, []).append(real.view(dtype))
        for dtype, tensors in bits.items():
            if dtype not in self._masks:
                self._masks[dtype] = self._weight.ne(0).to(dtype)
            compat.multiply_all(tensors, self._masks[dtype])

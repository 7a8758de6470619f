"""Mixed precision: float32 outputs, and for fp16 a loss scale that scripts never see.

The loss is multiplied by the scale and each gradient is divided by it on arrival, so `.grad` is always true.
"""

import functools
import weakref
from collections.abc import Iterable
from typing import Any, ClassVar

import torch

from dtf.comm import compat
from dtf.comm.batches import map_tensors, tensors_in
from dtf.errors import UsageError
from dtf.log import get_logger

_DTYPES = {None: None, "fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_NARROW = (torch.float16, torch.bfloat16)
_ALIKE_IN_ANY_TYPE = (
    *(getattr(torch.Tensor, name).__get__ for name in ("shape", "ndim", "device")),
    *(torch.Tensor.size, torch.Tensor.dim, torch.Tensor.numel, torch.Tensor.__len__),
)
_GROWTH_STEPS = 2000


def autocast_dtype(precision: str | None, device: torch.device) -> torch.dtype | None:
    """The dtype to autocast to for a `precision=` option; None for no autocast."""
    if precision not in _DTYPES:
        raise UsageError(f'precision must be "bf16", "fp16", "fp32" or None, not {precision!r}.')
    if precision == "bf16" and device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        _warn_of_emulation(torch.cuda.get_device_name(device))
    return _DTYPES[precision]


@functools.cache
def _warn_of_emulation(device_name: str) -> None:
    get_logger().warning('%s only emulates bf16, which is slow. Use precision="fp16".', device_name)


def widen(output: torch.Tensor) -> torch.Tensor:
    """Convert a 16-bit output to float32, so that a loss outside the model is computed in full precision."""
    return output.float() if output.dtype in _NARROW else output


def widen_output(output: Any, device: torch.device) -> Any:
    """A model's output in float32. If the model has computed a loss to train on, the rest is converted only when used.

    The logits beside such a loss are seldom read, and a copy of them is the largest tensor of a step.
    """
    has_loss = any(tensor.dim() == 0 and tensor.requires_grad for tensor in tensors_in(output))
    # A CUDA graph may have overwritten them by then.
    return map_tensors(LazyFloat32.of if has_loss and not compat.uses_cuda_graphs(device) else widen, output)


class _Float32Copy:
    """A float32 copy of a tensor, made when it is first asked for."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self._narrow = tensor, tensor

    def get(self) -> torch.Tensor:
        if self.tensor is self._narrow:
            with torch.inference_mode(False), torch.enable_grad():  # One use may be a metric, and the next a loss.
                self.tensor = self._narrow.float()
        return self.tensor

    def require_unchanged(self, _: torch.Tensor) -> None:
        """An autograd.Function alone sends its gradient past the copy, and so past any change that was made to it."""
        node = self.tensor.grad_fn
        if self.tensor is not self._narrow and node is not None and node.name() != "ToCopyBackward0":
            raise UsageError(
                "An output of the model was both changed in place and given to an autograd.Function. "
                "Call .float() on it first."
            )


class LazyFloat32(torch.Tensor):
    """Stands for the float32 copy of a 16-bit tensor. The first operation on it makes that copy, and all act on it."""

    _copy: _Float32Copy

    @staticmethod
    def of(tensor: torch.Tensor) -> torch.Tensor:
        """Wrap a plain 16-bit tensor. A scalar or a tensor subclass is converted at once."""
        if tensor.dtype not in _NARROW or tensor.dim() == 0 or type(tensor) is not torch.Tensor:
            return widen(tensor)
        alias, copy = tensor.view_as(tensor), _Float32Copy(tensor)
        if alias.requires_grad:
            alias.register_hook(copy.require_unchanged)
        lazy = alias.as_subclass(LazyFloat32)
        lazy._copy = copy
        return lazy

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _ALIKE_IN_ANY_TYPE:
            return func(args[0]._copy.tensor, *args[1:], **kwargs or {})
        args, kwargs = map_tensors(lambda arg: arg._copy.get() if isinstance(arg, cls) else arg, (args, kwargs or {}))
        return func(*args, **kwargs)


class LossScale:
    """fp16's dynamic loss scale (Micikevicius et al., 2018), kept on the device.

    It halves after an overflow, and doubles after 2,000 steps without one.
    """

    live: ClassVar["weakref.WeakSet[LossScale]"] = weakref.WeakSet()

    def __init__(self, device: torch.device) -> None:
        self.value = torch.full((), 2.0**16, dtype=torch.float32, device=device)
        self._good_steps = torch.zeros((), dtype=torch.int32, device=device)
        LossScale.live.add(self)

    def update(self, overflowed: torch.Tensor) -> None:
        """Adjust the scale after a step, without reading `overflowed` from the device."""
        good_steps = torch.where(overflowed, 0, self._good_steps + 1)
        grows = good_steps >= _GROWTH_STEPS
        value = torch.where(overflowed, self.value / 2, torch.where(grows, self.value * 2, self.value))
        self.value = value.clamp(2.0**-24, 2.0**48)
        self._good_steps = torch.where(grows, 0, good_steps)

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {"value": self.value, "good_steps": self._good_steps}

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        self.value.copy_(state["value"])
        self._good_steps.copy_(state["good_steps"])


def smallest(scales: Iterable[LossScale]) -> torch.Tensor:
    """The smallest of several models' scales, for a loss that runs through all of them."""
    return torch.stack([scale.value for scale in scales]).min()

"""Checks that the ranks' copies of a model are still equal, and that no change to a sharded one is lost."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dtf.comm import compat
from dtf.comm.mesh import Axis
from dtf.comm.world import island
from dtf.errors import UsageError
from dtf.parallel.ddp import norm_trace
from dtf.parallel.state import ParallelState

Named = Sequence[tuple[str, Tensor]]

_CHECK_EVERY = 100
#: By the bytes of a value, as a share of the tensor's norm. Unlike GPUs round an optimizer's step differently.
_TOLERANCES = {8: 1e-8, 4: 1e-3}
_NARROW_TOLERANCE = 1e-2


def is_due(count: int) -> bool:
    """Whether to check after so many earlier steps or passes. A check makes the host wait for the device."""
    return (count < 2 or count % _CHECK_EVERY == 0) and island().device.type != "meta"


def require_equal(named: Named, buffers: Named, parallel_state: ParallelState) -> None:
    """Raise if a parameter or buffer differs between ranks that should hold the same. All ranks call it together."""
    uncut = [(name, parameter) for name, parameter in named if id(parameter) not in parallel_state.cuts]
    dense = [(name, parameter) for name, parameter in named if not parallel_state.is_expert(id(parameter))]
    checks = [(dense, parallel_state.copies), ([*uncut, *buffers], parallel_state.tensor_ranks)]
    if parallel_state.experts is not None:
        experts = [(name, parameter) for name, parameter in named if parallel_state.is_expert(id(parameter))]
        checks.append((experts, parallel_state.experts.copies))
    for parameters, axis in checks:
        if island().device.type != "meta" and (name := first_unequal(parameters, axis)):
            raise UsageError(
                f"{name} differs between the ranks' copies of the model. Something changes it by one rank's own "
                "samples or random numbers: a layer in its forward pass, or the script. Make that change alike on "
                "all ranks, with dtf.all_reduce. A layer that sets itself up from data must do so before wrapping."
            )


def first_unequal(named: Named, axis: Axis) -> str | None:
    """The name of a tensor that differs between the ranks of `axis`. All of them call this together."""
    named = [(name, tensor) for name, tensor in named if _is_checked(tensor)]
    if axis.size == 1 or not named:
        return None
    mine = checksums([tensor for _, tensor in named])
    extremes = torch.stack([mine, -mine])
    dist.all_reduce(extremes, dist.ReduceOp.MAX, axis.group)
    for (name, tensor), largest, negated_least in zip(named, *extremes.tolist(), strict=True):
        allowed = largest[1] * _TOLERANCES.get(_as_real(tensor).element_size(), _NARROW_TOLERANCE)
        if any(high + low > allowed for high, low in zip(largest, negated_least, strict=True)):
            return str(name)
    return None


def checksums(tensors: Sequence[Tensor]) -> Tensor:
    """The sum and the norm of this rank's part of each tensor, on the device."""
    values = [_as_real(compat.local(tensor).detach()) for tensor in tensors]
    dtype = torch.float64 if any(value.dtype == torch.float64 for value in values) else torch.float32
    rows = []
    for value in values:
        value = value if value.is_floating_point() else value.to(dtype)
        row = torch.stack([value.sum(dtype=dtype), torch.linalg.vector_norm(value, dtype=dtype)])
        rows.append(row.to(island().device))
    return torch.stack(rows).nan_to_num()


class ForwardChanges:
    """Refuses a sharded module that changes its parameters in its forward pass: it changes only a gathered copy."""

    def __init__(self, unit: nn.Module, root: nn.Module, group: Any) -> None:
        self._root, self._group, self._passes = root, group, 0
        self._before: Tensor | None = None
        unit.register_forward_pre_hook(self._remember)
        unit.register_forward_hook(self._compare, prepend=True)

    def _gathered(self) -> list[Tensor]:
        return [whole for _, whole in compat.fsdp_pairs(self._group) if _is_checked(whole)]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _remember(self, *_: Any) -> None:
        self._before = None
        if norm_trace.current is not None:
            norm_trace.add_norms("received", "a block's gathered weights", self._gathered())
        if torch.is_grad_enabled() and not compat.in_backward():
            self._before = checksums(wholes) if is_due(self._passes) and (wholes := self._gathered()) else None
            self._passes += 1

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _compare(self, *_: Any) -> None:
        if self._before is None:
            return
        wholes = self._gathered()
        for whole, before, after in zip(wholes, self._before.tolist(), checksums(wholes).tolist(), strict=True):
            if before != after:
                name = next((name for name, live in self._root.named_parameters() if live is whole), "a parameter")
                raise UsageError(
                    f"The model changes {name} in its forward pass, which a sharded model cannot keep. "
                    'Make that change after optimizer.step(), or use "data".'
                )


def _is_checked(tensor: Tensor) -> bool:
    """Weights of one byte are quantised and frozen, and lack most operations."""
    return tensor.element_size() > 1 and tensor.layout == torch.strided


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor

"""Finds NaN and infinities in the models and optimizers that this rank holds."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from dtf.checkpoint.format.finite import INFINITY, MINUS_INFINITY, NAN, NonFinite
from dtf.checkpoint.torch import names
from dtf.comm import compat
from dtf.comm.batches import tensors_in


@torch.no_grad()
def scan(modules: Mapping[str, nn.Module], optimizers: list[torch.optim.Optimizer]) -> NonFinite:
    """The parameters and buffers that are not finite on this rank.

    An optimizer's state counts under its parameter's name, since it may be a copy of that parameter.
    """
    state = {f"{label}.{key}": value for label in modules for key, value in names.module_state(modules[label]).items()}
    buffers = {name for name, value in state.items() if not isinstance(value, nn.Parameter)}
    in_modules = set(map(id, state.values()))
    for number, optimizer in enumerate(optimizers):  # Such as float32 master weights.
        parameters = enumerate(names.parameters_of(optimizer))
        state |= {f"optimizer[{number}].params[{place}]": p for place, p in parameters if id(p) not in in_modules}
    held: list[tuple[str, torch.Tensor]] = []
    for name, value in state.items():
        states = [optimizer.state.get(value) for optimizer in optimizers if name not in buffers]
        # A single number in an optimizer's state may be a record, such as the best loss so far.
        tensors = [*tensors_in(value), *(tensor for tensor in tensors_in(states) if tensor.dim())]
        parts = (compat.local(tensor.detach()) for tensor in tensors if not nn.parameter.is_lazy(tensor))
        held += [(name, part) for part in parts if _can_diverge(part)]
    found: defaultdict[str, set[str]] = defaultdict(set)
    for name, tensor in _with_bad_sums(held):
        values = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
        holds = {NAN: values.isnan().any(), INFINITY: values.isposinf().any()}
        if name not in buffers:  # In a buffer, minus infinity is a mask, which may be made at any time.
            holds[MINUS_INFINITY] = values.isneginf().any()
        found[name] |= {kind for kind in holds if holds[kind]}
    return {name: sorted(kinds) for name, kinds in found.items() if kinds}


def _can_diverge(tensor: Any) -> bool:
    """Whether to scan a tensor. Quantised tensors are not trained, and torch cannot add them up."""
    is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_meta
    return is_plain and (tensor.is_floating_point() or tensor.is_complex()) and tensor.itemsize > 1


def _with_bad_sums(held: list[tuple[str, torch.Tensor]]) -> list[tuple[str, torch.Tensor]]:
    """The tensors whose sum is not finite.

    A sum takes one pass and no memory, and the host waits only once for each device.
    """
    groups = defaultdict(list)
    for name, tensor in held:
        groups[tensor.device, tensor.dtype].append((name, tensor))
    suspects = []
    for group in groups.values():
        sums = torch.stack([tensor.sum() for _, tensor in group]).cpu()
        suspects += [entry for entry, is_finite in zip(group, sums.isfinite().tolist(), strict=True) if not is_finite]
    return suspects

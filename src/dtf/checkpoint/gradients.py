"""Gradients that a checkpoint finds in place, as those of a script that accumulates over several steps."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from dtf.checkpoint import names, pieces
from dtf.link import control


def collect(models: Sequence[nn.Module], skipped: set[int]) -> dict[str, torch.Tensor]:
    """On all ranks together: the gradients by parameter name, apart from the parameters whose ids are `skipped`."""
    gradients = {}
    for number, model in enumerate(models):
        module = names.unwrap(model)
        parameters = {f"{number}/{names.plain(name)}": parameter for name, parameter in module.named_parameters()}
        held = {
            name: parameter.grad.detach()
            for name, parameter in parameters.items()
            if parameter.grad is not None and parameter.grad.layout == torch.strided and id(parameter) not in skipped
        }
        replica = vars(module).get("_dtf_replica")
        if replica is not None and replica.buckets is not None:
            held = _averaged(held, parameters, replica)
        for name, gradient in held.items():
            piece = pieces.piece_of(parameters[name])
            gradients[name] = pieces.mark(gradient, piece) if piece else gradient
    return gradients


def load(parameters: Mapping[str, torch.Tensor | None], stored: Mapping[str, torch.Tensor]) -> None:
    """`parameters` has None for those of other pipeline stages."""
    for name, parameter in parameters.items():
        if parameter is not None:
            parameter.grad = names.filled_like(parameter, stored[name], parameter.dtype) if name in stored else None


def _averaged(
    held: dict[str, torch.Tensor], parameters: Mapping[str, torch.Tensor], replica: Any
) -> dict[str, torch.Tensor]:
    """Under `no_sync()` and under sparse updates each rank has gradients of its own, of which the mean counts."""
    is_own = replica.reducer.is_sparse or any(id(parameters[name]) in replica.touched for name in held)
    if not control.current().meet("a checkpoint", is_own and bool(held), any):
        return held
    everywhere = control.current().meet("a checkpoint", list(held), lambda sent: sorted(set().union(*sent)))
    means, peers = {}, replica.parts.peers
    for name in filter(parameters.__contains__, everywhere):
        means[name] = (held[name] if name in held else torch.zeros_like(parameters[name])).contiguous() / peers.size
        dist.all_reduce(means[name], group=peers.group)
    return means

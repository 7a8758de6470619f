"""Gradients that a checkpoint finds in place, as those of a script that accumulates over several steps."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from dtf.checkpoint.torch import names, pieces
from dtf.comm import compat
from dtf.rpc import control


def collect(models: Sequence[nn.Module], skipped: set[int]) -> dict[str, Any]:
    """On all ranks together: a checkpoint's entries for the gradients, less the parameters whose ids are `skipped`.

    Those that `zero_grad(set_to_none=False)` has left are only named.
    """
    gradients = {}
    for number, model in enumerate(models):
        module = names.unwrap(model)
        parameters = names.named_parameters(module, number)
        held = {
            name: parameter.grad.detach()
            for name, parameter in parameters.items()
            if parameter.grad is not None and parameter.grad.layout == torch.strided and id(parameter) not in skipped
        }
        grad_sync = names.grad_sync_of(module)
        if grad_sync is not None:
            held = _averaged(held, parameters, grad_sync)
        for name, gradient in held.items():
            piece = pieces.piece_of(parameters[name])
            gradients[name] = pieces.mark(gradient, piece) if piece else gradient
    are_zero = {name: not compat.local(gradient).any() for name, gradient in gradients.items()}
    zeros = control.current().gather_and_broadcast("a checkpoint", are_zero, _zero_everywhere)
    return {"gradients": {name: gradients[name] for name in gradients if name not in zeros}, "zero_gradients": [*zeros]}


def load(parameters: Mapping[str, torch.Tensor | None], shared: Mapping[str, Any]) -> None:
    """Set each parameter's gradient as stored. `parameters` has None for those of other pipeline stages."""
    stored, zeros = shared["gradients"], set(shared.get("zero_gradients", ()))
    for name, parameter in parameters.items():
        if parameter is not None and name in stored:
            parameter.grad = names.filled_like(parameter, stored[name], parameter.dtype)
        elif parameter is not None:
            parameter.grad = torch.zeros_like(parameter) if name in zeros else None


def _zero_everywhere(sent: list[dict[str, bool]]) -> dict[str, bool]:
    filled = {name for own in sent for name, is_zero in own.items() if not is_zero}
    return {name: True for own in sent for name in own if name not in filled}


def _averaged(
    held: dict[str, torch.Tensor], parameters: Mapping[str, torch.Tensor], grad_sync: Any
) -> dict[str, torch.Tensor]:
    """The gradients to save.

    Under `no_sync()` and under sparse updates each rank has gradients of its own, of which the mean counts.
    """
    is_own = grad_sync.reducer.is_sparse or any(id(parameters[name]) in grad_sync.touched for name in held)
    job = control.current()
    # A sharded model has no buckets, and neither has a pipeline's stage that trains nothing.
    if not job.gather_and_broadcast("a checkpoint", grad_sync.buckets is not None and is_own and bool(held), any):
        return held
    everywhere = job.gather_and_broadcast("a checkpoint", list(held), lambda sent: sorted(set().union(*sent)))
    means, state = {}, grad_sync.parallel_state
    for name in filter(parameters.__contains__, everywhere):
        peers = state.experts.copies if state.is_expert(id(parameters[name])) else state.peers
        means[name] = (held[name] if name in held else torch.zeros_like(parameters[name])).contiguous() / peers.size
        if peers.size > 1:
            dist.all_reduce(means[name], group=peers.group)
    return means

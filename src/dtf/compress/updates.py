"""An optimizer's step under sparse updates.

Each worker steps on its own gradient with momentum off, and adds the change to its remainder. It sends the largest
values of that, and every rank applies the same mean of what was sent to the weights from before the step. This goes a
bucket at a time, so that it needs no copy of the model, and one bucket travels while the next is stepped.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from dtf.comm import compat
from dtf.compress.async_ops import AsyncOpScheduler, all_gather, run
from dtf.compress.builtin import Sparse
from dtf.compress.codec_state import Slot
from dtf.compress.formats import CHUNK
from dtf.compress.reducer import Reducer
from dtf.errors import UsageError

NOT_ATTACHED = "Sparse updates are sent by optimizer.step(). Call model.attach(optimizer) first, for each optimizer."
#: The entries of an optimizer's state that differ between workers and outlast a step.
OWN_STATE = ("exp_avg_sq", "max_exp_avg_sq")


def require_supported(optimizer: Optimizer) -> None:
    """Raise unless sparse updates can turn this optimizer's momentum off."""
    if type(optimizer) not in (Adam, AdamW, SGD):
        raise UsageError(
            f"Sparse updates work with torch.optim's Adam, AdamW and SGD, whose momentum dtf can turn off, not with "
            f'{type(optimizer).__name__}. Use one of those, or gradient_compression="int8".'
        )
    for group in optimizer.param_groups:
        if group.get("differentiable") or any(p.is_complex() for p in group["params"]):
            raise UsageError('Sparse updates take neither complex weights nor differentiable=True. Use "int8".')
        if group.get("momentum", 0) >= 1:
            raise UsageError(f"Sparse updates need SGD's momentum to be under 1, not {group['momentum']}.")


def step(
    optimizer: Optimizer, reducer: Reducer, named: Sequence[tuple[str, Tensor]], bucket_bytes: int, closure: Any = None
) -> Any:
    """Take a sparse step in place of `optimizer.step(closure)`. `named` are the model's parameters."""

    def update() -> None:
        own = {id(p) for p in parameters_of(optimizer) if p.requires_grad or p.grad is not None}
        trained = [(name, parameter) for name, parameter in named if id(parameter) in own]
        if len(trained) < len(own):
            raise UsageError("The optimizer has a parameter that sparse updates cannot reach. Put it in the model.")
        scheduler = AsyncOpScheduler(in_background=False)
        # Halves, as two buckets' weights and one's changes are held at once.
        for bucket in _buckets(trained, max(CHUNK, bucket_bytes // 8)):
            scheduler.add(_collectives(optimizer, reducer, bucket))
        scheduler.finish()

    return _as_step(optimizer, closure, update)


def scale_for(codec: Sparse, optimizer: Optimizer) -> float:
    """The factor on the optimizer's changes that makes up for the remainder's decay."""
    # SGD's steps grow with the gradient, so longer ones can diverge.
    return codec.scale or (1 if isinstance(optimizer, SGD) else 2)


def step_without_momentum(optimizer: Optimizer, closure: Any = None) -> Any:
    """In place of `optimizer.step(closure)`, on an island that sends the change in a round."""
    return _as_step(optimizer, closure, lambda: _local_step(optimizer, set(map(id, parameters_of(optimizer)))))


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """The parameters of all of the optimizer's groups."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _as_step(optimizer: Optimizer, closure: Any, update: Callable[[], None]) -> Any:
    """Do as `optimizer.step(closure)` does, hooks included, but change the weights by `update`."""

    def body(*_: Any) -> Any:
        with torch.enable_grad():
            loss = closure() if closure is not None else None
        update()
        return loss

    return compat.as_step_of(optimizer, body)


def _buckets(named: Sequence[tuple[str, Tensor]], values: int) -> list[list[tuple[str, Tensor]]]:
    buckets: list[list[tuple[str, Tensor]]] = []
    room = 0
    for name, parameter in named:
        if room <= 0:
            buckets.append([])
            room = values
        buckets[-1].append((name, parameter))
        room -= compat.local(parameter).numel()
    return buckets


def _collectives(optimizer: Optimizer, reducer: Reducer, bucket: list[tuple[str, Tensor]]) -> Iterator[Any]:
    codec, tiers = reducer.codec, reducer.tiers
    assert isinstance(codec, Sparse) and tiers is not None
    weights = [compat.local(parameter).detach() for _, parameter in bucket]
    before, views = _copied(weights)
    payloads = codec.new_payloads(tiers.workers, len(before), before.device)
    if not len(before):  # Shards can be empty.
        return
    if tiers.between is not None:
        _local_step(optimizer, {id(parameter) for _, parameter in bucket})
        slots = tuple(Slot(name, tuple(compat.local(p).shape), compat.local(p).numel()) for name, p in bucket)
        scale = scale_for(codec, optimizer) * tiers.inside.size / reducer.peers.size
        remainder = reducer.memory.flat_residual(slots, before.device)
        codec.compress(_copied(weights)[0].sub_(before), remainder, payloads[tiers.between.rank], scale)
    yield tiers.between and all_gather(payloads, tiers.between)
    if tiers.inside.size > 1:
        run([dist.broadcast(payloads, tiers.inside.ranks[0], tiers.inside.group, async_op=True)])
    codec.apply(payloads, before)
    compat.copy_all(weights, views)


def _copied(tensors: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """End to end, in float32 at least, and a view for each."""
    dtype = torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32
    lengths = [tensor.numel() for tensor in tensors]
    flat = tensors[0].new_empty(sum(lengths), dtype=dtype)
    views = [part.view(tensor.shape) for part, tensor in zip(flat.split(lengths), tensors, strict=True)]
    compat.copy_all(views, tensors)
    return flat, views


def _local_step(optimizer: Optimizer, wanted: set[int]) -> None:
    """Step those with the `wanted` ids. The script's own groups stay as they are, for its scheduler and checkpoint."""
    groups = optimizer.param_groups
    optimizer.param_groups = [
        {**group, **_momentum_off(group), "params": [p for p in group["params"] if id(p) in wanted]} for group in groups
    ]
    try:
        compat.step_without_hooks(optimizer)
    finally:
        optimizer.param_groups = groups


def _momentum_off(group: dict[str, Any]) -> dict[str, Any]:
    """The remainder acts as momentum already, and the optimizer's own on top of it harms the loss."""
    if "betas" in group:
        return {"betas": (group["betas"][0] * 0, group["betas"][1])}
    # Momentum also lengthens SGD's steps.
    length = (1 - group["dampening"]) / (1 - group["momentum"]) if group["momentum"] else 1
    return {"momentum": 0, "nesterov": False, "lr": group["lr"] * length}

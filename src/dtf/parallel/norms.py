"""The norm of gradients that are spread over the ranks."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dtf.comm import compat
from dtf.comm.group import of_island
from dtf.comm.world import island


def total_norm(
    parameters: Iterable[Tensor], replicas: Sequence[Any], norm_type: float = 2.0, factor: float | Tensor = 1.0
) -> Tensor:
    """The norm of the gradients, with this rank's taken times `factor`.

    With a split model or sparse updates among `replicas`, all ranks call this together.
    Under sparse updates each copy of the model has its own gradient, and this is the mean of their norms' powers.
    """
    having = [(parameter, parameter.grad) for parameter in parameters if parameter.grad is not None]
    apart = [replica for replica in replicas if replica.reducer.is_sparse]
    if not apart and not any(replica.parts.is_split for replica in replicas):
        return _times(nn.utils.get_total_norm([gradient for _, gradient in having], norm_type), factor)
    world = island()
    skipped = {key for replica in replicas for key in replica.parts.duplicates}
    for replica in replicas:
        skipped.update(map(id, replica.parameters) if world.rank and not replica.parts.is_split else ())
    counted = [compat.local(gradient) for parameter, gradient in having if apart or id(parameter) not in skipped]
    if counted := [gradient for gradient in counted if gradient.numel()]:
        norm = _times(nn.utils.get_total_norm(counted, norm_type).to(world.device, replicas[0].parts.dtype), factor)
    else:  # Torch's own zero is on the CPU, and the host would wait for its copy.
        norm = torch.zeros((), dtype=replicas[0].parts.dtype, device=world.device)
    if norm_type == math.inf:
        largest = norm.nan_to_num(math.inf, math.inf)  # A maximum can drop a NaN.
        dist.all_reduce(largest, dist.ReduceOp.MAX, of_island())
        return largest
    power = norm**norm_type / (apart[0].reducer.peers.size if apart else 1)
    dist.all_reduce(power, group=of_island())
    return power ** (1 / norm_type)


def clip(replicas: Sequence[Any], max_norm: float, norm_type: float = 2.0, factor: float | Tensor = 1.0) -> Tensor:
    """Multiply the models' gradients by `factor` and clip them by their one norm, in one pass. Returns that norm."""
    parameters = [parameter for replica in replicas for parameter in replica.parameters]
    norm = total_norm(parameters, replicas, norm_type, factor)
    scale(parameters, _times((max_norm / (norm + 1e-6)).clamp(max=1.0), factor))
    for replica in replicas:
        replica.note_gradient()
    return norm


def scale(parameters: Iterable[Tensor], factor: float | Tensor) -> None:
    if _is_one(factor):
        return
    by_device: dict[torch.device, list[Tensor]] = {}
    for gradient in (compat.local(parameter.grad) for parameter in parameters if parameter.grad is not None):
        by_device.setdefault(gradient.device, []).append(gradient)
    for device, gradients in by_device.items():
        compat.multiply_all(gradients, factor.to(device) if isinstance(factor, Tensor) else factor)


def _times(value: Tensor, factor: float | Tensor) -> Tensor:
    return value if _is_one(factor) else value * factor


def _is_one(factor: float | Tensor) -> bool:
    return not isinstance(factor, Tensor) and factor == 1

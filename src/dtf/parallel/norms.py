"""The norm of gradients that are spread over the ranks, and clipping by it: dtf's, torch's or a script's own."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dtf.comm import compat
from dtf.comm.group import of_island
from dtf.comm.world import island
from dtf.errors import UsageError

_SAMPLED_VALUES = 64


def total_norm(
    parameters: Iterable[Tensor], grad_syncs: Sequence[Any], norm_type: float = 2.0, factor: float | Tensor = 1.0
) -> Tensor:
    """The norm of the gradients, with this rank's taken times `factor`.

    With a split model or sparse updates among `grad_syncs`, all ranks call this together.
    Under sparse updates each copy of the model has its own gradient, and this is the mean of their norms' powers.
    """
    having = [(parameter, parameter.grad) for parameter in parameters if parameter.grad is not None]
    apart = [grad_sync for grad_sync in grad_syncs if grad_sync.reducer.is_sparse]
    if not apart and not any(grad_sync.parallel_state.is_split for grad_sync in grad_syncs):
        return _times(nn.utils.get_total_norm([gradient for _, gradient in having], norm_type), factor)
    world = island()
    skipped = {key for grad_sync in grad_syncs for key in grad_sync.parallel_state.duplicates}
    for grad_sync in grad_syncs:
        skipped.update(map(id, grad_sync.parameters) if world.rank and not grad_sync.parallel_state.is_split else ())
    counted = [compat.local(gradient) for parameter, gradient in having if apart or id(parameter) not in skipped]
    dtype = grad_syncs[0].parallel_state.dtype
    if counted := [gradient for gradient in counted if gradient.numel()]:
        norm = _times(nn.utils.get_total_norm(counted, norm_type).to(world.device, dtype), factor)
    else:  # Torch's own zero is on the CPU, and the host would wait for its copy.
        norm = torch.zeros((), dtype=dtype, device=world.device)
    if norm_type == math.inf:
        largest = norm.nan_to_num(math.inf, math.inf)  # A maximum can drop a NaN.
        dist.all_reduce(largest, dist.ReduceOp.MAX, of_island())
        return largest
    power = norm**norm_type / (apart[0].reducer.peers.size if apart else 1)
    dist.all_reduce(power, group=of_island())
    return power ** (1 / norm_type)


def clip(grad_syncs: Sequence[Any], max_norm: float, norm_type: float = 2.0, factor: float | Tensor = 1.0) -> Tensor:
    """Multiply the models' gradients by `factor` and clip them by their one norm, in one pass. Returns that norm."""
    parameters = [parameter for grad_sync in grad_syncs for parameter in grad_sync.parameters]
    norm = total_norm(parameters, grad_syncs, norm_type, factor)
    scale(parameters, _times((max_norm / (norm + 1e-6)).clamp(max=1.0), factor))
    for grad_sync in grad_syncs:
        grad_sync.note_gradient()
    return norm


def scale(parameters: Iterable[Tensor], factor: float | Tensor) -> None:
    """Multiply the parameters' gradients by `factor`, in place."""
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


def total_norm_of_parts(
    grad_syncs: Iterable[Any], original: Callable[..., Tensor], gradients: Any, norm_type: float = 2.0, *more: Any
) -> Tensor:
    """The whole model's gradient norm, in place of `original`, the norm in torch's `clip_grad_norm_`."""
    grad_syncs = list(grad_syncs)
    if not any(grad_sync.hand_scaling.is_needed for grad_sync in grad_syncs):  # As under data and sharded.
        return original(gradients, norm_type, *more)
    given = set(map(id, gradients))
    held = {grad_sync: [p for p in grad_sync.parameters if id(p.grad) in given] for grad_sync in grad_syncs}
    # A stage may have none of the gradients that the script clips, and must take part all the same.
    owners = [grad_sync for grad_sync, some in held.items() if some or (not given and grad_sync.parallel_state.stages)]
    if not any(grad_sync.hand_scaling.is_needed for grad_sync in owners):
        return original(gradients, norm_type, *more)
    norm = total_norm([parameter for some in held.values() for parameter in some], owners, float(norm_type))
    return original([norm], norm_type, *more)  # It raises if the script asks that of a norm that is not finite.


class HandScaling:
    """Notices a script that multiplies all gradients by one factor, as it does to clip them by a norm of its own."""

    def __init__(self, *, is_needed: bool) -> None:
        self.is_needed = is_needed
        #: A few values of the first and the last gradient, as dtf left them, each with its parameter and version.
        self._samples: list[tuple[Tensor, int, Tensor]] = []
        self._factor: float | None = 1.0

    def remember(self, parameters: Sequence[Tensor]) -> None:
        """After a reduction: copy a few gradient values, for `measure` to compare with."""
        having = [p for p in parameters if p.grad is not None] if self.is_needed else []
        self._samples = [(p, compat.version(_local(p)), _sample(p).clone()) for p in having[:1] + having[-1:]]

    def measure(self) -> None:
        """Before the optimizer's step: find the factor. This waits for the device only if gradients have changed."""
        samples, self._samples = [sample for sample in self._samples if sample[0].grad is not None], []
        if all(compat.version(_local(parameter)) == version for parameter, version, _ in samples):
            return
        before = torch.cat([values for _, _, values in samples]).double()
        after = torch.cat([_sample(parameter) for parameter, _, _ in samples]).double()
        factor = before.dot(after) / before.dot(before)
        is_scaled = (after - factor * before).norm() <= 1e-2 * after.norm()
        self._factor = float(factor) if is_scaled else None

    def take_factor(self) -> float | None:
        """Return and reset the last step's factor; None if the gradients were changed in another way."""
        factor, self._factor = self._factor, 1.0
        return factor


def require_same_factors(factors: Sequence[list[float | None]]) -> None:
    """Raise if the ranks scaled a model's gradients differently. `factors` is by rank, then by model."""
    for of_model in zip(*factors, strict=False):
        if None not in of_model and max(of_model) - min(of_model) > 1e-2 * max(of_model):
            raise UsageError(
                "In the last step the ranks multiplied their gradients by different factors, as clipping by the norm "
                "of one rank's part does. Clip with Run(clip_norm=...) or with clip_grad_norm_, the model's or torch's."
            )


def _local(parameter: Any) -> Tensor:
    return compat.local(parameter.grad)


def _sample(parameter: Tensor) -> Tensor:
    return _local(parameter).detach().flatten()[:_SAMPLED_VALUES].real

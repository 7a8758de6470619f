"""A script's own clipping under tensor and pipeline parallelism, where a rank's gradients are a part of the whole."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from dtf.comm import compat
from dtf.errors import UsageError
from dtf.parallel import norms

_SAMPLED_VALUES = 64


def total_norm_of_parts(
    replicas: Iterable[Any], original: Callable[..., Tensor], gradients: Any, norm_type: float = 2.0, *more: Any
) -> Tensor:
    """In place of the norm in torch's `clip_grad_norm_`, which is `original`."""
    replicas = list(replicas)
    if not any(replica.hand_scaling.is_needed for replica in replicas):  # As under data and sharded.
        return original(gradients, norm_type, *more)
    given = set(map(id, gradients))
    held = {replica: [p for p in replica.parameters if id(p.grad) in given] for replica in replicas}
    # A stage may have none of the gradients that the script clips, and must take part all the same.
    owners = [replica for replica, some in held.items() if some or (not given and replica.parts.stages)]
    if not any(replica.hand_scaling.is_needed for replica in owners):
        return original(gradients, norm_type, *more)
    norm = norms.total_norm([parameter for some in held.values() for parameter in some], owners, float(norm_type))
    return original([norm], norm_type, *more)  # It raises if the script asks that of a norm that is not finite.


class HandScaling:
    """Notices a script that multiplies all gradients by one factor, as it does to clip them by a norm of its own."""

    def __init__(self, *, is_needed: bool) -> None:
        self.is_needed = is_needed
        #: A few values of the first and the last gradient, as dtf left them, each with its parameter and version.
        self._samples: list[tuple[Tensor, int, Tensor]] = []
        self._factor: float | None = 1.0

    def remember(self, parameters: Sequence[Tensor]) -> None:
        having = [p for p in parameters if p.grad is not None] if self.is_needed else []
        self._samples = [(p, compat.version(_local(p)), _sample(p).clone()) for p in having[:1] + having[-1:]]

    def measure(self) -> None:
        """Before the optimizer's step. It waits for the device only if the script has changed the gradients."""
        samples, self._samples = [sample for sample in self._samples if sample[0].grad is not None], []
        if all(compat.version(_local(parameter)) == version for parameter, version, _ in samples):
            return
        before = torch.cat([values for _, _, values in samples]).double()
        after = torch.cat([_sample(parameter) for parameter, _, _ in samples]).double()
        factor = before.dot(after) / before.dot(before)
        is_scaled = (after - factor * before).norm() <= 1e-2 * after.norm()
        self._factor = float(factor) if is_scaled else None

    def take_factor(self) -> float | None:
        """Of the last step; None if the gradients were changed in another way."""
        factor, self._factor = self._factor, 1.0
        return factor


def require_same_factors(factors: Sequence[list[float | None]]) -> None:
    """`factors` has each rank's, for each model."""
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

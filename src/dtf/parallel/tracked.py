"""A model's outputs in a plain loop. Results of them keep their class, so dtf sees the loss's `backward()`."""

from typing import Any

import torch

from dtf.comm.collectives import all_reduce
from dtf.comm.islands import whole_job
from dtf.parallel import loss_weight, scaling
from dtf.parallel.precision import LossScale, smallest
from dtf.parallel.replica import Replica
from dtf.parallel.scaling import BatchWeight, gradients_times


class TrackedTensor(torch.Tensor):
    """Its `backward()` checks the loss, and weighs a mean over tokens by this rank's share of the tokens."""

    @classmethod
    def mark(cls, output: torch.Tensor) -> torch.Tensor:
        return output.as_subclass(cls) if output.requires_grad and type(output) is torch.Tensor else output

    @staticmethod
    def unmark(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.as_subclass(torch.Tensor) if isinstance(tensor, TrackedTensor) else tensor

    def backward(self, *args: Any, **kwargs: Any) -> None:
        self._weighted().backward(*args, **kwargs)

    def _weighted(self) -> torch.Tensor:
        loss = TrackedTensor.unmark(self)
        for replica in Replica.live:
            replica.parts.check_loss(loss)
        return loss if scaling.batch_weight is None else _weighted_by_labels(loss, scaling.batch_weight)

    def __format__(self, spec: str) -> str:
        return format(self.detach(), spec)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        return cls.unmark(result) if isinstance(result, cls) and not result.requires_grad else result


class ScaledTensor(TrackedTensor):
    """An fp16 model's output. Its `backward()` also scales the loss.

    Scaling the whole loss, rather than the gradient that enters the model, keeps the loss's other terms right.
    """

    def backward(self, *args: Any, **kwargs: Any) -> None:
        loss, scale = self._weighted(), smallest(LossScale.live)
        with gradients_times(1 / scale), scaling.outside_models_too(loss):
            (loss * scale).backward(*args, **kwargs)


def _weighted_by_labels(loss: torch.Tensor, batch: BatchWeight) -> torch.Tensor:
    """`loss` as it is, unless it is the same multiple of a mean over labels on every rank."""
    count = loss_weight.count_of(loss, 0)
    if count is not None and count.value is None and batch.has_ignored_labels:
        loss_weight.refuse_hidden_count("Compute the loss outside the model, or use dtf.Run with weight=")
    coefficient = None if count is None or count.value is None else count.coefficient
    is_agreed = whole_job().meet("the start of backward()", coefficient, lambda sent: len(set(sent)) == 1)
    if not is_agreed or count is None or count.value is None:
        return loss
    labels = count.value.to(loss.device, torch.promote_types(loss.dtype, torch.float32))
    mean = all_reduce(labels if batch.factor else torch.zeros_like(labels), "mean")
    return loss * (labels / mean / batch.factor).nan_to_num(0.0) if batch.factor else loss

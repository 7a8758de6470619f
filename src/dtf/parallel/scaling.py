"""Factors by which every model's gradients are multiplied as they arrive: a batch's weight, and fp16's loss scale.

One backward pass can run through several models, so these belong to the process.
"""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from dtf.comm.batches import tensors_in
from dtf.parallel.graph import edges_behind, leaves_of

Factor = float | torch.Tensor


@dataclass
class BatchWeight:
    """What is known of this rank's part of a batch from `model.shard`."""

    samples: int
    #: Its samples, over the mean of all ranks'.
    factor: float
    has_ignored_labels: bool
    #: The same by labels, if its loss has been weighted by those.
    label_factor: torch.Tensor | None = None
    #: For each backward pass that it has had, whether that reduced the gradients.
    passes: list[bool] = field(default_factory=list)


#: Every model's GradSync; `GradSync.live` is this set. They get scaling hooks only once there is a factor, which most
#: runs never have.
models: "weakref.WeakSet[Any]" = weakref.WeakSet()
#: Of the batch that the next backward pass is for, if `model.shard` gave it.
batch_weight: BatchWeight | None = None
#: Of each running loader's batch, the newest last: evaluation can come between a batch and its loss.
_loaders: dict[int, BatchWeight] = {}
#: By the tensors of the batches that are still in use.
_batches: Any = WeakIdKeyDictionary()
_factor: Factor | None = None


def note_batch(loader: Any, batch: Any, weight: BatchWeight | None) -> None:
    """Record that `loader` has yielded `batch`, or with no `weight` that it has ended."""
    _loaders.pop(id(loader), None)
    if weight is not None:
        _loaders[id(loader)] = weight
    for tensor in tensors_in(batch):
        _batches[tensor] = weight
    use_newest_batch()


def use_newest_batch() -> None:
    """Weight the next backward pass by the batch that a loader yielded last."""
    _use(next(reversed(_loaders.values()), None))


def use_batch_of(inputs: Any) -> None:
    """Weight the next backward pass by the batch that `inputs` are from. A script may have fetched others since."""
    if weight := next(filter(None, map(_batches.get, tensors_in(inputs) if _batches else ())), None):
        _use(weight)


@contextmanager
def gradients_times(factor: Factor) -> Iterator[None]:
    """Multiply the gradients that arrive inside the block by `factor`. A factor of zero clears even a NaN."""
    global _factor
    before, _factor = _factor, factor if _factor is None else factor * _factor
    _start()
    try:
        yield
    finally:
        _factor = before


@contextmanager
def outside_models_too(losses: list[torch.Tensor]) -> Iterator[None]:
    """Around the backward pass of scaled `losses`: also unscale the gradients of tensors that are in no model."""
    with ExitStack() as stack:
        for leaf in leaves_of(edges_behind(losses)):
            if not any(model.has_hooks_on(leaf) for model in models):
                stack.enter_context(leaf.register_hook(scale_gradient))
        yield


def total_factor() -> Factor:
    """The product of the batch's weight and the factors of all open `gradients_times` blocks."""
    of_batch = 1.0 if batch_weight is None else batch_weight.factor
    if _factor is None:
        return of_batch
    return _factor if of_batch == 1 else _factor * of_batch


def has_loss_scale() -> bool:
    """Whether a loss scale applies. Valid only in a plain loop, whose other factors are Python numbers."""
    return isinstance(_factor, torch.Tensor)


def scale_gradient(gradient: torch.Tensor | None) -> torch.Tensor | None:
    """A parameter's hook that multiplies its gradient by `total_factor()`."""
    factor = total_factor()
    if gradient is None or (isinstance(factor, float) and factor == 1):
        return None
    if isinstance(factor, torch.Tensor):
        scaled = torch.where(factor != 0, gradient * factor, 0)
    else:
        scaled = gradient * factor if factor else torch.zeros_like(gradient)
    # A backward pass through this gradient comes by here again, and the factor must count only once.
    return scaled.detach() + (gradient - gradient.detach()) if gradient.requires_grad else scaled


def _use(weight: BatchWeight | None) -> None:
    global batch_weight
    batch_weight = weight
    if weight is not None and weight.factor != 1:
        _start()


def _start() -> None:
    for model in models:
        model.start_scaling()

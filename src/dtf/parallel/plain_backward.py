"""`loss.backward()` in a plain loop, where dtf needs the loss itself: to check, to weigh and for fp16 to scale it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtf.comm import compat
from dtf.comm.batches import tensors_in
from dtf.comm.collectives import all_reduce
from dtf.comm.world import coordinator, init
from dtf.parallel import loss_weight, scaling
from dtf.parallel.ddp.grad_sync import GradSync
from dtf.parallel.graph import edges_behind, leaves_of
from dtf.parallel.precision import LossScale, smallest

#: In the metadata of a node that made an fp16 model's output.
_FP16 = "dtf fp16"


class _LossKind(NamedTuple):
    """What a rank has read from the graph of its loss. It travels as a list."""

    #: As `loss_weight.count_of` gives it, or "zero" on a rank that has only filler.
    kind: str
    coefficient: Any
    #: Whether weighting by samples is already right for this loss.
    is_plain: bool


@functools.cache
def watch_backward() -> None:
    """From now on, see every backward pass: replace `torch.autograd.backward`, which `Tensor.backward` calls."""
    original = torch.autograd.backward
    vars(torch.autograd)["backward"] = functools.wraps(original)(functools.partial(_backward, original))


def mark_fp16(output: Any) -> None:
    """Have every loss that is computed from `output` scaled."""
    for tensor in tensors_in(output):
        node: Any = tensor.grad_fn
        if node is not None:
            node.metadata[_FP16] = True


def _backward(original: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
    losses = list(tensors) if isinstance(tensors, list | tuple) else [tensors]
    are_tensors = all(isinstance(loss, Tensor) for loss in losses)
    if not are_tensors or compat.in_backward() or any(grad_sync.driver for grad_sync in GradSync.live):
        return original(tensors, *args, **kwargs)
    for grad_sync in GradSync.live:
        for loss in losses:
            grad_sync.parallel_state.check_loss(loss)
    if scaling.batch_weight is not None and len(losses) == 1 and not losses[0].dim():
        losses = [_weighted_by_labels(losses[0], scaling.batch_weight)]
    if not LossScale.live or not any(_FP16 in node.metadata for node, _ in edges_behind(losses)):
        return original(losses, *args, **kwargs)
    # Scaling the whole loss, rather than the gradient that enters the model, keeps the loss's other terms right.
    scale = smallest(LossScale.live)
    with scaling.gradients_times(1 / scale), scaling.outside_models_too(losses):
        return original([loss * scale for loss in losses], *args, **kwargs)


def _weighted_by_labels(loss: Tensor, batch: scaling.BatchWeight) -> Tensor:
    """Weight `loss` by this rank's share of the labels, if it is the same multiple of a mean over labels on all."""
    leaves = leaves_of(edges_behind([loss]))
    reached = (grad_sync for leaf in leaves for grad_sync in GradSync.live if grad_sync.has_hooks_on(leaf))
    if (grad_sync := next(reached, None)) is None or grad_sync.coordinator.sends_updates:
        return loss
    # Under no_sync(), ranks may cut their parts of a batch into different numbers of passes.
    is_common = not batch.passes or (grad_sync.syncing and all(batch.passes))
    batch.passes.append(grad_sync.syncing)
    if not is_common:
        return loss
    count = loss_weight.count_of(loss, batch.samples or None)
    if count.kind == "unclear" and batch.has_ignored_labels:
        loss_weight.refuse_unclear("Use dtf.Run, and give step.backward a weight=")
    is_plain = count.kind in ("samples", "unclear") or (count.kind == "classes" and not batch.has_ignored_labels)
    own = _LossKind(count.kind if batch.samples else "zero", count.coefficient, is_plain)
    if not coordinator().gather_and_broadcast("the start of backward()", list(own), _are_means_over_labels):
        return loss
    labels = loss.new_zeros((), dtype=torch.promote_types(loss.dtype, torch.float32))
    if batch.samples and count.value is not None:
        labels += count.value
    batch.label_factor = (labels * init().size / all_reduce(labels)).nan_to_num(0.0)
    return loss * (batch.label_factor / batch.factor) if batch.samples else loss


def _are_means_over_labels(sent: list[Any]) -> bool:
    """Whether to weight the ranks by their labels. If the coefficients differ, the script has done so itself."""
    losses = [loss for loss in map(_LossKind._make, sent) if loss.kind != "zero"]
    have_labels = all(loss.kind not in ("samples", "unclear") for loss in losses)
    return have_labels and len({loss.coefficient for loss in losses}) == 1 and not all(loss.is_plain for loss in losses)

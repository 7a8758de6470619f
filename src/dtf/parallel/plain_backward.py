"""`loss.backward()` in a plain loop, where dtf needs the loss itself: to check, to weigh and for fp16 to scale it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dtf.comm import compat
from dtf.comm.batches import tensors_in
from dtf.comm.collectives import all_reduce
from dtf.comm.islands import whole_job
from dtf.comm.world import init
from dtf.parallel import loss_weight, scaling
from dtf.parallel.graph import edges_behind, leaves_of
from dtf.parallel.precision import LossScale, smallest
from dtf.parallel.replica import Replica

#: In the metadata of a node that made an fp16 model's output.
_FP16 = "dtf fp16"


@functools.cache
def watch_backward() -> None:
    """`Tensor.backward` calls the function that this replaces."""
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
    if not are_tensors or compat.in_backward() or any(replica.driver for replica in Replica.live):
        return original(tensors, *args, **kwargs)
    for replica in Replica.live:
        for loss in losses:
            replica.parts.check_loss(loss)
    if scaling.batch_weight is not None and len(losses) == 1 and not losses[0].dim():
        losses = [_weighted_by_labels(losses[0], scaling.batch_weight)]
    if not LossScale.live or not any(_FP16 in node.metadata for node, _ in edges_behind(losses)):
        return original(losses, *args, **kwargs)
    # Scaling the whole loss, rather than the gradient that enters the model, keeps the loss's other terms right.
    scale = smallest(LossScale.live)
    with scaling.gradients_times(1 / scale), scaling.outside_models_too(losses):
        return original([loss * scale for loss in losses], *args, **kwargs)


def _weighted_by_labels(loss: Tensor, batch: scaling.BatchWeight) -> Tensor:
    """`loss` as it is, unless it is the same multiple of a mean over labels on every rank."""
    reached = (replica for edge in edges_behind([loss]) for replica in _replicas_of(leaves_of([edge])))
    if (replica := next(reached, None)) is None or (replica.crossing and replica.crossing.sends_updates):
        return loss
    # Under no_sync(), ranks may cut their parts of a batch into different numbers of passes.
    is_common = not batch.passes or (replica.syncing and all(batch.passes))
    batch.passes.append(replica.syncing)
    if not is_common:
        return loss
    count = loss_weight.count_of(loss, batch.samples or None)
    if count.kind == "unclear" and batch.has_ignored_labels:
        loss_weight.refuse_unclear("Use dtf.Run, and give step.backward a weight=")
    is_plain = count.kind in ("samples", "unclear") or (count.kind == "classes" and not batch.has_ignored_labels)
    mine = [count.kind if batch.samples else "zero", count.coefficient, is_plain]
    if not whole_job().meet("the start of backward()", mine, _are_means_over_labels):
        return loss
    labels = loss.new_zeros((), dtype=torch.promote_types(loss.dtype, torch.float32))
    labels += count.value if batch.samples and count.value is not None else 0
    batch.label_factor = (labels * init().size / all_reduce(labels)).nan_to_num(0.0)
    return loss * (batch.label_factor / batch.factor) if batch.samples else loss


def _replicas_of(leaves: list[Tensor]) -> list[Replica]:
    return [replica for leaf in leaves for replica in Replica.live if replica.has_hooks_on(leaf)]


def _are_means_over_labels(sent: list[Any]) -> bool:
    """If the coefficients differ, the script has weighted the ranks itself."""
    counted = [(kind, coefficient, is_plain) for kind, coefficient, is_plain in sent if kind != "zero"]
    have_labels = all(kind not in ("samples", "unclear") for kind, _, _ in counted)
    return have_labels and len({entry[1] for entry in counted}) == 1 and not all(entry[2] for entry in counted)

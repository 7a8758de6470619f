"""One pass over a step's micro-batches, which ends with the mean gradient of the global batch.

Each loss is scaled by weight / samples, where the step's samples are known in advance and its total weight
is not. The ranks' gradients are summed, and then corrected by samples / total weight: with the default
weights that is 1, and costs nothing.
"""

import functools
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from dtf.comm import compat
from dtf.comm.coordinator import Used
from dtf.comm.group import of_island
from dtf.comm.world import World
from dtf.data.sources import MicroBatch
from dtf.errors import UsageError
from dtf.parallel import loss_weight, norms
from dtf.parallel.ddp import norm_trace
from dtf.parallel.ddp.grad_sync import finish_backward
from dtf.parallel.ddp.reduction import reduce_gradients
from dtf.parallel.precision import smallest, widen
from dtf.parallel.scaling import Factor, gradients_times, outside_models_too, use_newest_batch
from dtf.train.step_result import LossTerms, StepResult, largest_norm
from dtf.train.train_state import TrainState
from dtf.train.undo import SavedState


class _Weights(NamedTuple):
    """What some ranks tell rank 0 about their micro-batches' weights."""

    sum_on_host: float
    any_on_device: bool
    kinds: list[float | None]
    samples_of_no_loss: int
    #: The sum of loss times weight, over the ranks whose losses are not on a device.
    loss_on_host: float
    any_loss_on_device: bool


class GradAccumulator:
    """Runs the weighted backward passes of one inner loop, and then sums, corrects and clips the gradients."""

    def __init__(self, train_state: TrainState, world: World, samples: int, *, can_undo: bool) -> None:
        self._train_state, self._world, self._samples = train_state, world, samples
        self._grad_syncs, self._parallel = train_state.grad_syncs, train_state.parallel_state
        # Ranks that split a sequence have one loss between them, and their gradients' mean is its gradient.
        self._divisor = samples * self._parallel.mesh.size("context")
        #: Whether other ranks wait for this one's backward passes, even for those of weight 0.
        self._is_awaited = train_state.in_lockstep or self._parallel.stages is not None
        #: For each micro-batch that had a backward pass: its loss and its weight.
        self.losses: list[tuple[torch.Tensor, Factor]] = []
        self.micro_samples = 0
        #: Wide enough for a weight on the device.
        self.weight_dtype = functools.reduce(
            torch.promote_types, (sync.parallel_state.dtype for sync in self._grad_syncs)
        )
        self._batch: Any = None
        #: For micro-batches with no given weight: the coefficient of each one's mean over labels, or None for samples.
        self._kinds: set[float | None] = set()
        #: The samples of micro-batches whose loss was multiplied by 0, as scripts do for a batch with no labels.
        self._samples_of_no_loss = 0
        self._is_cross_entropy = False
        self._first_call = True
        self._given_weight: Any = None
        self._in_backward = False
        #: The gradients from before this inner loop, which are set aside until its end.
        self._earlier: list[tuple[torch.Tensor, torch.Tensor]] | None = None
        self._graph_copies: dict[torch.Tensor, torch.Tensor] = {}
        use_newest_batch()
        for grad_sync in self._grad_syncs:
            grad_sync.refresh()
            grad_sync.touched.clear()
            grad_sync.driver = self._on_gradient
            if grad_sync.shards is not None:
                grad_sync.shards.divide_by(1)
        self._buckets = [grad_sync.buckets for grad_sync in self._grad_syncs if grad_sync.buckets is not None]
        # With several models, only the ranks' exchange at the end tells which of them this inner loop trains.
        self._overlaps = len(self._buckets) == 1
        self._saved = SavedState(self._grad_syncs) if can_undo else None
        self.begin_again()

    @contextmanager
    def reducing_shards_once(self) -> Iterator[None]:
        """Around all passes of a pipeline's step. A sharded stage is gathered before them, and reduced after them."""
        self._check_gradients()  # It sets earlier gradients aside.
        self._note_gradients()
        with self._parallel.shards.accumulating() if self._parallel.shards else nullcontext():
            yield

    def begin_micro_batch(self, batch: MicroBatch, *, last: bool) -> None:
        """Prepare for a micro-batch, which has no samples if it is filler. No backward pass follows the `last`."""
        self.micro_samples, self._batch = batch.samples, batch.data
        self._first_call, self._is_cross_entropy = True, False
        if norm_trace.current is not None:
            norm_trace.current.place = batch.place
        shards, stages = self._parallel.shards, self._parallel.stages
        if shards is not None and len(self._grad_syncs) == 1 and stages is None:
            shards.set_requires_all_reduce(last)
        for buckets in self._buckets if last else ():
            buckets.expect_last(overlap=self._overlaps, mean=False)

    def backward(self, loss: torch.Tensor, weight: Any) -> None:
        """Run the backward pass of a micro-batch's mean loss, scaled by its weight."""
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            shown = f"shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else f"a {type(loss).__name__}"
            raise UsageError(f"step.backward takes the mean loss as a tensor of one value, not {shown}.")
        loss = compat.plain_if_scalar(loss)
        loss = widen(loss.reshape(()) if loss.dim() else loss)
        self._check_gradients()
        for grad_sync in self._grad_syncs:
            grad_sync.parallel_state.check_loss(loss)
        is_overwritten = compat.uses_cuda_graphs(self._world.device)
        factor = self._record(loss, loss.detach().clone() if is_overwritten else loss.detach(), weight)
        if norm_trace.current is not None:
            norm_trace.current.add_value("loss", "the loss", self.losses[-1][0])
        # A pipeline's stage passes the gradient of its input on as it is.
        unscales = self._train_state.loss_scales and self._parallel.stages is None
        with self._weighing([loss], factor) as scale, outside_models_too([loss]) if unscales else nullcontext():
            if isinstance(scale, torch.Tensor):
                loss.backward(scale.to(loss.dtype))
            elif scale or self._is_awaited:
                loss.backward(torch.full_like(loss, scale))
            finish_backward()

    def backward_from_stage(self, outputs: list[torch.Tensor], gradients: list[torch.Tensor], weight: Any) -> None:
        """The backward pass of a stage before the last, which has scaled the `gradients` already."""
        self._check_gradients()
        with self._weighing(outputs, self._as_factor(weight)):
            torch.autograd.backward(outputs, gradients)

    def end_micro_batch(self) -> None:
        """Raise if the script has skipped a backward pass that other ranks wait for."""
        if self._first_call and self._train_state.in_lockstep:
            raise UsageError(
                "A micro-batch had no step.backward, for which the ranks that share its shards or experts wait. "
                "To skip one, call step.backward(loss, weight=0)."
            )

    @contextmanager
    def _weighing(self, outputs: list[torch.Tensor], factor: Factor) -> Iterator[Factor]:
        """Around the backward pass of `outputs`. Gives what its loss is to be multiplied by."""
        if self._saved is not None:
            self._saved.before_backward(outputs)
        if norm_trace.current is not None:
            norm_trace.current.add_value("weight", "the loss's weight", factor)
        scales = self._train_state.loss_scales
        self._in_backward = True
        try:
            if isinstance(factor, float) and factor and not scales:
                yield factor / self._divisor
            elif isinstance(factor, float) and not factor:
                with gradients_times(0.0) if self._is_awaited else nullcontext():
                    yield 0.0
            elif isinstance(factor, torch.Tensor) and not scales:
                with ExitStack() as stack:
                    # A cross-entropy with no labels is NaN, but its gradients are zeros already.
                    for grad_sync in () if self._is_cross_entropy else self._grad_syncs:
                        stack.enter_context(grad_sync.dropping_if_zero(factor))
                    yield factor / self._divisor
            else:  # The weight is applied to the gradients instead, which keeps it out of fp16's narrow range.
                scale = smallest(scales)
                with gradients_times(factor / (self.micro_samples * scale)):
                    yield scale * self.micro_samples / self._divisor
        finally:
            self._in_backward = False
        if compat.uses_cuda_graphs(self._world.device):
            self._keep_gradients()
        self._note_gradients()

    def _keep_gradients(self) -> None:
        """Copy new gradients out of a CUDA graph's memory. Those in buckets or shards are copies already."""
        plain = [grad_sync for grad_sync in self._grad_syncs if grad_sync.buckets is None and grad_sync.shards is None]
        parameters = (parameter for grad_sync in plain for parameter in grad_sync.parameters)
        new = {p: p.grad for p in parameters if p.grad is not None and p.grad is not self._graph_copies.get(p)}
        for parameter, gradient in new.items():
            parameter.grad = self._graph_copies[parameter] = torch.empty_like(gradient)
        if new:
            compat.copy_all([self._graph_copies[parameter] for parameter in new], list(new.values()))

    def reduce(self, what: str) -> tuple[Used, Factor]:
        """Sum the gradients over the ranks. Returns each model's parameters that have one, and the total weight."""
        self._check_gradients()
        weights = [weight for _, weight in self.losses if self._parallel.leads]
        unlabelled = self._samples_of_no_loss if self._parallel.leads else 0
        on_device = [weight for weight in weights if isinstance(weight, torch.Tensor)]
        on_host = sum(weight for weight in weights if isinstance(weight, float))
        losses, loss_on_host = self.losses if self._parallel.leads else [], None
        if not on_device and not any(stays_on_device(loss) for loss, _ in losses):
            losses, loss_on_host = [], sum(loss.item() * float(weight) for loss, weight in losses if weight)
        mine = _Weights(on_host, bool(on_device), [*self._kinds], unlabelled, loss_on_host or 0, loss_on_host is None)
        used, (total, any_on_device, loss_on_hosts, any_loss_on_device) = reduce_gradients(
            self._grad_syncs, what, mine, _add_weights, _total_weights, mean=False, overlaps=self._overlaps
        )
        if any_on_device:
            total = self._sum_over_ranks(on_device) + total
        self.loss_terms = LossTerms(loss_on_hosts, losses if any_loss_on_device else None, total, self.weight_dtype)
        return used, total

    def _sum_over_ranks(self, weights: list[torch.Tensor]) -> torch.Tensor:
        device = self._world.device
        total = torch.stack(weights).sum() if weights else torch.zeros((), dtype=self.weight_dtype, device=device)
        if self._world.size > 1:
            dist.all_reduce(total, group=of_island())
        return total

    def begin_again(self) -> None:
        """Prepare for more micro-batches, once the coordinator has taken the gradients so far."""
        self.losses = []
        for grad_sync in self._grad_syncs:
            if grad_sync.parallel_state.peers.size > 1:
                grad_sync.buffers.remember()
        self._note_gradients()

    def undo(self) -> None:
        """After `reduce`: drop the gradients, and put back all else that the inner loop has changed."""
        assert self._saved is not None
        for grad_sync in self._grad_syncs:
            for parameter in grad_sync.parameters:
                parameter.grad = None
        self._saved.restore()
        self._kinds, self._samples_of_no_loss = set(), 0

    def correct(self, used: Used, total: Factor) -> None:
        """Turn the summed gradients into their mean, or leave that to the pass that clips them."""
        if isinstance(total, torch.Tensor):
            correction: Factor = torch.where(total > 0, self._samples / total, 1.0)
        else:
            correction = self._samples / total if total else 1.0
        parameters = [parameter for some in used for parameter in some or ()]
        if not self._can_clip_and_correct(parameters):
            norms.scale(parameters, correction)
            correction = 1.0
        trained = {grad_sync for grad_sync, some in zip(self._grad_syncs, used, strict=True) if some is not None}
        self._correction, self._norm_groups = correction, self._train_state.norm_groups(trained)

    def gradient_norm(self) -> torch.Tensor:
        """After `correct`, on all ranks together: the norm of this inner loop's own gradients."""
        return largest_norm(self._norm_groups, self.weight_dtype, self._correction).to(self._world.device)

    def finish(self) -> StepResult:
        """After `correct`: add the gradients from before this inner loop, and clip."""
        self._hand_over()
        groups = self._norm_groups
        return StepResult(self.loss_terms, self._train_state.clip(groups, self._correction), groups)

    def finish_undone(self, norm: torch.Tensor) -> StepResult:
        """After `undo`: leave only the gradients from before this inner loop, whose own had that `norm`."""
        self._hand_over()
        return StepResult(self.loss_terms, norm, [])

    def _hand_over(self) -> None:
        for parameter, earlier in self._earlier or ():
            parameter.grad = earlier if parameter.grad is None else parameter.grad.add_(earlier)
        self.release()
        for grad_sync in self._grad_syncs:
            grad_sync.note_gradient()
            if grad_sync.closure_losses is not None:
                grad_sync.closure_losses.append(self.losses if self._parallel.leads else [])

    def _can_clip_and_correct(self, parameters: list[torch.nn.Parameter]) -> bool:
        """Whether one pass over the gradients does for both. The norm of uncorrected ones could overflow fp16."""
        is_narrow = any(parameter.dtype == torch.float16 for parameter in parameters)
        return self._train_state.clip_norm is not None and not self._earlier and not is_narrow

    def drop_earlier_gradients(self) -> None:
        """Discard the gradients from before this inner loop. Even zeros would make an optimizer step."""
        self._earlier = []

    def release(self) -> None:
        """Hand the models back to plain `loss.backward()`."""
        norm_trace.current = self._saved = None
        self._sentinels.clear()
        self._graph_copies.clear()
        for grad_sync in self._grad_syncs:
            grad_sync.driver = None
            if grad_sync.shards is not None:
                grad_sync.shards.divide_by(grad_sync.parallel_state.peers.size)
                grad_sync.shards.set_requires_all_reduce(True)

    def _record(self, loss: torch.Tensor, value: torch.Tensor, weight: Any) -> Factor:
        if not self._first_call:
            earlier, factor = self.losses[-1]
            if weight is not self._given_weight and (
                isinstance(factor, torch.Tensor) or self._as_factor(weight) != factor
            ):
                raise UsageError(
                    "Two losses of one micro-batch have different weights. Give both the same number or the very "
                    "same tensor, or iterate over the step once for each."
                )
            self.losses[-1] = earlier + value, factor
            return factor
        factor = self._as_factor(self._infer_weight(loss) if weight is None else weight)
        self.losses.append((value, factor))
        self._first_call, self._given_weight = False, weight
        return factor

    def _infer_weight(self, loss: torch.Tensor) -> torch.Tensor | None:
        """None for a mean over samples."""
        if self.micro_samples in (0, self._samples):  # Filler and a step's only micro-batch need none.
            return None
        count = loss_weight.count_of(loss, self.micro_samples)
        if count.kind == "unclear" and loss_weight.has_ignored_labels(self._batch):
            loss_weight.refuse_unclear("Give weight=")
        if count.kind == "zero":
            self._samples_of_no_loss += self.micro_samples
        elif count.kind != "classes":
            self._kinds.add(None if count.value is None else count.coefficient)
        self._is_cross_entropy = count.kind in ("labels", "classes")
        return count.value

    def _as_factor(self, weight: Any) -> Factor:
        if weight is None or not self.micro_samples:
            return float(self.micro_samples)
        if isinstance(weight, torch.Tensor) and weight.numel() != 1:
            raise UsageError(f"weight is one count, such as mask.sum(), not a tensor of shape {list(weight.shape)}.")
        if isinstance(weight, torch.Tensor) and stays_on_device(weight):
            return weight.detach().reshape(()).to(self.weight_dtype, copy=True)
        number = float(weight)
        if not 0 <= number < math.inf:
            raise UsageError(f"weight must be a count of 0 or more, not {number}.")
        return number

    def _on_gradient(self) -> None:
        if not self._in_backward:
            raise UsageError("Inside `for batch in step`, call step.backward(loss) in place of loss.backward().")

    def _note_gradients(self) -> None:
        """Remember one gradient of each model, by which `_check_gradients` notices a change by the script."""
        self._sentinels: list[tuple[torch.Tensor, torch.Tensor, int]] = []
        for grad_sync in self._grad_syncs:
            for parameter in grad_sync.parameters:
                if (gradient := parameter.grad) is not None:
                    self._sentinels.append((parameter, gradient, compat.version(gradient)))
                    break

    def _check_gradients(self) -> None:
        for parameter, gradient, version in self._sentinels:
            if parameter.grad is not gradient or compat.version(gradient) != version:
                raise UsageError(
                    "Gradients were cleared or changed inside `for batch in step`, where they are only a part of "
                    "the whole. Move zero_grad() out of that loop, and clip with Run(clip_norm=...)."
                )
        if self._earlier is None:
            # Gradients that were there before are whole already: they must not be summed over ranks again.
            self._earlier = []
            for grad_sync in self._grad_syncs if self._sentinels else ():
                for parameter in grad_sync.parameters:
                    if (earlier := parameter.grad) is not None:
                        self._earlier.append((parameter, earlier if grad_sync.buckets is None else earlier.clone()))
                        parameter.grad = None


def stays_on_device(weight: torch.Tensor) -> bool:
    """Whether reading `weight` would make the host wait."""
    return not weight.is_cpu


def _add_weights(sent: list[Any]) -> _Weights:
    parts = list(map(_Weights._make, sent))
    return _Weights(
        sum(part.sum_on_host for part in parts),
        any(part.any_on_device for part in parts),
        list({kind for part in parts for kind in part.kinds}),
        sum(part.samples_of_no_loss for part in parts),
        sum(part.loss_on_host for part in parts),
        any(part.any_loss_on_device for part in parts),
    )


def _total_weights(added: Any) -> tuple[float, bool, float, bool]:
    """On rank 0, for weights and then for losses: the total on hosts, and whether any rank has more on its device."""
    weights = _Weights(*added)
    if len(weights.kinds) > 1:
        raise UsageError(
            "The micro-batches' losses are not all the same kind of mean: some are no cross-entropy over labels, or "
            "are multiplied by another number. Give each a weight=, such as its count of labels or of samples."
        )
    unlabelled = weights.samples_of_no_loss if set(weights.kinds) - {None} else 0
    return weights.sum_on_host - unlabelled, weights.any_on_device, weights.loss_on_host, weights.any_loss_on_device

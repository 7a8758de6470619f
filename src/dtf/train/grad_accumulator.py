"""One pass over a step's micro-batches, which ends with the mean gradient of the global batch.

Each loss is scaled by weight / samples, where the step's samples are known in advance and its total weight
is not. The ranks' gradients are summed, and then corrected by samples / total weight: with the default
weights that is 1, and costs nothing.
"""

import functools
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist

from dtf.comm import compat
from dtf.comm.group import of_island
from dtf.comm.world import World
from dtf.errors import UsageError
from dtf.parallel import loss_weight, norms
from dtf.parallel.across import Used
from dtf.parallel.precision import smallest, widen
from dtf.parallel.reduction import reduce_gradients
from dtf.parallel.replica import finish_backward
from dtf.parallel.scaling import Factor, gradients_times, outside_models_too, use_newest_batch
from dtf.train.data import MicroBatch
from dtf.train.trainees import Trainees


class Sweep:
    def __init__(self, trainees: Trainees, world: World, samples: int) -> None:
        self._trainees, self._world, self._samples = trainees, world, samples
        self._replicas, self._parts = trainees.replicas, trainees.parts
        # Ranks that split a sequence have one loss between them, and their gradients' mean is its gradient.
        self._divisor = samples * self._parts.mesh.size("context")
        #: Whether other ranks wait for this one's backward passes, even for those of weight 0.
        self._awaited = trainees.in_lockstep or self._parts.stages is not None
        #: For each micro-batch that had a backward pass: its loss and its weight.
        self.losses: list[tuple[torch.Tensor, Factor]] = []
        self.micro_samples = 0
        #: Wide enough for a weight on the device.
        self.weight_dtype = functools.reduce(torch.promote_types, (replica.parts.dtype for replica in self._replicas))
        self._batch: Any = None
        #: For micro-batches with no given weight: the coefficient of each one's mean over labels, or None for samples.
        self._kinds: set[float | None] = set()
        #: The samples of micro-batches whose loss was multiplied by 0, as scripts do for a batch with no labels.
        self._samples_of_no_loss = 0
        self._is_cross_entropy = False
        self._first_call = True
        self._given_weight: Any = None
        self._in_backward = False
        self._carried: list[tuple[torch.Tensor, torch.Tensor]] | None = None
        self._kept: dict[torch.Tensor, torch.Tensor] = {}
        use_newest_batch()
        for replica in self._replicas:
            replica.refresh()
            replica.touched.clear()
            replica.driver = self._on_gradient
            if replica.shards is not None:
                replica.shards.divide_by(1)
        self._buckets = [replica.buckets for replica in self._replicas if replica.buckets is not None]
        # With several models, only the meeting at the end tells which of them this sweep trains.
        self._overlaps = len(self._buckets) == 1
        self.begin_again()

    def begin_micro_batch(self, batch: MicroBatch, *, last: bool) -> None:
        """Filler has no samples. After the `last`, no backward pass follows."""
        self.micro_samples, self._batch = batch.samples, batch.data
        self._first_call, self._is_cross_entropy = True, False
        shards, stages = self._parts.shards, self._parts.stages
        if shards is not None and len(self._replicas) == 1 and (stages is None or len(stages.own) == 1):
            shards.reduce_across_replicas(last)
        for buckets in self._buckets if last else ():
            buckets.expect_last(overlap=self._overlaps, mean=False)

    def backward(self, loss: torch.Tensor, weight: Any) -> None:
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            shown = f"shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else f"a {type(loss).__name__}"
            raise UsageError(f"step.backward takes the mean loss as a tensor of one value, not {shown}.")
        loss = compat.plain_if_scalar(loss)
        loss = widen(loss.reshape(()) if loss.dim() else loss)
        self._check_gradients()
        for replica in self._replicas:
            replica.parts.check_loss(loss)
        is_overwritten = compat.uses_cuda_graphs(self._world.device)
        factor = self._record(loss, loss.detach().clone() if is_overwritten else loss.detach(), weight)
        # A pipeline's stage passes the gradient of its input on as it is.
        unscales = self._trainees.loss_scales and self._parts.stages is None
        with self._weighing(factor) as scale, outside_models_too([loss]) if unscales else nullcontext():
            if isinstance(scale, torch.Tensor):
                loss.backward(scale.to(loss.dtype))
            elif scale or self._awaited:
                loss.backward(torch.full_like(loss, scale))
            finish_backward()

    def pass_back(self, output: torch.Tensor, gradient: torch.Tensor, weight: Any) -> None:
        """The backward pass of a stage before the last, which has scaled `gradient` already."""
        self._check_gradients()
        with self._weighing(self._as_factor(weight)):
            output.backward(gradient)

    def end_micro_batch(self) -> None:
        if self._first_call and self._trainees.in_lockstep:
            raise UsageError(
                "A micro-batch had no step.backward, for which the ranks that share a sharded model wait. "
                "To skip one, call step.backward(loss, weight=0)."
            )

    @contextmanager
    def _weighing(self, factor: Factor) -> Iterator[Factor]:
        """Around a backward pass. Gives what its loss is to be multiplied by."""
        scales = self._trainees.loss_scales
        self._in_backward = True
        try:
            if isinstance(factor, float) and factor and not scales:
                yield factor / self._divisor
            elif isinstance(factor, float) and not factor:
                with gradients_times(0.0) if self._awaited else nullcontext():
                    yield 0.0
            elif isinstance(factor, torch.Tensor) and not scales:
                with ExitStack() as stack:
                    # A cross-entropy with no labels is NaN, but its gradients are zeros already.
                    for replica in () if self._is_cross_entropy else self._replicas:
                        stack.enter_context(replica.dropping_if_zero(factor))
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
        replicas = [replica for replica in self._replicas if replica.buckets is None and replica.shards is None]
        parameters = (parameter for replica in replicas for parameter in replica.parameters)
        new = {p: p.grad for p in parameters if p.grad is not None and p.grad is not self._kept.get(p)}
        for parameter, gradient in new.items():
            parameter.grad = self._kept[parameter] = torch.empty_like(gradient)
        if new:
            compat.copy_all([self._kept[parameter] for parameter in new], list(new.values()))

    def reduce(self, what: str) -> tuple[Used, Factor]:
        """Sum the gradients over the ranks. Returns each model's parameters that have one, and the total weight."""
        self._check_gradients()
        weights = [weight for _, weight in self.losses if self._parts.leads]
        unlabelled = self._samples_of_no_loss if self._parts.leads else 0
        on_device = [weight for weight in weights if isinstance(weight, torch.Tensor)]
        mine = [
            sum(weight for weight in weights if isinstance(weight, float)),
            bool(on_device),
            [*self._kinds],
            unlabelled,
        ]
        used, (total, any_on_device) = reduce_gradients(
            self._replicas, what, mine, _add_weights, mean=False, overlaps=self._overlaps
        )
        if not any_on_device:
            return used, total
        rest = (
            torch.stack(on_device).sum()
            if on_device
            else torch.zeros((), dtype=self.weight_dtype, device=self._world.device)
        )
        if self._world.size > 1:
            dist.all_reduce(rest, group=of_island())
        return used, rest + total

    def begin_again(self) -> None:
        """For more micro-batches, once a round has taken the gradients so far."""
        self.losses = []
        for replica in self._replicas:
            if replica.parts.peers.size > 1:
                replica.buffers.remember()
        self._note_gradients()

    def finish(self, used: Used, total: Factor) -> torch.Tensor | None:
        """Correct and clip the summed gradients. Returns their norm, if they were clipped."""
        if isinstance(total, torch.Tensor):
            correction: Factor = torch.where(total > 0, self._samples / total, 1.0)
        else:
            correction = self._samples / total if total else 1.0
        parameters = [parameter for some in used for parameter in some or ()]
        if not self._can_clip_and_correct(parameters):
            norms.scale(parameters, correction)
            correction = 1.0
        for parameter, earlier in self._carried or ():
            parameter.grad = earlier if parameter.grad is None else parameter.grad.add_(earlier)
        self.release()
        for replica in self._replicas:
            replica.note_gradient()
            if replica.closure_losses is not None:
                replica.closure_losses.append(self.losses if self._parts.leads else [])
        trained = {replica for replica, some in zip(self._replicas, used, strict=True) if some is not None}
        return self._trainees.clip(trained, correction)

    def _can_clip_and_correct(self, parameters: list[torch.nn.Parameter]) -> bool:
        """Whether one pass over the gradients does for both. The norm of uncorrected ones could overflow fp16."""
        is_narrow = any(parameter.dtype == torch.float16 for parameter in parameters)
        return self._trainees.clip_norm is not None and not self._carried and not is_narrow

    def drop_earlier_gradients(self) -> None:
        """Even zeros would make an optimizer step."""
        self._carried = []

    def release(self) -> None:
        self._witnesses.clear()
        self._kept.clear()
        for replica in self._replicas:
            replica.driver = None
            if replica.shards is not None:
                replica.shards.divide_by(replica.parts.peers.size)
                replica.shards.reduce_across_replicas(True)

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
        self._witnesses: list[tuple[torch.Tensor, torch.Tensor, int]] = []
        for replica in self._replicas:
            for parameter in replica.parameters:
                if (gradient := parameter.grad) is not None:
                    self._witnesses.append((parameter, gradient, compat.version(gradient)))
                    break

    def _check_gradients(self) -> None:
        for parameter, gradient, version in self._witnesses:
            if parameter.grad is not gradient or compat.version(gradient) != version:
                raise UsageError(
                    "Gradients were cleared or changed inside `for batch in step`, where they are only a part of "
                    "the whole. Move zero_grad() out of that loop, and clip with Run(clip_norm=...)."
                )
        if self._carried is None:
            # Gradients that were there before are whole already: they must not be summed over ranks again.
            self._carried = []
            for replica in self._replicas if self._witnesses else ():
                for parameter in replica.parameters:
                    if (earlier := parameter.grad) is not None:
                        self._carried.append((parameter, earlier if replica.buckets is None else earlier.clone()))
                        parameter.grad = None


def stays_on_device(weight: torch.Tensor) -> bool:
    """Whether reading `weight` would make the host wait."""
    return not weight.is_cpu


def _add_weights(sent: list[Any]) -> tuple[float, bool]:
    totals, are_on_device, all_kinds, unlabelled = zip(*sent, strict=True)
    if len(kinds := {kind for some in all_kinds for kind in some}) > 1:
        raise UsageError(
            "The micro-batches' losses are not all the same kind of mean: some are no cross-entropy over labels, or "
            "are multiplied by another number. Give each a weight=, such as its count of labels or of samples."
        )
    return sum(totals) - (sum(unlabelled) if kinds - {None} else 0), any(are_on_device)

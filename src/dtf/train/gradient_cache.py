"""An inner loop whose loss sees the features of the whole global batch: gradient caching (Gao et al., 2021).

1. Each rank encodes its micro-batches without a graph, and all ranks gather the features.
2. Each rank computes the loss of its own rows, a micro-batch's at a time, so none holds the similarities of all pairs.
   The ranks add up the gradients of the features, and each keeps those of its own rows.
3. Each rank encodes its micro-batches again, with the same random numbers, and backpropagates the kept gradients.

The number of collectives does not depend on the number of micro-batches, so ranks may have any number, or none.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from dtf.comm import compat
from dtf.comm.batches import copy_batch, to_device
from dtf.comm.collectives import all_gather
from dtf.comm.group import of_island
from dtf.comm.leaves import by_path, walk
from dtf.data.sources import MicroBatch
from dtf.errors import UsageError
from dtf.parallel.ddp import norm_trace
from dtf.parallel.graph import edges_behind, leaves_of
from dtf.parallel.precision import widen
from dtf.rpc import control
from dtf.train import filler
from dtf.train.train_state import TrainState

if TYPE_CHECKING:
    from dtf.train.step import StepState

#: Tensors by their paths in what `encode` returns.
Features = dict[str, Tensor]
#: By the same paths: each tensor's dtype, and its shape after the first dimension.
_Kinds = dict[str, list[Any]]

#: Of the features' norm. Kernels can round differently without a graph, which adds up in a deep 16-bit model.
_REPLAY_TOLERANCE = 0.05
_SHARDED_PARAMETER = (
    "A sharded model's parameters are whole only inside its forward(), but encode or loss_fn uses one outside. "
    "Return it from forward() with the features, as in `return queries, keys, self.log_scale.exp().squeeze()`."
)

#: The runs whose second forward pass has been compared with the first.
_checked: "weakref.WeakSet[TrainState]" = weakref.WeakSet()


class _Cached(NamedTuple):
    """What a micro-batch's backward pass needs. Gradients are those of the sum of the loss over all rows."""

    mean_loss: Tensor
    of_features: Features
    #: Of the parameters that `loss_fn` uses itself.
    of_parameters: dict[Tensor, Tensor]


class GradientCache:
    """One inner loop of `step.contrastive_backward`. All ranks run it together."""

    def __init__(
        self, state: "StepState", encode: Callable[[Any], Any], loss_fn: Callable[[Any, Tensor], Tensor]
    ) -> None:
        if any(grad_sync.parallel_state.splits_passes for grad_sync in state.train_state.grad_syncs):
            raise UsageError('step.contrastive_backward works only under parallelism="data" and "sharded".')
        if not state.coordinator.has_whole_batch:
            raise UsageError(
                "step.contrastive_backward gathers the whole batch in every step, which islands that rounds join "
                "cannot do. Run the job on one island, or give step.backward a loss within each micro-batch."
            )
        self._state, self._encode, self._loss_fn = state, encode, loss_fn
        self._grad_syncs, self._device = state.train_state.grad_syncs, state.world.device
        #: What `encode` returns, with each tensor's path in its place; and the paths of those without a dimension.
        self._outline: Any = None
        self._scalars: set[str] = set()

    def run(self) -> None:
        """Leave the gradients of the global batch's loss in the parameters."""
        self._accumulator = self._state.begin_inner_loop(self._state.batch.samples)
        batches: list[MicroBatch] | None = self._state.micro_batches()
        while batches is not None:
            self._accumulate(batches)
            batches = self._state.finish_inner_loop(self._accumulator)

    def _accumulate(self, batches: list[MicroBatch]) -> None:
        self._batches = batches
        #: Filler comes last, so these are the first of `_batches`.
        self._real = [batch for batch in batches if batch.samples]
        keeps_graph = len(self._batches) == 1  # Then one forward pass is enough.
        first_pass = [] if keeps_graph else self._first_pass()
        cache = [] if keeps_graph else self._fill(first_pass)
        for number, batch in enumerate(self._batches):
            with filler.preserving_buffers(batch, self._grad_syncs):
                features = self._features(batch, batch.data)
                if keeps_graph:
                    cache = self._fill([_detached(features)] if batch.samples else [])
                elif number == 0 and batch.samples:
                    self._check_replay(first_pass[0], features)
                self._accumulator.begin_micro_batch(batch, last=batch is self._batches[-1])
                self._accumulator.backward(_surrogate_loss(features, cache[number], batch.samples), batch.samples)

    def _first_pass(self) -> list[Features]:
        """Encode every micro-batch, and leave all as it was: the second pass updates the running statistics."""
        with torch.no_grad(), ExitStack() as stack:
            for grad_sync in self._grad_syncs:
                stack.enter_context(grad_sync.buffers.unchanged())
            found = [_detached(self._features(batch, copy_batch(batch.data))) for batch in self._batches]
        torch.clear_autocast_cache()  # Inside a script's own autocast, the cached weights would get no gradient.
        return found[: len(self._real)]

    def _features(self, batch: MicroBatch, data: Any) -> Features:
        """Call `encode`, and give each of its tensors a row for each sample."""
        self._state.reseed(batch.place)
        self._accumulator.micro_samples = batch.samples
        with _explaining_shards():
            output = self._encode(to_device(data, self._device))
        self._outline, features = walk(output, lambda path, _: path), by_path(output)
        for path, value in features.items():
            if not isinstance(value, Tensor):
                raise UsageError(f"encode must return only tensors, but {path} is a {type(value).__name__}.")
            if compat.is_dtensor(value):
                raise UsageError(_SHARDED_PARAMETER)
            if not value.dim() and value.is_floating_point():
                self._scalars.add(path)
                value = value.expand(batch.samples)
            elif batch.samples and value.shape[:1] != (batch.samples,):
                raise UsageError(
                    f"encode must return a row for each of the micro-batch's {batch.samples} samples, but {path} has "
                    f"the shape {list(value.shape)}. Put a sample's several vectors in a second dimension, and "
                    "squeeze() a single number such as a temperature."
                )
            features[path] = widen(to_device(value, self._device))
        return features

    def _fill(self, own: list[Features]) -> list[_Cached]:
        """From the features of this rank's real micro-batches: an entry for each micro-batch, filler too."""
        sizes = [batch.samples for batch in self._real]
        norm_trace.add_norms("result", "the features", (tensor for features in own for tensor in features.values()))
        everything, start = self._gather(own)
        norm_trace.add_norms("received", "the gathered features", everything.values())
        losses, sums = self._differentiate(everything, start)
        # A feature that no rank's loss uses gets no gradient, so that an optimizer skips the layers behind it.
        mine = [path for path, tensor in everything.items() if tensor in sums]
        used = control.current().gather_and_broadcast("the contrastive loss", mine, _union)
        rows = {}
        for path in used:
            total = sums.pop(everything[path]) if path in mine else torch.zeros_like(everything[path])
            norm_trace.add_norms("result", "the gradient of the features", [total])
            if self._state.world.size > 1:
                dist.all_reduce(total, group=of_island())
            rows[path] = total[start : start + sum(sizes)].clone().split(sizes or [0])
            norm_trace.add_norms("received", "the summed gradient of the features", rows[path])
        cache = [  # What is left in `sums` belongs to parameters, and goes with the last real micro-batch.
            _Cached(loss, {path: rows[path][number] for path in used}, sums if loss is losses[-1] else {})
            for number, loss in enumerate(losses)
        ]
        zero = torch.zeros((), dtype=self._accumulator.weight_dtype, device=self._device)
        return cache + [_Cached(zero, dict.fromkeys(used, zero), {})] * (len(self._batches) - len(cache))

    def _gather(self, own: list[Features]) -> tuple[Features, int]:
        """The features of the global batch as leaves of a new graph, and the first of this rank's rows."""
        mine = [sum(batch.samples for batch in self._real), _the_same([_kinds_of(features) for features in own])]

        def decide(sent: list[Any]) -> list[Any]:
            return [[samples for samples, _ in sent], _the_same([kinds for samples, kinds in sent if samples])]

        counts, kinds = control.current().gather_and_broadcast("step.contrastive_backward", mine, decide)
        joined = {
            path: torch.cat([features[path] for features in own])
            if own
            else torch.empty(0, *shape, dtype=getattr(torch, dtype), device=self._device)
            for path, (dtype, shape) in kinds.items()
        }
        everything: Features = all_gather(joined)
        for whole in everything.values():
            whole.requires_grad_(whole.is_floating_point())
        return everything, sum(counts[: self._state.world.rank])

    def _differentiate(self, everything: Features, start: int) -> tuple[list[Tensor], dict[Tensor, Tensor]]:
        """Each real micro-batch's mean loss, and by each leaf, the gradient of the sum over this rank's rows."""
        losses, sums = [], dict[Tensor, Tensor]()
        for batch in self._real:
            self._state.reseed(f"loss of {batch.place}")
            self._accumulator.micro_samples = batch.samples
            features = {path: whole.mean() if path in self._scalars else whole for path, whole in everything.items()}
            rows = torch.arange(start, start + batch.samples, device=self._device)
            losses.append(self._add_gradients(features, rows, sums))
            start += batch.samples
        return losses, sums

    def _add_gradients(self, features: Features, rows: Tensor, sums: dict[Tensor, Tensor]) -> Tensor:
        """Add the gradients of the summed loss of `rows` to `sums`, and return the mean loss."""
        with _explaining_shards():
            loss = self._loss_fn(walk(self._outline, lambda _, path: features[path]), rows)
        if not isinstance(loss, Tensor) or loss.numel() != 1 or loss.grad_fn is None:
            raise UsageError("loss_fn must return the mean loss of its rows: a tensor of one value, with a gradient.")
        leaves = list(leaves_of(edges_behind([loss])))
        sharded = [grad_sync for grad_sync in self._grad_syncs if grad_sync.shards is not None]
        if any(compat.is_dtensor(leaf) or any(sync.has_hooks_on(leaf) for sync in sharded) for leaf in leaves):
            raise UsageError(_SHARDED_PARAMETER)
        for leaf, gradient in zip(leaves, torch.autograd.grad(loss, leaves, allow_unused=True), strict=True):
            if gradient is not None:
                if leaf not in sums:
                    sums[leaf] = widen(torch.zeros_like(leaf))
                sums[leaf].add_(gradient, alpha=len(rows))
        return widen(loss.detach().reshape(()).clone())

    def _check_replay(self, first: Features, second: Features) -> None:
        """Raise if the two passes differ by more than rounding. The host waits for this, so a run does it only once."""
        if self._state.train_state in _checked or self._device.type == "meta":
            return
        _checked.add(self._state.train_state)
        for path, after in second.items():
            if after.requires_grad and (after.detach() - first[path]).norm() > _REPLAY_TOLERANCE * first[path].norm():
                raise UsageError(
                    f"encode gave another {path} when it ran again on the same micro-batch, so the gradients would be "
                    "wrong. Draw random numbers from the global generators, and let encode keep no state between calls."
                )


def _surrogate_loss(features: Features, cached: _Cached, samples: int) -> Tensor:
    """A loss with the micro-batch's mean as its value, which has the cached gradients once it is weighted."""
    pairs = [(features[path], gradient) for path, gradient in cached.of_features.items()]
    pairs += cached.of_parameters.items()
    total = sum(((tensor - tensor.detach()) * gradient).sum() for tensor, gradient in pairs)
    return cached.mean_loss + total / max(samples, 1)


def _detached(features: Features) -> Features:
    """Copies, since a view would keep a whole activation alive, and a CUDA graph overwrites its results."""
    return {path: tensor.detach().clone() for path, tensor in features.items()}


def _kinds_of(features: Features) -> _Kinds:
    return {path: [str(value.dtype).removeprefix("torch."), list(value.shape[1:])] for path, value in features.items()}


def _the_same(found: list[_Kinds]) -> _Kinds:
    """The kinds of features that all micro-batches must have."""
    for kinds in found:
        if kinds != found[0]:
            raise UsageError(
                f"encode must return the same tensors for every micro-batch, but gave rows of {found[0]} and of "
                f"{kinds}. Pool each sample into a vector, or pad all to one length."
            )
    return found[0] if found else {}


def _union(sent: list[list[str]]) -> list[str]:
    return sorted({path for paths in sent for path in paths})


@contextmanager
def _explaining_shards() -> Iterator[None]:
    """Replace torch's error for an operation on a shard and a plain tensor by one that gives the fix."""
    try:
        yield
    except RuntimeError as error:
        if "mixed torch.Tensor and DTensor" not in str(error):
            raise
        raise UsageError(_SHARDED_PARAMETER) from error

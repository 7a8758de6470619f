"""Running a model over a data set, each sample exactly once."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch

from dtf.comm import generators
from dtf.comm.batches import map_tensors, to_device
from dtf.comm.world import World, coordinator
from dtf.data.sources import MicroBatch, Source
from dtf.errors import UsageError
from dtf.launch.recovery import reports
from dtf.metrics.values import Entry, capture, resolve
from dtf.parallel.ddp.grad_sync import GradSync
from dtf.parallel.loss_weight import CrossEntropyCounts
from dtf.parallel.state import ParallelState
from dtf.seeds import derive
from dtf.train import filler
from dtf.train.causal_lm import CausalLMLoss, last_label_count
from dtf.train.step import OfBatch, call_model, model_arguments

Fn = Callable[[Any, Any], Any]
#: The name of the result of a function that returns no dict.
_ONLY_MEAN = "<mean>"


def evaluate(
    model: torch.nn.Module, source: Source, world: World, fn: Fn, inputs: OfBatch | None, weight: OfBatch | None
) -> Any:
    """The weighted mean of `fn(output, batch)` over all ranks' batches."""

    def measure() -> Any:
        with _evaluating(model, world):
            entries = _means(model, source, world, fn, inputs, weight)
        sums: defaultdict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        for name, mean, count in resolve(entries):
            if not isinstance(mean, int | float):
                raise UsageError("evaluate's fn must give a mean or a dict of means. For whole results, use predict.")
            sums[name][0] += mean * count if count else 0.0
            sums[name][1] += count
        return sums

    def combine(sent: list[Any]) -> Any:
        means = {}
        for name in dict.fromkeys(name for theirs in sent for name in theirs):
            total, count = map(sum, zip(*(theirs[name] for theirs in sent if name in theirs), strict=True))
            means[name] = total / count if count else float("nan")
        return means.get(_ONLY_MEAN, means)

    return coordinator().map_reduce("evaluate", measure, combine)


def _means(
    model: Any, source: Source, world: World, fn: Fn, inputs: OfBatch | None, weight: OfBatch | None
) -> list[Entry]:
    """The name, value and weight of each mean of each batch that this rank reports."""
    entries: list[Entry] = []
    if isinstance(fn, CausalLMLoss):
        for _, batch in _micro_batches(model, source, world):
            given = inputs(batch.data) if inputs else batch.data
            loss = _through_stages(model, partial(fn, model, given), batch)
            if batch.samples and model._parallel_state.leads:
                entries.append(
                    (_ONLY_MEAN, capture(loss), capture(weight(batch.data)) if weight else last_label_count(model))
                )
        return entries
    counts = CrossEntropyCounts()
    for _, samples, data, result in _results(model, source, world, fn, inputs, None if weight else counts):
        count = capture(weight(data)) if weight else samples
        for name, mean in (result if isinstance(result, Mapping) else {_ONLY_MEAN: result}).items():
            labels = counts.of(mean)
            entries.append((name, capture(mean), count if labels is None else capture(labels)))
        counts.clear()
    return entries


def predict(
    model: torch.nn.Module, source: Source, world: World, fn: Fn | None, inputs: OfBatch | None, forward: OfBatch | None
) -> Any:
    """`fn(output, batch)` for all ranks' batches, joined in the data set's order. `forward(batch)` gives the output."""
    if forward and inputs:
        raise UsageError("predict takes forward= or inputs=, not both: forward(batch) calls the model itself.")

    def run() -> list[Any]:
        with _evaluating(model, world, calls_whole_model=forward is not None):
            results = _results(model, source, world, fn or _without_cache, inputs, forward=forward)
            return [(key, map_tensors(torch.Tensor.cpu, result)) for key, _, _, result in results]

    def join(sent: list[Any]) -> Any:
        return _concatenate([result for _, result in sorted(chain.from_iterable(sent), key=lambda pair: pair[0])])

    return coordinator().map_reduce("predict", run, join)


def _without_cache(output: Any, _: Any) -> Any:
    """A Transformers model returns its attention cache too, which is no result."""
    caches = sys.modules.get("transformers.cache_utils")
    if caches and isinstance(output, Mapping):
        return {name: value for name, value in output.items() if not isinstance(value, caches.Cache)}
    return output


@contextmanager
def _evaluating(model: torch.nn.Module, world: World, calls_whole_model: bool = False) -> Iterator[None]:
    modes = [(layer, layer.training) for layer in (model, *model.modules())]
    model.eval()
    try:
        with (
            torch.no_grad(),
            generators.preserved(world.device),
            generators.without_per_rank_seeds(),
            ExitStack() as stack,
        ):
            if (parallel := parallel_state_of(model)) and parallel.stages:
                if parallel.shards:
                    stack.enter_context(parallel.shards.keeping_gathered())
                if calls_whole_model:
                    stack.enter_context(parallel.stages.generation.active())
            yield
            if parallel and parallel.stages:
                parallel.stages.flush()
    finally:
        for layer, training in modes:
            layer.training = training


def parallel_state_of(model: torch.nn.Module) -> ParallelState | None:
    """How `model` is split over the ranks, or None if each rank has all of it."""
    grad_sync = GradSync.of(model)
    return grad_sync.parallel_state if grad_sync is not None and grad_sync.parallel_state.is_split else None


def _micro_batches(model: torch.nn.Module, source: Source, world: World) -> Iterator[tuple[int, MicroBatch]]:
    """This rank's micro-batches and any filler, each with the number of its global batch."""
    is_split = parallel_state_of(model) is not None
    with closing(source.batches({})) as rank_batches:
        for number, rank_batch in enumerate(rank_batches):
            for batch in filler.pad(rank_batch.micro_batches, rank_batch) if is_split else rank_batch.micro_batches:
                generators.seed(derive("evaluation", number, batch.place), world.device)
                reports.heartbeat.note_progress()
                yield number, batch


def _results(
    model: torch.nn.Module,
    source: Source,
    world: World,
    fn: Fn,
    inputs: OfBatch | None,
    counts: CrossEntropyCounts | None = None,
    forward: OfBatch | None = None,
) -> Iterator[tuple[tuple[int, int], int, Any, Any]]:
    """For each batch that this rank reports: its place, its samples, the batch, and `fn`'s result."""
    parallel = parallel_state_of(model)
    stages = parallel.stages if parallel else None
    # Watching slows a model, so it goes on only if that computes a cross-entropy. A compiled one would compile again.
    watcher = counts if getattr(model, "_compile_options", None) is None else None
    for number, batch in _micro_batches(model, source, world):
        data = to_device(batch.data, world.device)
        arguments = model_arguments(data, inputs)
        call = partial(forward, data) if forward else partial(call_model, model, arguments)
        with watcher or nullcontext():
            output = call() if forward else _through_stages(model, call, batch)
        watcher = counts if watcher is not None and watcher.has_any else None
        if stages is None or stages.is_last(stages.own[-1]):
            if counts and isinstance(arguments, Mapping):
                counts.note_own_loss(model, arguments, output)
            with counts or nullcontext():
                result = fn(output, data)
            if batch.samples and (parallel is None or parallel.leads):
                yield (number, batch.place), batch.samples, data, result


def _through_stages(model: torch.nn.Module, call: Callable[[], Any], batch: MicroBatch) -> Any:
    """The result of `call()`. In a pipeline it runs in each of this rank's stages, and the last has the result."""
    grad_sync = GradSync.of(model)
    if grad_sync is None or (stages := grad_sync.parallel_state.stages) is None:
        return call()
    grad_sync.wrapper._document_masks.check_for_pipeline(batch.data)
    return stages.evaluate(call)


def _concatenate(parts: list[Any]) -> Any:
    """Batches' results as one. Dicts and tuples are joined field by field."""
    first = parts[0]
    if isinstance(first, Mapping):
        return {key: _concatenate([part[key] for part in parts]) for key in first}
    if isinstance(first, tuple):
        return tuple(_concatenate(list(field)) for field in zip(*parts, strict=True))
    if isinstance(first, torch.Tensor | np.ndarray):
        parts = [part if part.ndim else part[None] for part in parts]
        if len({tuple(part.shape[1:]) for part in parts}) == 1:
            return torch.cat(parts) if isinstance(first, torch.Tensor) else np.concatenate(parts)
    elif not isinstance(first, list):
        return parts
    return [row for part in parts for row in part]

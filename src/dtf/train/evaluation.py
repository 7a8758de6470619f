"""Running a model over a data set, each sample exactly once."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch

from dtf.comm import generators, islands
from dtf.comm.batches import map_tensors, to_device
from dtf.comm.world import World
from dtf.errors import UsageError
from dtf.keeping import reports
from dtf.link import control
from dtf.metrics.values import Entry, capture, resolve
from dtf.parallel.loss_weight import CrossEntropyCounts
from dtf.parallel.parts import Parts
from dtf.parallel.replica import Replica
from dtf.sampling.seeds import derive
from dtf.store import tree
from dtf.train import filler
from dtf.train.data import Source
from dtf.train.step import OfBatch, call_model, model_arguments

Fn = Callable[[Any, Any], Any]


def evaluate(
    model: torch.nn.Module,
    source: Source,
    world: World,
    fn: Fn,
    inputs: OfBatch | None,
    weight: OfBatch | None,
) -> Any:
    def measure() -> list[Any]:
        entries: list[Entry] = []
        is_dict = False
        with _evaluating(model, world):
            counts = CrossEntropyCounts()
            for _, samples, batch, result in _results(model, source, world, fn, inputs, None if weight else counts):
                given = capture(weight(batch)) if weight else samples
                is_dict = isinstance(result, Mapping)
                for name, mean in (result if is_dict else {"": result}).items():
                    labels = counts.of(mean)
                    entries.append((name, capture(mean), given if labels is None else capture(labels)))
                counts.clear()
        sums: defaultdict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        for name, mean, count in resolve(entries):
            if not isinstance(mean, int | float):
                raise UsageError("evaluate's fn must give a mean or a dict of means. For whole results, use predict.")
            sums[name][0] += mean * count if count else 0.0
            sums[name][1] += count
        return [sums, is_dict]

    def combine(sent: list[Any]) -> Any:
        means = {}
        for name in dict.fromkeys(name for theirs, _ in sent for name in theirs):
            total, count = map(sum, zip(*(theirs[name] for theirs, _ in sent if name in theirs), strict=True))
            means[name] = total / count if count else float("nan")
        return means if any(theirs_is_dict for _, theirs_is_dict in sent) else means[""]

    if across := islands.current():
        return _on_all_islands(across, "evaluate", measure, combine)
    return control.current().meet("evaluate", measure(), combine)


def predict(model: torch.nn.Module, source: Source, world: World, fn: Fn | None, inputs: OfBatch | None) -> Any:
    def run() -> list[Any]:
        with _evaluating(model, world):
            results = _results(model, source, world, fn or (lambda output, _: output), inputs)
            return [(key, map_tensors(torch.Tensor.cpu, result)) for key, _, _, result in results]

    def join(sent: list[Any]) -> Any:
        return _concatenate([result for _, result in sorted((it for its in sent for it in its), key=lambda it: it[0])])

    def join_blobs(_: list[Any], blobs: list[bytes]) -> tuple[None, bytes]:
        return None, tree.pack(join(list(map(tree.unpack, blobs))), "predict's result")

    if across := islands.current():
        return _on_all_islands(across, "predict", run, join)
    return tree.unpack(control.current().trade("predict", None, tree.pack(run(), "predict's result"), join_blobs)[1])


def _on_all_islands(
    across: islands.Islands, what: str, work: Callable[[], Any], join: Callable[[list[Any]], Any]
) -> Any:
    """If an island is lost with its samples, the others do it all again."""
    while True:
        members = across.members
        sent = across.exchange(what, across.gather(what, work()), is_patient=True)
        if len(sent) == len(members):
            return across.share(what, lambda: join(islands.values_in(sent, what)))  # noqa: B023


@contextmanager
def _evaluating(model: torch.nn.Module, world: World) -> Iterator[None]:
    modes = [(layer, layer.training) for layer in (model, *model.modules())]
    model.eval()
    try:
        with torch.no_grad(), generators.preserved(world.device), generators.kept_together():
            yield
    finally:
        for layer, training in modes:
            layer.training = training


def parts_of(model: torch.nn.Module) -> Parts | None:
    """If `model` is split over the ranks."""
    replica = Replica.of(model)
    return replica.parts if replica is not None and replica.parts.is_split else None


def _results(
    model: torch.nn.Module,
    source: Source,
    world: World,
    fn: Fn,
    inputs: OfBatch | None,
    counts: CrossEntropyCounts | None = None,
) -> Iterator[tuple[tuple[int, int], int, Any, Any]]:
    """For each batch that this rank speaks for: its place, its samples, the batch, and `fn`'s result."""
    parts = parts_of(model)
    stages = parts.stages if parts else None
    # Watching slows a model, so it goes on only if that computes a cross-entropy. A compiled one would compile again.
    watcher = None if getattr(model, "_is_compiled", False) else counts
    with closing(source.shares({})) as shares:
        for number, share in enumerate(shares):
            for batch in filler.filled(share.micro_batches) if parts else share.micro_batches:
                generators.seed(derive("evaluation", number, batch.place), world.device)
                reports.pulse.note_progress()
                data = to_device(batch.data, world.device)
                arguments = model_arguments(data, inputs)
                call = partial(call_model, model, arguments)
                with watcher or nullcontext():
                    output = (
                        call() if stages is None else [stages.forward(stage, call) for stage in stages.own][-1].output
                    )
                watcher = counts if watcher is not None and watcher.has_any else None
                if stages is None or stages.is_last(stages.own[-1]):
                    if counts and isinstance(arguments, Mapping):
                        counts.note_own_loss(model, arguments, output)
                    with counts or nullcontext():
                        result = fn(output, data)
                    if batch.samples and (parts is None or parts.leads):
                        yield (number, batch.place), batch.samples, data, result
    if stages is not None:
        stages.flush()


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

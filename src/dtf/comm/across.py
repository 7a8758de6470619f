"""The collectives across islands. Each is one round, and its one group is the whole job."""

from collections.abc import Callable
from typing import Any

import torch

from dtf.comm import carried, islands
from dtf.comm.batches import map_tensors
from dtf.comm.leaves import describe, operation, summable, walk
from dtf.comm.world import init
from dtf.link.numbers import require_alike


def carry(across: islands.Islands, what: str, value: Any, join: Callable[[list[Any]], Any], *, ragged: bool) -> Any:
    """In one round, as the members may change between two. Also returns the ranks that took part."""
    leaves, kinds, numbers = describe(what, value, ragged)
    paths = sorted(leaves)
    mine = [
        it if isinstance(it := leaves[path], torch.Tensor) else number
        for path, number in zip(paths, numbers, strict=True)
    ]

    def merge(sent: list[Any]) -> Any:
        require_alike(what, sent)
        columns = zip(*(theirs for _, (_, theirs) in sent), strict=True)
        return [sent[0][0], [sum(ranks for _, (ranks, _) in sent), [join(list(column)) for column in columns]]]

    ranks, results = across.combine(what, [kinds, [1, mine]], merge, None if ragged else merge)[1]
    for path, result in zip(paths, results, strict=True):
        leaves[path] = result.to(leaves[path].device, copy=True) if isinstance(result, torch.Tensor) else result
    return walk(value, "value", lambda path, _: leaves[path]), ranks


def reduce(across: islands.Islands, what: str, value: Any, op: str) -> Any:
    plain = "sum" if op == "mean" else op

    def join(column: list[Any]) -> Any:
        if isinstance(column[0], torch.Tensor):
            return carried.reduce_all(plain.upper(), [summable(it, op) for it in column])
        return operation(plain)[1](column)

    total, ranks = carry(across, what, value, join, ragged=False)
    return walk(total, "value", lambda _, it: it / ranks) if op == "mean" else total


def broadcast(across: islands.Islands, value: Any, src: int) -> Any:
    on_cpu: list[bool] = []
    if is_source := init().rank == src:
        map_tensors(lambda tensor: on_cpu.append(tensor.is_cpu), value)
    sent = across.meet(
        f"broadcast(src={src})", [[value, on_cpu]] * is_source, lambda lists: [it for its in lists for it in its]
    )
    if not sent:
        across.quit("broken", f"rank {src} was lost in the middle of a broadcast")
    places = iter(sent[0][1])
    return map_tensors(lambda tensor: tensor.to("cpu" if next(places) else init().device, copy=True), sent[0][0])

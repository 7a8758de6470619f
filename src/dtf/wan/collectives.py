"""dtf's collectives across islands."""

from collections.abc import Callable
from typing import Any

import torch

from dtf.comm.batches import map_tensors, tensors_in
from dtf.comm.direct_collectives import Collectives, Group, refuse_to_scatter_number, require_divisible
from dtf.comm.leaves import describe, operation, summable, walk
from dtf.rpc.numbers import require_alike
from dtf.wan import process_group
from dtf.wan.client import RoundClient


class WanCollectives(Collectives):
    """Each collective is one round, as the members may change between two. The only group is the whole job."""

    def __init__(self, client: RoundClient) -> None:
        super().__init__(client.world)
        self._client = client

    def all_reduce(self, what: str, value: Any, op: str, group: Group) -> Any:
        reduction = "sum" if op == "mean" else op
        reduce_numbers = operation(reduction)[1]

        def join(column: list[Any]) -> Any:
            if isinstance(column[0], torch.Tensor):
                return process_group.reduce_in_order(reduction.upper(), [summable(term, op) for term in column])
            return reduce_numbers(column)

        total, ranks = self._join_leaves(what, value, join, ragged=False)
        return walk(total, lambda _, leaf: leaf / ranks) if op == "mean" else total

    def all_gather(self, what: str, value: Any, group: Group) -> Any:
        def join(column: list[Any]) -> Any:
            if isinstance(column[0], torch.Tensor):
                return torch.cat([torch.atleast_1d(part.cpu()) for part in column])
            return column

        return self._join_leaves(what, value, join, ragged=True)[0]

    def reduce_scatter(self, what: str, value: Any, op: str, group: Group) -> Any:
        size = self.size(group)

        def own_part(_: str, total: Any) -> torch.Tensor:
            if not isinstance(total, torch.Tensor):
                refuse_to_scatter_number()
            require_divisible(total, size)
            return total.chunk(size)[min(self._world.rank, size - 1)].clone()

        return walk(self.all_reduce(what, value, op, group), own_part)

    def broadcast(
        self, value: Any, paths: list[str], src: int, members: list[int], group: Group
    ) -> tuple[Any, list[str]]:
        mine = []
        if self._world.rank == src:
            mine = [value, paths, [tensor.is_cpu for tensor in tensors_in(value)]]
        sent = self._client.gather_and_broadcast(f"broadcast(src={src})", mine, lambda lists: max(lists, key=len))
        if not sent:
            self._client.quit("broken", f"rank {src} was lost in the middle of a broadcast")
        value, paths, on_cpu = sent
        devices = iter("cpu" if is_cpu else self._world.device for is_cpu in on_cpu)
        return map_tensors(lambda tensor: tensor.to(next(devices), copy=True), value), paths

    def barrier(self, group: Group) -> None:
        if self.size(group) == self._world.size:
            self._client.gather_and_broadcast("barrier", None, lambda _: None)
        else:  # Such as a group of a layout's mesh, which lies within this island.
            super().barrier(group)

    def _join_leaves(self, what: str, value: Any, join: Callable[[list[Any]], Any], *, ragged: bool) -> Any:
        """`value` with each leaf replaced by `join` of all ranks' leaves, and the number of ranks that took part."""
        leaves, kinds, numbers = describe(what, value, ragged)
        pairs = zip(leaves.values(), numbers, strict=True)
        mine = [leaf if isinstance(leaf, torch.Tensor) else number for leaf, number in pairs]

        def merge(sent: list[Any]) -> Any:
            require_alike(what, sent)
            columns = zip(*(theirs for _, (_, theirs) in sent), strict=True)
            return [sent[0][0], [sum(ranks for _, (ranks, _) in sent), [join(list(column)) for column in columns]]]

        within_island = None if ragged else merge
        _, (ranks, results) = self._client.gather_and_broadcast(what, [kinds, [1, mine]], merge, within_island)
        for path, result in zip(leaves, results, strict=True):
            leaves[path] = result.to(leaves[path].device, copy=True) if isinstance(result, torch.Tensor) else result
        return walk(value, lambda path, _: leaves[path]), ranks

"""The forward pass of dtf's collectives, among ranks that reach each other directly.

Each begins on the control plane, where the ranks compare shapes. Numbers travel in that exchange; only tensors go
through the backend.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import torch
import torch.distributed as dist

from dtf.comm import compat, messages
from dtf.comm.batches import as_bytes
from dtf.comm.leaves import describe, operation, summable, walk
from dtf.errors import UsageError
from dtf.rpc import control, serialization
from dtf.rpc.numbers import require_alike

if TYPE_CHECKING:
    from dtf.comm.world import World

Group = dist.ProcessGroup | None


class Collectives:
    """Computes the results of the functions of the same names in `collectives.py`. `what` names the call in errors."""

    def __init__(self, world: "World") -> None:
        self._world = world

    def rank(self, group: Group) -> int:
        return self._world.rank if group is None else dist.get_rank(group)

    def size(self, group: Group) -> int:
        size = self._world.size if group is None else dist.get_world_size(group)
        if size < 1:
            raise UsageError(f"Rank {self._world.rank} is not in that group. Call the collective on its members only.")
        return size

    def all_reduce(self, what: str, value: Any, op: str, group: Group) -> Any:
        reduce_op, reduce_numbers = operation(op)

        def reduce(tensor: torch.Tensor, _: Any) -> torch.Tensor:
            result = self._to_backend(summable(tensor, op))
            if self.size(group) > 1:
                dist.all_reduce(result, reduce_op, group)
            return self._finish(result, op, group).to(tensor.device)

        return self._map_leaves(what, value, group, reduce, reduce_numbers)

    def all_gather(self, what: str, value: Any, group: Group) -> Any:
        def gather(tensor: torch.Tensor, lengths: list[int]) -> torch.Tensor:
            mine = self._to_backend(torch.atleast_1d(tensor))
            longest = max(lengths)
            if len(lengths) == 1 or not longest:
                return mine.to(tensor.device)
            if len(mine) < longest:
                mine = torch.cat([mine, mine.new_zeros(longest - len(mine), *mine.shape[1:])])
            result = mine.new_empty(len(lengths) * longest, *mine.shape[1:])
            compat.all_gather_into(as_bytes(result), as_bytes(mine), group)
            if min(lengths) < longest:
                result = torch.cat([part[:length] for part, length in zip(result.split(longest), lengths, strict=True)])
            return result.to(tensor.device)

        return self._map_leaves(what, value, group, gather, list, ragged=True)

    def reduce_scatter(self, what: str, value: Any, op: str, group: Group) -> Any:
        reduce_op, size = operation(op)[0], self.size(group)

        def scatter(tensor: torch.Tensor, _: Any) -> torch.Tensor:
            require_divisible(tensor, size)
            whole = self._to_backend(summable(tensor, op))
            if size == 1:
                return self._finish(whole, op, group).to(tensor.device)
            result = whole.new_empty(len(whole) // size, *whole.shape[1:])
            compat.reduce_scatter_into(result, whole, reduce_op, group)
            return self._finish(result, op, group).to(tensor.device)

        return self._map_leaves(what, value, group, scatter, lambda _: refuse_to_scatter_number())

    def broadcast(
        self, value: Any, paths: list[str], src: int, members: list[int], group: Group
    ) -> tuple[Any, list[str]]:
        """The source's `value`, and its `paths`, which are those of the tensors that require a gradient."""
        is_source, arrays = self._world.rank == src, dict[str, Any]()
        outline = serialization.flatten(value, "the value", arrays) if is_source else None
        tensors = {name: torch.from_numpy(a.copy()) if isinstance(a, np.ndarray) else a for name, a in arrays.items()}
        shapes = {
            name: [serialization.flatten(t.dtype, name, {}), list(t.shape), t.is_cpu] for name, t in tensors.items()
        }
        what, source = f"broadcast(src={src})", members.index(src)
        outline, shapes, paths = self._agree(what, [outline, shapes, paths], group, lambda sent: sent[source])
        for name, (dtype, shape, on_cpu) in shapes.items():
            if is_source:
                tensor = self._to_backend(tensors[name])
            else:
                tensor = torch.empty(shape, dtype=serialization.restore(dtype, {}), device=self._world.device)
            if len(members) > 1 and tensor.numel():
                dist.broadcast(as_bytes(tensor), src, group)
            tensors[name] = tensor.cpu() if on_cpu else tensor
        return serialization.restore(outline, tensors), paths

    def barrier(self, group: Group) -> None:
        self._agree("barrier", None, group, lambda _: None)

    def _map_leaves(
        self,
        what: str,
        value: Any,
        group: Group,
        on_tensor: Callable[[torch.Tensor, Any], torch.Tensor],
        on_numbers: Callable[[list[Any]], Any],
        ragged: bool = False,
    ) -> Any:
        leaves, kinds, numbers = describe(what, value, ragged)

        def decide(sent: list[Any]) -> list[Any]:
            require_alike(what, sent)
            columns = map(list, zip(*(theirs for _, theirs in sent), strict=True))
            return [
                (column if ragged else None) if isinstance(leaf, torch.Tensor) else on_numbers(column)
                for leaf, column in zip(leaves.values(), columns, strict=True)
            ]

        for path, answer in zip(leaves, self._agree(what, [kinds, numbers], group, decide), strict=True):
            leaves[path] = on_tensor(leaves[path], answer) if isinstance(leaves[path], torch.Tensor) else answer
        return walk(value, lambda path, _: leaves[path])

    def _agree(self, what: str, value: Any, group: Group, decide: Callable[[list[Any]], Any]) -> Any:
        if self.size(group) == self._world.size:
            return control.current().gather_and_broadcast(what, value, decide)
        return decide(messages.all_gather(value, group, self._world.device))

    def _finish(self, total: torch.Tensor, op: str, group: Group) -> torch.Tensor:
        return total / self.size(group) if op == "mean" else total

    def _to_backend(self, tensor: torch.Tensor) -> torch.Tensor:
        device = self._world.device if self._world.size > 1 else tensor.device
        return tensor.detach().to(device, copy=True, memory_format=torch.contiguous_format)


def require_divisible(tensor: torch.Tensor, size: int) -> None:
    """Raise unless `reduce_scatter` can cut `tensor` into `size` parts."""
    if tensor.dim() == 0 or len(tensor) % size:
        raise UsageError(f"reduce_scatter cannot cut shape {list(tensor.shape)} into {size} equal parts. Pad it.")


def refuse_to_scatter_number() -> NoReturn:
    raise UsageError("reduce_scatter cannot cut a single number into parts. Use all_reduce, or a tensor.")

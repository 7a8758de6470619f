"""A process group whose collectives are one round each. In a job that has rounds, it is torch's default one."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dtf.comm import compat
from dtf.errors import UsageError
from dtf.wan.client import RoundClient

NAME = "rounds"
_OPS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


def make_default(client: RoundClient) -> None:
    """Make a group of the whole job torch's default group."""
    dist.Backend.register_backend(
        NAME, lambda *_: WanProcessGroup(client), extended_api=True, devices=["cpu", "cuda", "xpu"]
    )
    with compat.no_device_bound():
        compat.replace_default_group(dist.new_group(backend=NAME), client.world.size)


def reduce_in_order(op: str, tensors: list[Tensor]) -> Tensor:
    """Reduce on the CPU from first to last, so that every island gets the same bits."""
    return functools.reduce(_OPS[op], [tensor.detach().cpu() for tensor in tensors])


def _blocking(collective: Callable[..., None]) -> Any:
    """Make a collective that fills in its first argument return a finished `Work`, as torch expects."""

    def run(group: "WanProcessGroup", result: Any = None, *args: Any, **options: Any) -> Any:
        with torch.no_grad():
            collective(group, result, *args, **options)
        future: torch.futures.Future[Any] = torch.futures.Future()
        future.set_result(result if isinstance(result, list | Tensor) else [])
        return compat.work_of(future)

    return run


class WanProcessGroup(dist.ProcessGroup):
    """Implements torch's collectives by rounds. It has no point-to-point messages."""

    def __init__(self, client: RoundClient) -> None:
        super().__init__(client.world.rank, client.world.size)  # type: ignore[call-arg]
        self._client = client

    def rank(self) -> int:
        return int(self._client.world.rank)

    def size(self) -> int:
        return int(self._client.world.size)

    def getBackendName(self) -> str:
        return NAME

    @property
    def group_name(self) -> Any:
        return compat.group_name(self)

    @_blocking
    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> None:
        _fill(tensors, self._reduce("all_reduce", tensors, opts))

    @_blocking
    def reduce(self, tensors: list[Tensor], opts: Any) -> None:
        totals = self._reduce("reduce", tensors, opts)
        _fill(tensors, totals if self.rank() == opts.rootRank else tensors)

    @_blocking
    def reduce_scatter_single(self, output: Tensor, whole: Tensor, opts: Any = None) -> None:
        _fill([output], [self._own_part(self._reduce("reduce_scatter", [whole], opts)[0].reshape(self.size(), -1))])

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None) -> Any:  # type: ignore[override]
        return self.reduce_scatter_single(outputs[0], torch.stack(inputs[0]), opts)

    @_blocking
    def broadcast(self, tensors: list[Tensor], opts: Any = None) -> None:
        _fill(tensors, self._from_root("broadcast", opts.rootRank if opts else 0, tensors))

    @_blocking
    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> None:
        _fill(outputs, [self._own_part(self._from_root("scatter", opts.rootRank, inputs)[0])])

    @_blocking
    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> None:
        for parts, values in zip(outputs, zip(*self._gather("all_gather", inputs), strict=True), strict=True):
            _fill(parts, values)

    @_blocking
    def all_gather_single(self, output: Tensor, mine: Tensor, opts: Any = None) -> None:
        _fill([output], [torch.stack([part.cpu() for part in self._gather("all_gather", mine)])])

    @_blocking
    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> None:
        values = self._gather("gather", inputs[0])
        if self.rank() == opts.rootRank:
            _fill(outputs[0], values)

    @_blocking
    def all_to_all_single(self, output: Tensor, whole: Tensor, _: list[int], sent: list[int], opts: Any = None) -> None:
        parts = list(whole.split(sent or len(whole) // self.size()))
        _fill([output], [torch.cat([self._own_part(theirs) for theirs in self._gather("all_to_all", parts)])])

    @_blocking
    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> None:
        _fill(outputs, [self._own_part(theirs) for theirs in self._gather("all_to_all", inputs)])

    @_blocking
    def barrier(self, _: Any = None, **options: Any) -> None:
        self._client.gather_and_broadcast("torch's barrier")

    def send(self, *_: Any) -> Any:
        raise UsageError("Every island takes part in a round, so none can send to one other. Use broadcast.")

    recv = recv_anysource = send  # type: ignore[assignment]
    allreduce_coalesced = allreduce
    # Their names before torch 2.13.
    _allgather_base, _reduce_scatter_base, alltoall_base = all_gather_single, reduce_scatter_single, all_to_all_single

    def _own_part(self, parts: Any) -> Any:
        return parts[min(self.rank(), len(parts) - 1)]  # An island that replays may have borrowed a rank too many.

    def _reduce(self, name: str, tensors: list[Tensor], opts: Any) -> list[Tensor]:
        wanted = opts.reduceOp if opts else dist.ReduceOp.SUM
        if (op := next((known for known in _OPS if wanted == getattr(dist.ReduceOp, known)), None)) is None:
            raise UsageError("Rounds have no such reduction. Use a sum, a mean, a product, min or max.")

        def merge(sent: list[Any]) -> list[Any]:
            columns = zip(*(theirs for _, theirs in sent), strict=True)
            return [sum(ranks for ranks, _ in sent), [reduce_in_order(op, list(column)) for column in columns]]

        what = f"torch's {name}({op}) of {[(str(t.dtype), *t.shape) for t in tensors]}"
        ranks, totals = self._client.gather_and_broadcast(what, [1, tensors], merge, merge)
        return [total / ranks for total in totals] if op == "AVG" else list(totals)

    def _gather(self, name: str, value: Any) -> list[Any]:
        values: list[Any] = self._client.gather_and_broadcast(f"torch's {name}", value)
        if len(values) < self.size():
            self._client.quit("broken", f"an island was lost in the middle of torch's {name}")
        return values

    def _from_root(self, name: str, root: int, value: Any) -> Any:
        mine = [value] if self.rank() == root else []
        sent = self._client.gather_and_broadcast(f"torch's {name} from rank {root}", mine)
        if not any(sent):
            self._client.quit("broken", f"rank {root} was lost in the middle of torch's {name}")
        return next(filter(None, sent))[0]


def _fill(tensors: list[Tensor], values: Any) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        tensor.data.copy_(value.reshape(tensor.shape))  # As with torch's own backends, autograd does not see it.

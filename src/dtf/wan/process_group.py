"""A process group whose collectives are one round each. In a job that has rounds, it is torch's default one."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dtf.comm import compat
from dtf.comm.islands import Islands
from dtf.errors import UsageError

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


def make_default(islands: Islands) -> None:
    dist.Backend.register_backend(NAME, lambda *_: Group(islands), extended_api=True, devices=["cpu", "cuda", "xpu"])
    with compat.no_device_bound():
        compat.replace_default_group(dist.new_group(backend=NAME), islands.world.size)


def reduce_all(op: str, tensors: list[Tensor]) -> Tensor:
    """In their order, so that every island gets the same bits."""
    return functools.reduce(_OPS[op], [it.detach().cpu() for it in tensors])


def _done(collective: Callable[..., None]) -> Any:
    """It has ended when it returns. Its result is its first argument."""

    def run(group: "Group", result: Any = None, *args: Any, **options: Any) -> Any:
        with torch.no_grad():
            collective(group, result, *args, **options)
        future: torch.futures.Future[Any] = torch.futures.Future()
        future.set_result(result if isinstance(result, list | Tensor) else [])
        return compat.work_of(future)

    return run


class Group(dist.ProcessGroup):
    def __init__(self, islands: Islands) -> None:
        super().__init__(islands.world.rank, islands.world.size)  # type: ignore[call-arg]
        self._islands = islands

    def rank(self) -> int:
        return int(self._islands.world.rank)

    def size(self) -> int:
        return int(self._islands.world.size)

    def getBackendName(self) -> str:
        return NAME

    @property
    def group_name(self) -> Any:
        return compat.group_name(self)

    @_done
    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> None:
        _fill(tensors, self._reduce("all_reduce", tensors, opts))

    @_done
    def reduce(self, tensors: list[Tensor], opts: Any) -> None:
        totals = self._reduce("reduce", tensors, opts)
        _fill(tensors, totals if self.rank() == opts.rootRank else tensors)

    @_done
    def reduce_scatter_single(self, output: Tensor, whole: Tensor, opts: Any = None) -> None:
        _fill([output], [self._mine(self._reduce("reduce_scatter", [whole], opts)[0].reshape(self.size(), -1))])

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None) -> Any:  # type: ignore[override]
        return self.reduce_scatter_single(outputs[0], torch.stack(inputs[0]), opts)

    @_done
    def broadcast(self, tensors: list[Tensor], opts: Any = None) -> None:
        _fill(tensors, self._from("broadcast", opts.rootRank if opts else 0, tensors))

    @_done
    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> None:
        _fill(outputs, [self._mine(self._from("scatter", opts.rootRank, inputs)[0])])

    @_done
    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> None:
        for parts, values in zip(outputs, zip(*self._all("all_gather", inputs), strict=True), strict=True):
            _fill(parts, values)

    @_done
    def all_gather_single(self, output: Tensor, mine: Tensor, opts: Any = None) -> None:
        _fill([output], [torch.stack([it.cpu() for it in self._all("all_gather", mine)])])

    @_done
    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> None:
        values = self._all("gather", inputs[0])
        if self.rank() == opts.rootRank:
            _fill(outputs[0], values)

    @_done
    def all_to_all_single(self, output: Tensor, whole: Tensor, _: list[int], sent: list[int], opts: Any = None) -> None:
        parts = list(whole.split(sent or len(whole) // self.size()))
        _fill([output], [torch.cat([self._mine(theirs) for theirs in self._all("all_to_all", parts)])])

    @_done
    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> None:
        _fill(outputs, [self._mine(theirs) for theirs in self._all("all_to_all", inputs)])

    @_done
    def barrier(self, _: Any = None, **options: Any) -> None:
        self._islands.meet("torch's barrier")

    def send(self, *_: Any) -> Any:
        raise UsageError("Every island takes part in a round, so none can send to one other. Use broadcast.")

    recv = recv_anysource = send  # type: ignore[assignment]
    allreduce_coalesced = allreduce
    # Their names before torch 2.13.
    _allgather_base, _reduce_scatter_base, alltoall_base = all_gather_single, reduce_scatter_single, all_to_all_single

    def _mine(self, parts: Any) -> Any:
        return parts[min(self.rank(), len(parts) - 1)]  # An island that replays may have borrowed a rank too many.

    def _reduce(self, name: str, tensors: list[Tensor], opts: Any) -> list[Tensor]:
        wanted = opts.reduceOp if opts else dist.ReduceOp.SUM
        if (op := next((it for it in _OPS if wanted == getattr(dist.ReduceOp, it)), None)) is None:
            raise UsageError("Rounds have no such reduction. Use a sum, a mean, a product, min or max.")

        def merge(sent: list[Any]) -> list[Any]:
            columns = zip(*(theirs for _, theirs in sent), strict=True)
            return [sum(ranks for ranks, _ in sent), [reduce_all(op, list(column)) for column in columns]]

        what = f"torch's {name}({op}) of {[(str(it.dtype), *it.shape) for it in tensors]}"
        ranks, totals = self._islands.combine(what, [1, tensors], merge, merge)
        return [it / ranks for it in totals] if op == "AVG" else list(totals)

    def _all(self, name: str, value: Any) -> list[Any]:
        values: list[Any] = self._islands.meet(f"torch's {name}", value)
        if len(values) < self.size():
            self._islands.quit("broken", f"an island was lost in the middle of torch's {name}")
        return values

    def _from(self, name: str, root: int, value: Any) -> Any:
        sent = self._islands.meet(f"torch's {name} from rank {root}", [value] * (self.rank() == root))
        if not any(sent):
            self._islands.quit("broken", f"rank {root} was lost in the middle of torch's {name}")
        return next(filter(None, sent))[0]


def _fill(tensors: list[Tensor], values: Any) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        tensor.data.copy_(value.reshape(tensor.shape))  # As with torch's own backends, autograd does not see it.

"""A process group on mpi4py, for the many builds of torch that have no MPI of their own.

Collectives block, and go through the host's memory, so any MPI library will do.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dtf.comm import compat
from dtf.errors import UsageError

#: Torch keeps "mpi" for its own.
NAME = "mpi4py"
#: MPI 3 counts in 32 bits.
_MOST = 1 << 30


def register(world: Any) -> None:
    """Make NAME a backend, on the communicator `world`."""

    def create(group: Any, _: Any) -> "Group":
        ranks = list(group.global_ranks_in_group)
        return Group(world.Create_group(world.group.Incl(ranks)) if ranks else world.Dup())

    dist.Backend.register_backend(NAME, create, extended_api=True, devices=["cpu", "cuda", "xpu"])


class Group(dist.ProcessGroup):
    def __init__(self, comm: Any) -> None:
        from mpi4py import MPI

        super().__init__(comm.rank, comm.size)  # type: ignore[call-arg]
        self._comm = comm
        self._mpi = MPI

    def getBackendName(self) -> str:
        return NAME

    @property
    def group_name(self) -> Any:
        return compat.group_name(self)

    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> Any:  # type: ignore[override]
        for tensor in tensors:
            with _on_host(tensor, _arithmetic(tensor)) as host:
                for part in host.split(_MOST):
                    self._comm.Allreduce(self._mpi.IN_PLACE, part.numpy(), self._op(opts))
                self._average(host, opts)
        return compat.finished_work(tensors)

    allreduce_coalesced = allreduce

    def reduce(self, tensors: list[Tensor], opts: Any) -> Any:  # type: ignore[override]
        return self.allreduce(tensors if self.rank() == opts.rootRank else [t.clone() for t in tensors], opts)

    def broadcast(self, tensors: list[Tensor], opts: Any = None) -> Any:  # type: ignore[override]
        for tensor in tensors:
            with _on_host(tensor) as host:
                for part in host.view(torch.uint8).split(_MOST):
                    self._comm.Bcast(part.numpy(), opts.rootRank if opts else 0)
        return compat.finished_work(tensors)

    def all_gather_single(self, output: Tensor, mine: Tensor, opts: Any = None) -> Any:
        sent = _bytes(mine)
        with _on_host(output) as host:
            # MPI forbids the overlap that torch allows.
            overlaps = mine.untyped_storage().data_ptr() == host.untyped_storage().data_ptr()
            self._comm.Allgather(sent.copy() if overlaps else sent, _bytes(host))
        return compat.finished_work([output])

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> Any:  # type: ignore[override]
        for parts, mine in zip(outputs, inputs, strict=True):
            with _joined(parts) as (whole, sizes):
                self._comm.Allgatherv(_bytes(mine), [whole, sizes])
        return compat.finished_work(outputs[0])

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Any:  # type: ignore[override]
        if self.rank() != opts.rootRank:
            self._comm.Gather(_bytes(inputs[0]), None, opts.rootRank)
            return compat.finished_work([])
        with _joined(outputs[0]) as (whole, _):
            self._comm.Gather(_bytes(inputs[0]), whole, opts.rootRank)
        return compat.finished_work(outputs[0])

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Any:  # type: ignore[override]
        whole = _bytes(torch.stack(inputs[0])) if self.rank() == opts.rootRank else None
        with _on_host(outputs[0]) as host:
            self._comm.Scatter(whole, _bytes(host), opts.rootRank)
        return compat.finished_work(outputs)

    def reduce_scatter_single(self, output: Tensor, whole: Tensor, opts: Any = None) -> Any:
        sent = whole.detach().to("cpu", _arithmetic(whole), copy=True).reshape(-1)
        with _on_host(output, sent.dtype) as host:
            self._comm.Reduce_scatter_block(sent.numpy(), host.numpy(), self._op(opts))
            self._average(host, opts)
        return compat.finished_work([output])

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None) -> Any:  # type: ignore[override]
        return self.reduce_scatter_single(outputs[0], torch.stack(inputs[0]), opts)

    def all_to_all_single(
        self, output: Tensor, whole: Tensor, output_rows: list[int], input_rows: list[int], opts: Any = None
    ) -> Any:
        def sizes(tensor: Tensor, rows: list[int]) -> list[int]:
            row_bytes = tensor.shape[1:].numel() * tensor.element_size()
            return [count * row_bytes for count in rows or [len(tensor) // self.size()] * self.size()]

        with _on_host(output) as host:
            self._comm.Alltoallv([_bytes(whole), sizes(whole, input_rows)], [_bytes(host), sizes(output, output_rows)])
        return compat.finished_work([output])

    def barrier(self, opts: Any = None) -> Any:
        self._comm.Barrier()
        return compat.finished_work([])

    def send(self, tensors: list[Tensor], peer: int, tag: int = 0) -> Any:
        return _Pending(self._comm.Isend(_bytes(tensors[0]), peer, tag), lambda: None)

    def recv(self, tensors: list[Tensor], peer: int, tag: int = 0) -> Any:
        host = torch.empty(tensors[0].shape, dtype=tensors[0].dtype)
        return _Pending(self._comm.Irecv(_bytes(host), peer, tag), lambda: tensors[0].detach().copy_(host))

    # Their names before torch 2.13.
    _allgather_base = all_gather_single  # type: ignore[assignment]
    _reduce_scatter_base = reduce_scatter_single  # type: ignore[assignment]
    alltoall_base = all_to_all_single  # type: ignore[assignment]

    def _op(self, opts: Any) -> Any:
        wanted, ops = opts.reduceOp if opts else dist.ReduceOp.SUM, dist.ReduceOp
        numeric = [(ops.SUM, "SUM"), (ops.AVG, "SUM"), (ops.PRODUCT, "PROD"), (ops.MIN, "MIN"), (ops.MAX, "MAX")]
        for op, name in [*numeric, (ops.BAND, "BAND"), (ops.BOR, "BOR"), (ops.BXOR, "BXOR")]:
            if wanted == op:
                return getattr(self._mpi, name)
        raise UsageError("The mpi backend has no such reduction. Use a sum, a mean, a product, min or max.")

    def _average(self, host: Tensor, opts: Any) -> None:
        if opts and opts.reduceOp == dist.ReduceOp.AVG:
            host.div_(self.size(), rounding_mode=None if host.is_floating_point() else "trunc")


class _Pending(dist.Work):
    def __init__(self, request: Any, then: Callable[[], object]) -> None:
        super().__init__()
        self._request, self._then = request, then

    def wait(self, timeout: Any = None) -> bool:
        self._request.Wait()
        self._then()
        self._then = lambda: None
        return True


def _arithmetic(tensor: Tensor) -> torch.dtype:
    """The type in which MPI can add it up."""
    if tensor.is_floating_point() and tensor.element_size() < 4:
        return torch.float32
    return torch.int32 if tensor.dtype == torch.bool else tensor.dtype


def _bytes(tensor: Tensor) -> Any:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()


@contextmanager
def _on_host(tensor: Tensor, dtype: torch.dtype | None = None) -> Iterator[Tensor]:
    """The tensor, flat and in the host's memory. If that took a copy, changes are copied back."""
    tensor = tensor.detach()
    host = tensor.to("cpu", dtype).contiguous()
    yield host.view(-1)
    if host is not tensor:
        tensor.copy_(host)


@contextmanager
def _joined(parts: list[Tensor]) -> Iterator[tuple[Any, list[int]]]:
    """Bytes to receive `parts` in, one after the other, and each one's share of them."""
    whole = torch.empty(sum(part.numel() for part in parts), dtype=parts[0].dtype)
    yield _bytes(whole), [part.nbytes for part in parts]
    for part, values in zip(parts, whole.split([part.numel() for part in parts]), strict=True):
        part.detach().copy_(values.view(part.shape))

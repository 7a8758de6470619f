"""A process group on mpi4py, for the many builds of torch that have no MPI of their own.

One thread makes every MPI call, in the order of asking, and on the host's memory. So any MPI library will do, and
an asynchronous collective really returns at once, which dtf's buckets rely on.
"""

import functools
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dtf.comm import compat
from dtf.comm.batches import raw_bytes, tensors_in
from dtf.errors import UsageError

#: Torch keeps "mpi" for its own.
NAME = "mpi4py"
#: MPI 3 counts in 32 bits.
_MAX_COUNT = 1 << 30

_tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()


def register(world: Any) -> None:
    """Make NAME a backend, on the communicator `world`."""

    def serve() -> None:
        while True:
            _tasks.get()()

    def create(group: Any, _: Any) -> "MPIProcessGroup":
        ranks = list(group.global_ranks_in_group)
        work = _Work(lambda: world.Create_group(world.group.Incl(ranks)) if ranks else world.Dup())
        return MPIProcessGroup(work.value())

    threading.Thread(target=serve, daemon=True).start()
    dist.Backend.register_backend(NAME, create, extended_api=True, devices=["cpu", "cuda", "xpu"])


class _Work(dist.Work):
    """A task on MPI's thread."""

    def __init__(self, task: Callable[[], Any], device: torch.device | None = None) -> None:
        super().__init__()
        self._future: torch.futures.Future[Any] = torch.futures.Future()
        stream = torch.accelerator.current_stream(device) if device and device.type != "cpu" else None

        def run() -> None:
            try:
                if stream is not None:  # Copies then wait for what the caller has queued.
                    torch.accelerator.set_stream(stream)
                self._future.set_result(task())
            except Exception as error:
                self._future.set_exception(error)

        _tasks.put(run)

    def value(self) -> Any:
        return self._future.wait()

    def wait(self, timeout: Any = None) -> bool:
        self.value()
        return True

    def is_completed(self) -> bool:
        return self._future.done()

    def get_future(self) -> Any:
        return self._future


class _Transfer(dist.Work):
    """A send or a receive. It holds up MPI's thread only once it is waited for, so two can cross."""

    def __init__(self, start: Callable[[], Any], then: Callable[[], object], device: torch.device) -> None:
        super().__init__()
        self._request = _Work(start, device).value()
        self._then = functools.cache(then)

    def wait(self, timeout: Any = None) -> bool:
        _Work(self._request.Wait).value()
        self._then()
        return True


def _queued(collective: Callable[..., None]) -> Any:
    """Run a collective on MPI's thread. Its result is its first argument."""

    def start(*args: Any, **options: Any) -> _Work:
        tensors = tensors_in(args[1:2])

        def task() -> list[Tensor]:
            collective(*args, **options)
            return tensors

        return _Work(task, next((tensor.device for tensor in tensors_in(args)), None))

    return start


class MPIProcessGroup(dist.ProcessGroup):
    """Torch's ProcessGroup interface on an mpi4py communicator."""

    def __init__(self, comm: Any) -> None:
        from mpi4py import MPI

        super().__init__(comm.rank, comm.size)  # type: ignore[call-arg]
        self._comm, self._mpi = comm, MPI

    def getBackendName(self) -> str:
        return NAME

    @property
    def group_name(self) -> Any:
        return compat.group_name(self)

    @_queued
    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> None:
        for tensor in tensors:
            with _on_host(tensor, _reduction_dtype(tensor)) as host:
                for part in host.split(_MAX_COUNT):
                    self._comm.Allreduce(self._mpi.IN_PLACE, part.numpy(), self._op(opts))
                self._average(host, opts)

    def reduce(self, tensors: list[Tensor], opts: Any) -> Any:  # type: ignore[override]
        return self.allreduce(tensors if self.rank() == opts.rootRank else [t.clone() for t in tensors], opts)

    @_queued
    def broadcast(self, tensors: list[Tensor], opts: Any = None) -> None:
        for tensor in tensors:
            with _on_host(tensor) as host:
                for part in host.view(torch.uint8).split(_MAX_COUNT):
                    self._comm.Bcast(part.numpy(), opts.rootRank if opts else 0)

    @_queued
    def all_gather_single(self, output: Tensor, mine: Tensor, opts: Any = None) -> None:
        with _on_host(output) as host:
            # MPI forbids the overlap that torch allows.
            overlaps = mine.untyped_storage().data_ptr() == host.untyped_storage().data_ptr()
            self._comm.Allgather(raw_bytes(mine.clone() if overlaps else mine), raw_bytes(host))

    @_queued
    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> None:
        for parts, mine in zip(outputs, inputs, strict=True):
            with _joined(parts) as whole:
                self._comm.Allgatherv(raw_bytes(mine), [whole, [part.nbytes for part in parts]])

    @_queued
    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> None:
        if self.rank() != opts.rootRank:
            self._comm.Gather(raw_bytes(inputs[0]), None, opts.rootRank)
            return
        with _joined(outputs[0]) as whole:
            self._comm.Gather(raw_bytes(inputs[0]), whole, opts.rootRank)

    @_queued
    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> None:
        whole = raw_bytes(torch.stack(inputs[0])) if self.rank() == opts.rootRank else None
        with _on_host(outputs[0]) as host:
            self._comm.Scatter(whole, raw_bytes(host), opts.rootRank)

    @_queued
    def reduce_scatter_single(self, output: Tensor, whole: Tensor, opts: Any = None) -> None:
        sent = whole.detach().to("cpu", _reduction_dtype(whole), copy=True).reshape(-1)
        with _on_host(output, sent.dtype) as host:
            self._comm.Reduce_scatter_block(sent.numpy(), host.numpy(), self._op(opts))
            self._average(host, opts)

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None) -> Any:  # type: ignore[override]
        return self.reduce_scatter_single(outputs[0], torch.stack(inputs[0]), opts)

    @_queued
    def all_to_all_single(
        self, output: Tensor, whole: Tensor, got: list[int], sent: list[int], opts: Any = None
    ) -> None:
        def sizes(tensor: Tensor, rows: list[int]) -> list[int]:
            row_bytes = tensor.shape[1:].numel() * tensor.element_size()
            return [count * row_bytes for count in rows or [len(tensor) // self.size()] * self.size()]

        with _on_host(output) as host:
            self._comm.Alltoallv([raw_bytes(whole), sizes(whole, sent)], [raw_bytes(host), sizes(output, got)])

    @_queued
    def barrier(self, opts: Any = None) -> None:
        self._comm.Barrier()

    def send(self, tensors: list[Tensor], peer: int, tag: int = 0) -> Any:
        return _Transfer(lambda: self._comm.Isend(raw_bytes(tensors[0]), peer, tag), lambda: None, tensors[0].device)

    def recv(self, tensors: list[Tensor], peer: int, tag: int = 0) -> Any:
        target, host = tensors[0].detach(), torch.empty(tensors[0].shape, dtype=tensors[0].dtype)
        return _Transfer(lambda: self._comm.Irecv(raw_bytes(host), peer, tag), lambda: target.copy_(host), host.device)

    allreduce_coalesced = allreduce
    # Their names before torch 2.13.
    _allgather_base, _reduce_scatter_base, alltoall_base = all_gather_single, reduce_scatter_single, all_to_all_single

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


def _reduction_dtype(tensor: Tensor) -> torch.dtype:
    """The type in which MPI can add it up."""
    if tensor.is_floating_point() and tensor.element_size() < 4:
        return torch.float32
    return torch.int32 if tensor.dtype == torch.bool else tensor.dtype


@contextmanager
def _on_host(tensor: Tensor, dtype: torch.dtype | None = None) -> Iterator[Tensor]:
    """The tensor, flat and in the host's memory. If that took a copy, changes are copied back."""
    tensor = tensor.data  # As with torch's own backends, autograd does not see the change.
    host = tensor.to("cpu", dtype).contiguous()
    yield host.view(-1)
    if host is not tensor:
        tensor.copy_(host)


@contextmanager
def _joined(parts: list[Tensor]) -> Iterator[Any]:
    """Bytes to receive `parts` in, one after the other."""
    whole = torch.empty(sum(part.numel() for part in parts), dtype=parts[0].dtype)
    yield raw_bytes(whole)
    for part, values in zip(parts, whole.split([part.numel() for part in parts]), strict=True):
        part.data.copy_(values.view(part.shape))

"""Activations and gradients between neighbouring stages.

Each direction between two ranks has a process group of its own, so that no send waits behind a receive. Shapes go
ahead of each activation, from host to host: every micro-batch may have its own, and no device is waited for.
"""

import queue
import threading
from collections import deque
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from dtf.comm.mesh import Mesh, group_among
from dtf.comm.world import island

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.int32, torch.bool)
_HEADER = 16


@dataclass(frozen=True)
class _Edge:
    peer: int
    forward: Any
    backward: Any
    shapes: Any


def most_unconfirmed(stages: int) -> int:
    """Sends beyond this many are waited for, to free their memory. The receiver never lags that far by need."""
    return 2 * stages + 2


class Links:
    def __init__(self, mesh: Mesh, stages: int) -> None:
        ranks, place = mesh.size("pipeline"), mesh.rank("pipeline")
        self._device, self._most = island().device, most_unconfirmed(stages)
        self._sending: dict[str, deque[Any]] = {"forward": deque(), "backward": deque()}
        # Gloo moves data only once its receiver has asked, and then by a thread that must wait for a core. So on
        # the CPU receives are posted early. Those of NCCL would occupy the device, and block its allocator.
        self._is_eager = self._device.type == "cpu"
        self._in_order = stages == ranks
        self._arrivals: queue.SimpleQueue[Any] | None = None
        self._gradients: deque[list[tuple[Any, torch.Tensor]]] = deque()
        #: The type of the weight that follows each gradient, if one does.
        self.weight_dtype: torch.dtype | None = None
        lines = mesh.lines("pipeline")
        line = next(line for line in lines if island().rank in line)
        for source in range(ranks if stages > ranks else ranks - 1):
            target = (source + 1) % ranks
            pairs = [(it[source], it[target]) for it in lines]
            groups = [
                group_among(pairs, on_host=use == "shapes", purpose=f"{use} {source}")
                for use in ("forward", "backward", "shapes")
            ]
            # NCCL connects two ranks at their first message, for which both must be there.
            probe = torch.zeros(1, device=self._device)
            if place == source:
                self._next = _Edge(line[target], *groups)
                dist.send(probe, line[target], groups[0])
                dist.recv(probe, line[target], groups[1])
            if place == target:
                self._previous = _Edge(line[source], *groups)
                dist.recv(probe, line[source], groups[0])
                dist.send(probe, line[source], groups[1])

    def send(self, activation: torch.Tensor, form: int) -> None:
        """`form` is a number that travels with it."""
        fields = [form, activation.requires_grad, _DTYPES.index(activation.dtype), activation.dim(), *activation.shape]
        header = torch.tensor(fields + [0] * (_HEADER - len(fields)), dtype=torch.int64, device="cpu")
        edge = self._next
        self._post("forward", edge.peer, (header, edge.shapes), (activation.detach().contiguous(), edge.forward))
        if self._is_eager and self._in_order and activation.requires_grad and torch.is_grad_enabled():
            self._ask_for_gradient(activation)

    def expect(self, count: int) -> None:
        """So many calls of `receive` will follow."""
        if self._is_eager and count:
            self._arrivals = queue.SimpleQueue()
            threading.Thread(target=self._receive_ahead, args=(count, self._arrivals), daemon=True).start()

    def receive(self) -> tuple[torch.Tensor, int]:
        arrival = self._receive() if self._arrivals is None else self._arrivals.get()
        if isinstance(arrival, Exception):
            raise arrival
        return arrival

    def _receive_ahead(self, count: int, arrivals: queue.SimpleQueue[Any]) -> None:
        try:
            for _ in range(count):
                arrivals.put(self._receive())
        except RuntimeError as error:
            arrivals.put(error)

    def _receive(self) -> tuple[torch.Tensor, int]:
        header = torch.empty(_HEADER, dtype=torch.int64, device="cpu")
        dist.recv(header, self._previous.peer, self._previous.shapes)
        form, has_gradient, dtype, dims, *shape = header.tolist()
        activation = torch.empty(shape[:dims], dtype=_DTYPES[dtype], device=self._device)
        dist.recv(activation, self._previous.peer, self._previous.forward)
        return activation.requires_grad_(bool(has_gradient)), form

    def send_gradient(self, gradient: torch.Tensor, weight: float | torch.Tensor) -> None:
        tensors = [gradient.contiguous()]
        if self.weight_dtype is not None:
            tensors.append(torch.zeros(1, dtype=self.weight_dtype, device=self._device) + weight)
        self._post("backward", self._previous.peer, *((tensor, self._previous.backward) for tensor in tensors))

    def receive_gradient(self, like: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        if not self._gradients:
            self._ask_for_gradient(like)
        receives = self._gradients.popleft()
        for work, _ in receives:
            work.wait()
        return receives[0][1], None if self.weight_dtype is None else receives[1][1]

    def flush(self) -> None:
        self._arrivals = None
        for sends in self._sending.values():
            self._confirm(sends, 0)

    def _ask_for_gradient(self, like: torch.Tensor) -> None:
        tensors = [torch.empty_like(like, memory_format=torch.contiguous_format)]
        if self.weight_dtype is not None:
            tensors.append(torch.empty(1, dtype=self.weight_dtype, device=self._device))
        self._gradients.append(
            [(dist.irecv(tensor, self._next.peer, self._next.backward), tensor) for tensor in tensors]
        )

    def _post(self, direction: str, peer: int, *messages: tuple[torch.Tensor, Any]) -> None:
        self._sending[direction].append([(dist.isend(tensor, peer, group), tensor) for tensor, group in messages])
        self._confirm(self._sending[direction], self._most)

    @staticmethod
    def _confirm(sends: deque[Any], leave: int) -> None:
        while len(sends) > leave:
            for work, _ in sends.popleft():
                work.wait()

"""Activations and gradients between neighbouring stages.

Each direction between two ranks has a process group of its own, so that no send waits behind a receive. Shapes go
ahead of each activation, from host to host: every micro-batch may have its own, and no device is waited for.
"""

from collections import deque
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from dtf.comm.mesh import Mesh, group_among
from dtf.comm.world import init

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
        self._device, self._most = init().device, most_unconfirmed(stages)
        self._sending: dict[str, deque[Any]] = {"forward": deque(), "backward": deque()}
        lines = mesh.lines("pipeline")
        line = next(line for line in lines if init().rank in line)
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

    def receive(self) -> tuple[torch.Tensor, int]:
        header = torch.empty(_HEADER, dtype=torch.int64, device="cpu")
        dist.recv(header, self._previous.peer, self._previous.shapes)
        form, has_gradient, dtype, dims, *shape = header.tolist()
        activation = torch.empty(shape[:dims], dtype=_DTYPES[dtype], device=self._device)
        dist.recv(activation, self._previous.peer, self._previous.forward)
        return activation.requires_grad_(bool(has_gradient)), form

    def send_gradient(self, gradient: torch.Tensor) -> None:
        self._post("backward", self._previous.peer, (gradient.contiguous(), self._previous.backward))

    def receive_gradient(self, like: torch.Tensor) -> torch.Tensor:
        gradient = torch.empty_like(like, memory_format=torch.contiguous_format)
        dist.recv(gradient, self._next.peer, self._next.backward)
        return gradient

    def flush(self) -> None:
        for queue in self._sending.values():
            self._confirm(queue, 0)

    def _post(self, direction: str, peer: int, *messages: tuple[torch.Tensor, Any]) -> None:
        self._sending[direction].append([(dist.isend(tensor, peer, group), tensor) for tensor, group in messages])
        self._confirm(self._sending[direction], self._most)

    @staticmethod
    def _confirm(queue: deque[Any], leave: int) -> None:
        while len(queue) > leave:
            for work, _ in queue.popleft():
                work.wait()

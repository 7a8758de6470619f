"""Point-to-point transfer of activations and gradients between neighbouring pipeline stages.

Each direction between two ranks has a process group of its own, so that no send waits behind a receive. Shapes go
ahead of each activation, from host to host: every micro-batch may have its own, and no device is waited for.
"""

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
class _Neighbour:
    """A neighbouring stage's rank, and the process groups for activations, gradients and shapes."""

    peer: int
    forward: Any
    backward: Any
    shapes: Any


def most_unconfirmed(stages: int) -> int:
    """How many sends may be pending before the oldest is waited for, to free its memory.

    No schedule needs the receiver to lag that far.
    """
    return 2 * stages + 2


class PipelineP2P:
    """This rank's connections to the previous and next stage. Sends are asynchronous, and receives block."""

    def __init__(self, mesh: Mesh, stages: int) -> None:
        ranks, place = mesh.size("pipeline"), mesh.rank("pipeline")
        self._device, self._max_pending = island().device, most_unconfirmed(stages)
        self._sending: dict[str, deque[Any]] = {"forward": deque(), "backward": deque()}
        #: The type of the weight that follows each gradient, if one does.
        self.weight_dtype: torch.dtype | None = None
        lines = mesh.lines("pipeline")
        line = next(line for line in lines if island().rank in line)
        for source in range(ranks if stages > ranks else ranks - 1):
            target = (source + 1) % ranks
            pairs = [(line[source], line[target]) for line in lines]
            groups = [
                group_among(pairs, on_host=use == "shapes", purpose=f"{use} {source}")
                for use in ("forward", "backward", "shapes")
            ]
            # NCCL connects two ranks at their first message, for which both must be there.
            probe = torch.zeros(1, device=self._device)
            if place == source:
                self._next = _Neighbour(line[target], *groups)
                dist.send(probe, line[target], groups[0])
                dist.recv(probe, line[target], groups[1])
            if place == target:
                self._previous = _Neighbour(line[source], *groups)
                dist.recv(probe, line[source], groups[0])
                dist.send(probe, line[source], groups[1])

    def send(self, activation: torch.Tensor, form: int) -> None:
        """Send an activation to the next stage, with the number `form` that `Pass` describes."""
        fields = [form, activation.requires_grad, _DTYPES.index(activation.dtype), activation.dim(), *activation.shape]
        header = torch.tensor(fields + [0] * (_HEADER - len(fields)), dtype=torch.int64, device="cpu")
        edge = self._next
        self._post("forward", edge.peer, (header, edge.shapes), (activation.detach().contiguous(), edge.forward))

    def receive(self) -> tuple[torch.Tensor, int]:
        """The previous stage's next activation, and its `form`."""
        header = torch.empty(_HEADER, dtype=torch.int64, device="cpu")
        dist.recv(header, self._previous.peer, self._previous.shapes)
        form, has_gradient, dtype, dims, *shape = header.tolist()
        activation = torch.empty(shape[:dims], dtype=_DTYPES[dtype], device=self._device)
        dist.recv(activation, self._previous.peer, self._previous.forward)
        return activation.requires_grad_(bool(has_gradient)), form

    def send_gradient(self, gradient: torch.Tensor, weight: float | torch.Tensor) -> None:
        """Send a gradient to the previous stage, and its micro-batch's weight if `weight_dtype` is set."""
        tensors = [gradient.contiguous()]
        if self.weight_dtype is not None:
            tensors.append(torch.zeros(1, dtype=self.weight_dtype, device=self._device) + weight)
        self._post("backward", self._previous.peer, *((tensor, self._previous.backward) for tensor in tensors))

    def receive_gradient(self, like: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The next stage's gradient for the activation `like`, and its micro-batch's weight or None."""
        gradient = torch.empty_like(like, memory_format=torch.contiguous_format)
        weight = None if self.weight_dtype is None else torch.empty(1, dtype=self.weight_dtype, device=self._device)
        tensors = [gradient] if weight is None else [gradient, weight]
        works: list[Any] = [dist.irecv(tensor, self._next.peer, self._next.backward) for tensor in tensors]
        for work in works:
            work.wait()
        return gradient, weight

    def flush(self) -> None:
        """Wait for all pending sends."""
        for sends in self._sending.values():
            self._wait_until_only(sends, 0)

    def _post(self, direction: str, peer: int, *messages: tuple[torch.Tensor, Any]) -> None:
        self._sending[direction].append([(dist.isend(tensor, peer, group), tensor) for tensor, group in messages])
        self._wait_until_only(self._sending[direction], self._max_pending)

    @staticmethod
    def _wait_until_only(sends: deque[Any], leave: int) -> None:
        while len(sends) > leave:
            for work, _ in sends.popleft():
                work.wait()

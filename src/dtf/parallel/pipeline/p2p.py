"""Point-to-point transfer of activations and gradients between neighbouring pipeline stages.

A pipeline has one process group for tensors, and one on the hosts. Shapes go ahead of each activation, from host to
host: every micro-batch may have its own, and no device is waited for. `schedules.program` orders the transfers.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from dtf.comm.mesh import Mesh, group_among
from dtf.comm.world import island
from dtf.parallel.pipeline.auxiliary import Extras
from dtf.parallel.pipeline.schedules import Action, Exchange

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.int32, torch.bool)
#: A header has a number that labels the tensor, whether it needs a gradient, its type and its shape. The last two
#: fields of an activation's header are its checksum and the count of the extras that follow.
_HEADER = 16


class Activation(NamedTuple):
    """What crosses a cut in a forward pass."""

    hidden: Tensor
    #: What the blocks return, as `form_of` encodes it.
    form: int
    extras: Extras
    #: Of the masks and indices with which the sender's code calls the next block. 0 if they are not to be compared.
    checksum: int = 0

    def with_gradients(self) -> list[Tensor]:
        """The tensors whose gradients cross the cut in the backward pass."""
        return [tensor for tensor in (self.hidden, *self.extras.values()) if tensor.requires_grad]


class PipelineP2P:
    """This rank's transfers. A tensor is stored under the action that needs it, and moves only in `exchange`."""

    def __init__(self, mesh: Mesh) -> None:
        self._ranks, self._rank, self._device = mesh.size("pipeline"), mesh.rank("pipeline"), island().device
        self._group = group_among(mesh.lines("pipeline"), purpose="pipeline")
        #: The same ranks, for CPU tensors.
        self.host_group = group_among(mesh.lines("pipeline"), on_host=True, purpose="pipeline")
        #: The type of the weight that follows each gradient, if one does.
        self.weight_dtype: torch.dtype | None = None
        self._outgoing: dict[Action, list[Tensor]] = {}
        self._incoming: dict[Action, list[Tensor]] = {}
        self._headers: dict[Action, Tensor] = {}
        #: The shape and type of each gradient that will come. None comes for an activation that needs none.
        self._expected: dict[Action, list[tuple[torch.Size, torch.dtype]]] = {}
        #: Of the last exchange, until it has been waited for: its requests, their tensors, and whom it receives for.
        self._works: list[Any] = []
        self._in_flight: list[Tensor] = []
        self._arriving: tuple[Action, ...] = ()
        # NCCL needs all of a group's ranks for its first call.
        dist.all_reduce(torch.zeros(1, device=self._device), group=self._group)

    def put_activation(self, source: Action, activation: Activation) -> None:
        """Store the output of the forward pass `source`."""
        labelled = [(activation.form, activation.hidden), *activation.extras.items()]
        headers = self._headers[source.next()] = torch.stack([make_header(tensor, label) for label, tensor in labelled])
        headers[0, -2], headers[0, -1] = activation.checksum, len(activation.extras)
        self._outgoing[source.next()] = [tensor.detach().contiguous() for _, tensor in labelled]
        if tensors := activation.with_gradients():
            self._expected[source._replace(forward=False)] = [(tensor.shape, tensor.dtype) for tensor in tensors]

    def take_activation(self, action: Action) -> Activation:
        """The input of a forward pass."""
        headers = self._headers.pop(action)
        pairs = zip(headers[:, :2].tolist(), self._take(action), strict=True)
        (form, hidden), *extras = [(label, tensor.requires_grad_(bool(needs))) for (label, needs), tensor in pairs]
        return Activation(hidden, form, dict(extras), int(headers[0, -2]))

    def put_gradients(self, source: Action, gradients: list[Tensor], weight: float | Tensor) -> None:
        """Store the result of the backward pass `source`, and its micro-batch's weight if `weight_dtype` is set."""
        tensors = self._outgoing[source.next()] = [gradient.contiguous() for gradient in gradients]
        if self.weight_dtype is not None:
            tensors.append(torch.zeros(1, dtype=self.weight_dtype, device=self._device) + weight)

    def take_gradients(self, action: Action) -> tuple[list[Tensor], Tensor | None]:
        """The gradients with which a backward pass begins, and its micro-batch's weight or None."""
        tensors = self._take(action)
        return (tensors, None) if self.weight_dtype is None else (tensors[:-1], tensors[-1])

    def exchange(self, exchange: Exchange) -> None:
        """Start the transfers as one batch, so that none of them waits behind another."""
        self.flush()
        sends = []
        if (action := exchange.send) is not None:
            peer = action.stage % self._ranks
            sends = [self._operation(dist.isend, tensor, peer) for tensor in self._outgoing.pop(action, ())]
            if action.forward:
                self._in_flight.append(headers := self._headers.pop(action))
                for rows in filter(len, (headers[0], headers[1:])):
                    self._works.append(dist.isend(rows, group=self.host_group, group_dst=peer))
        receives = []
        for action in exchange.receives:
            peer = action.previous().stage % self._ranks
            if buffers := self._activation_buffers(action, peer) if action.forward else self._gradient_buffers(action):
                self._incoming[action] = buffers
                receives += [self._operation(dist.irecv, buffer, peer) for buffer in buffers]
        if operations := receives + sends:
            self._works += dist.batch_isend_irecv(operations)
            self._in_flight += [operation.tensor for operation in operations]
            self._arriving = exchange.receives

    def send(self, source: Action) -> None:
        """Outside a schedule: send the activation that `source` has stored."""
        self.exchange(Exchange(source.next(), ()))

    def receive(self, action: Action) -> None:
        """Outside a schedule: receive the activation that `action` will take."""
        self.exchange(Exchange(None, (action,)))

    def broadcast_from_last(self, tensor: Tensor | None, form: int) -> tuple[Tensor, int]:
        """The last rank's `tensor` and `form`. Those of the other ranks are ignored."""
        self.flush()
        last = self._ranks - 1
        own = tensor if self._rank == last else None
        header = _empty_header() if own is None else make_header(own, form)
        dist.broadcast(header, group=self.host_group, group_src=last)
        result = self._buffer_for(header) if own is None else own.detach().to(self._device).contiguous()
        dist.broadcast(result, group=self._group, group_src=last)
        return result, int(header[0])

    def flush(self) -> None:
        """Wait for the last exchange. On a GPU the current stream waits for its tensors, and the host does not."""
        for work in self._works:
            work.wait()
        self._works, self._in_flight, self._arriving = [], [], ()

    def _take(self, action: Action) -> list[Tensor]:
        if action in self._arriving:
            self.flush()
        return self._incoming.pop(action)

    def _operation(self, function: Any, tensor: Tensor, peer: int) -> dist.P2POp:
        return dist.P2POp(function, tensor, group=self._group, group_peer=peer)

    def _activation_buffers(self, action: Action, peer: int) -> list[Tensor]:
        dist.recv(first := _empty_header(), group=self.host_group, group_src=peer)
        headers = self._headers[action] = first.repeat(1 + int(first[-1]), 1)
        if len(headers) > 1:
            dist.recv(headers[1:], group=self.host_group, group_src=peer)
        return list(map(self._buffer_for, headers))

    def _gradient_buffers(self, action: Action) -> list[Tensor]:
        if action not in self._expected:
            return []
        buffers = [torch.empty(shape, dtype=dtype, device=self._device) for shape, dtype in self._expected.pop(action)]
        if self.weight_dtype is not None:
            buffers.append(torch.empty(1, dtype=self.weight_dtype, device=self._device))
        return buffers

    def _buffer_for(self, header: Tensor) -> Tensor:
        _, _, dtype, dims, *shape = header.tolist()
        return torch.empty(shape[:dims], dtype=_DTYPES[dtype], device=self._device)


def make_header(tensor: Tensor, form: int) -> Tensor:
    """What the receiver must know of `tensor` before it can post its receive."""
    fields = [form, tensor.requires_grad, _DTYPES.index(tensor.dtype), tensor.dim(), *tensor.shape]
    return torch.tensor(fields + [0] * (_HEADER - len(fields)), dtype=torch.int64, device="cpu")


def _empty_header() -> Tensor:
    return torch.empty(_HEADER, dtype=torch.int64, device="cpu")

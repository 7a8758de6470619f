"""Whole tensors on rank 0, gathered from the ranks that hold their pieces, or scattered to them.

They travel one at a time, so no rank ever holds more than its own share and one whole tensor.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from dtf.checkpoint.format.shard_spec import ShardSpec, covers
from dtf.checkpoint.format.tensors import TensorHeader, headers_from
from dtf.checkpoint.shares.plan import missing_piece, unfit_piece
from dtf.checkpoint.torch.pieces import mark, piece_of, whole_shape
from dtf.checkpoint.torch.tensor_file import empty, header_of
from dtf.comm import compat, marks
from dtf.comm.batches import as_bytes
from dtf.comm.group import of_island
from dtf.comm.mesh import group_among
from dtf.comm.world import island
from dtf.errors import DtfError
from dtf.rpc import control


@contextmanager
def _among_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise DtfError(
            f"Rank {island().rank} lost contact with ranks whose tensors it was gathering: {error}"
        ) from None


class _Offer(NamedTuple):
    """What a rank tells rank 0 about a tensor of which it holds all or a part."""

    name: str
    header: TensorHeader
    #: Those of the rank's ShardSpec; None for the whole tensor.
    spans: Any
    #: Whether what the rank holds is the piece that the tensor claims to be.
    is_as_described: bool

    @staticmethod
    def of(name: str, tensor: torch.Tensor) -> "_Offer":
        header, piece = header_of(tensor.dtype, whole_shape(tensor)), piece_of(tensor)
        is_as_described = compat.local(tensor).shape == piece.local_shape if piece else not compat.is_dtensor(tensor)
        return _Offer(name, header, piece and piece.spans, is_as_described)


class _Order(NamedTuple):
    """Rank 0's answer: which ranks are to send their part of a tensor."""

    name: str
    header: TensorHeader
    #: A bit for each rank, in hexadecimal.
    senders: str


class TensorGather:
    """Gathers named arrays on rank 0.

    With `split`, all ranks make one together, and then call its methods alike. Else the one that makes it has
    everything, and stands for rank 0.
    """

    def __init__(self, tensors: Mapping[str, torch.Tensor], *, split: bool, lane: str = "script") -> None:
        job = control.current()
        self._rank = job.rank if split else 0
        self.arrives_here = self._rank == 0
        # Each `lane` has its own process group, since a background thread uses it while training uses the others.
        self._group = group_among([range(job.size)], on_host=True, purpose=lane) if split else None
        self._holders: dict[str, dict[Any, int]] = {}
        offers = [_Offer.of(name, tensor) for name, tensor in tensors.items() if not hasattr(tensor, marks.SPARE)]
        if split:
            answer = job.gather_and_broadcast("the gathering of tensors", offers, self._assign)
            orders = [_Order(*order) for order in answer]
        else:
            orders = self._assign([offers])
        self.headers = headers_from({order.name: order.header for order in orders})
        self._mine = {
            order.name: compat.local(tensors[order.name].detach()).resolve_conj().resolve_neg()
            for order in orders
            if int(order.senders, 16) >> self._rank & 1
        }

    def _assign(self, sent: list[list[_Offer]]) -> list[_Order]:
        """Each distinct piece comes from the first rank that has it. Together they must make up each tensor."""
        headers: dict[str, TensorHeader] = {}
        for rank, offers in enumerate(sent):
            for name, (dtype, shape, size), spans, is_as_described in offers:
                header = TensorHeader(dtype, tuple(shape), size)
                if not is_as_described or headers.setdefault(name, header) != header:
                    raise unfit_piece(rank, name)
                spec = ShardSpec.whole(shape) if spans is None else ShardSpec.from_json(shape, spans)
                self._holders.setdefault(name, {}).setdefault(spec, rank)
        # Layers of one shape are cut alike, so few of these sets differ.
        for held, name in {frozenset(holders): name for name, holders in self._holders.items()}.items():
            if not covers(held):
                raise missing_piece(name)
        return [
            _Order(name, header, f"{sum(1 << rank for rank in self._holders[name].values()):x}")
            for name, header in headers.items()
        ]

    def tensors(self, names: Iterable[str]) -> Iterator[torch.Tensor]:
        """On rank 0, the whole tensors, on the CPU. On the others nothing: running through it sends their pieces."""
        for name in names:
            if self.arrives_here:
                yield self._assemble(name)
            elif name in self._mine and self._mine[name].numel():
                piece = as_bytes(self._mine[name].cpu().contiguous())
                with _among_ranks():
                    dist.send(piece, 0, self._group)

    def _assemble(self, name: str) -> torch.Tensor:
        header, holders = self.headers[name], self._holders[name]
        if holders == {ShardSpec.whole(header.shape): 0}:
            return self._mine[name].cpu()
        whole = empty(header, "cpu")
        for piece, rank in holders.items():
            held = self._mine[name].cpu() if rank == 0 else whole.new_empty(piece.local_shape)
            if rank and held.numel():
                with _among_ranks():
                    dist.recv(as_bytes(held), rank, self._group)
            piece.place(held, whole)
        return whole


def scatter(
    headers: Mapping[str, TensorHeader],
    read: Callable[[str], torch.Tensor],
    wanted: Mapping[str, ShardSpec | None],
    source: int = 0,
) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors that rank `source` can `read`, on the CPU of every rank.

    Of those in `wanted`, a rank keeps only that piece; for None, only the shape, on the meta device.
    """
    world = island()
    for name, header in headers.items():
        whole = read(name).contiguous() if world.rank == source else empty(header, world.device)
        if world.size > 1 and whole.numel():
            whole = whole.to(world.device)
            dist.broadcast(as_bytes(whole), source, of_island())
        if name not in wanted:
            yield name, whole.cpu()
        elif (piece := wanted[name]) is None or piece.shape != header.shape:
            yield name, whole.to("meta")
        else:
            yield name, mark(piece.cut(whole, "cpu"), piece)
        del whole  # Before the next one is read.

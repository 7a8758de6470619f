"""Tensors between the ranks that hold their pieces and rank 0, which has the disk.

They travel one at a time, so no rank ever holds more than its own share and one whole tensor.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import astuple
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from dtf.checkpoint.pieces import Piece, covers, mark, piece_of, whole_shape
from dtf.checkpoint.staging import Staging
from dtf.checkpoint.tensor_file import Entry
from dtf.comm import compat
from dtf.comm.batches import as_bytes, raw_bytes
from dtf.comm.group import of_island
from dtf.comm.mesh import group_among
from dtf.comm.world import island
from dtf.errors import DtfError, UsageError
from dtf.keeping.writer import LostRank
from dtf.link import control


@contextmanager
def _among_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise LostRank(
            f"Rank {island().rank} lost contact with ranks whose tensors it was gathering: {error}"
        ) from None


class Gathering:
    """Named arrays on their way to rank 0. With `staging`, training can go on without changing them.

    With `split`, all ranks make one together, and then call its methods alike. Else the one that makes it
    has everything, and stands for rank 0.
    """

    def __init__(
        self, arrays: Mapping[str, Any], *, split: bool, staging: Staging | None = None, lane: str = "script"
    ) -> None:
        tensors = {
            name: torch.from_numpy(it.copy()) if isinstance(it, np.ndarray) else it for name, it in arrays.items()
        }
        job = control.current()
        self._rank = job.rank if split else 0
        # Each lane has a group of its own, since background threads use them while training uses the others.
        self._group = group_among([range(job.size)], on_host=True, purpose=lane) if split else None
        self._holders: dict[str, dict[Any, int]] = {}
        offers = [
            [
                name,
                *astuple(Entry.of(it.dtype, whole_shape(it))),
                _is_frozen(it),
                (piece := piece_of(it)) and piece.spans,
                _is_as_described(it),
            ]
            for name, it in tensors.items()
            if not hasattr(it, "_dtf_spare")  # Another stage keeps it up to date.
        ]
        orders = job.meet("the gathering of tensors", offers, self._assign) if split else self._assign([offers])
        self.entries = {name: Entry(dtype, tuple(shape)) for name, dtype, shape, _, _ in orders}
        self.frozen = {name for name, _, _, frozen, _ in orders if frozen}
        mine = {
            name: compat.local(tensors[name].detach()).resolve_conj().resolve_neg()
            for name, *_, who in orders
            if int(who, 16) >> self._rank & 1
        }
        self._mine = staging.copy(mine, copiers=island().local_size if split else 1) if staging else mine

    @property
    def arrives_here(self) -> bool:
        return self._rank == 0

    def _assign(self, sent: list[Any]) -> list[Any]:
        """Each distinct piece comes from the first rank that has it. Together they must make up each tensor."""
        facts: dict[str, list[Any]] = {}
        for rank, offers in enumerate(sent):
            for name, dtype, shape, frozen, spans, is_as_described in offers:
                entry = [dtype, list(shape)]
                if not is_as_described or facts.get(name, entry)[:2] != entry:
                    raise UsageError(
                        f"Rank {rank}'s part of {name} does not fit the other ranks' parts. Give a tensor its shape "
                        "and dtype before the model is split, and alike on every rank."
                    )
                facts[name] = [*entry, frozen]
                runs = Piece.whole(shape).spans if spans is None else tuple(tuple(map(tuple, dim)) for dim in spans)
                self._holders.setdefault(name, {}).setdefault(Piece(tuple(shape), runs), rank)
        # Layers of one shape are cut alike, so few of these sets differ.
        for held, name in {frozenset(holders): name for name, holders in self._holders.items()}.items():
            if not covers(held):
                raise UsageError(
                    f"Only a part of {name} is here; other ranks hold the rest. Give dtf the split model or one of "
                    "its modules, on every rank, and not a tensor that was taken out of it."
                )
        return [[name, *facts[name], f"{sum(1 << r for r in self._holders[name].values()):x}"] for name in facts]

    def tensors(self, names: Iterable[str]) -> Iterator[torch.Tensor]:
        """On rank 0, the whole tensors, on the CPU. On the others nothing: running through it sends their pieces."""
        for name in names:
            if self._rank == 0:
                yield self._assemble(name)
            elif name in self._mine and self._mine[name].numel():
                piece = as_bytes(self._mine[name].cpu().contiguous())
                with _among_ranks():
                    dist.send(piece, 0, self._group)

    def digest(self, names: Iterable[str]) -> str:
        """Of the pieces as they are held. The same on every rank."""
        total = hashlib.sha256()
        for name in filter(self._mine.__contains__, names):
            total.update(f"{name} {self.entries[name]}".encode())
            total.update(raw_bytes(self._mine[name]).data)
        return hashlib.sha256("".join(self.from_all(total.hexdigest())).encode()).hexdigest()

    def from_all(self, value: Any) -> list[Any]:
        values = [value] * (1 if self._group is None else self._group.size())
        if self._group is not None:
            with _among_ranks():
                dist.all_gather_object(values, value, self._group)
        return values

    def _assemble(self, name: str) -> torch.Tensor:
        entry, holders = self.entries[name], self._holders[name]
        if holders == {Piece.whole(entry.shape): 0}:
            return self._mine[name].cpu()
        whole = torch.empty(entry.shape, dtype=entry.torch_dtype, device="cpu")
        for piece, rank in holders.items():
            held = self._mine[name].cpu() if rank == 0 else whole.new_empty(piece.local_shape)
            if rank and held.numel():
                with _among_ranks():
                    dist.recv(as_bytes(held), rank, self._group)
            piece.place(held, whole)
        return whole


def scatter(
    entries: Mapping[str, Entry],
    read: Callable[[str], torch.Tensor],
    wanted: Mapping[str, Piece | None],
    source: int = 0,
) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors that rank `source` can `read`, on the CPU of every rank.

    Of those in `wanted`, a rank keeps only that piece; for None, only the shape, on the meta device.
    """
    world = island()
    for name, entry in entries.items():
        whole = (
            read(name).contiguous()
            if world.rank == source
            else torch.empty(entry.shape, dtype=entry.torch_dtype, device=world.device)
        )
        if world.size > 1 and whole.numel():
            whole = whole.to(world.device)
            dist.broadcast(as_bytes(whole), source, of_island())
        if name not in wanted:
            yield name, whole.cpu()
        elif (piece := wanted[name]) is None or piece.shape != entry.shape:
            yield name, whole.to("meta")
        else:
            yield name, mark(piece.cut(whole, "cpu"), piece)


def merge(outlines: list[Any]) -> Any:
    """Several ranks' JSON as one, where pipeline stages have different keys and parameters. The first wins."""
    first = outlines[0]
    if isinstance(first, dict):
        merged = {}
        for key in dict.fromkeys(key for outline in outlines for key in outline):
            values = [outline[key] for outline in outlines if key in outline]
            is_names = key in ("params", "param_names") and isinstance(values[0], list)
            merged[key] = list(dict.fromkeys(name for names in values for name in names)) if is_names else merge(values)
        return merged
    if isinstance(first, list):
        if any(len(outline) != len(first) for outline in outlines):
            raise DtfError("The pipeline's stages have different numbers of parameter groups. Keep the empty ones too.")
        return [merge(list(items)) for items in zip(*outlines, strict=True)]
    return first


def _is_as_described(tensor: torch.Tensor) -> bool:
    """Whether what this rank holds is the piece that the tensor claims to be."""
    if (piece := piece_of(tensor)) is None:
        return not compat.is_dtensor(tensor)
    return compat.local(tensor).shape == piece.local_shape


def _is_frozen(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) and not tensor.requires_grad

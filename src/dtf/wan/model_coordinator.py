"""One model's part in rounds. Only the island's rank 0 sends and receives, and always whole tensors, so that islands
can differ in size and in how they shard."""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dtf.checkpoint.pieces import mark, piece_of, whole_shape
from dtf.checkpoint.tensor_file import Entry
from dtf.checkpoint.transfer import Gathering, scatter
from dtf.comm import compat
from dtf.comm.batches import as_bytes, raw_bytes
from dtf.comm.group import of_island
from dtf.comm.islands import Islands, values_in
from dtf.comm.world import island
from dtf.compress.builtin import Sparse
from dtf.compress.codec import Codec
from dtf.compress.memory import Load, Memory, Slot
from dtf.errors import UsageError
from dtf.link import control
from dtf.rounds.statistics import Statistics

Named = Sequence[tuple[str, Tensor]]


class Crossing:
    def __init__(self, module: nn.Module, codec: Codec | None, *, is_split: bool) -> None:
        self.codec, self.memory, self.statistics, self.is_split = codec, Memory(), Statistics(module), is_split
        self._module = module
        #: While a `Run` is in charge: its steps for each round, and what it does after an optimizer's.
        self.local_steps = 1
        self.pilot: Callable[[torch.optim.Optimizer], None] | None = None
        #: By a parameter's id, its value after the last round.
        self.anchors: dict[int, Tensor] = {}

    @property
    def sends_updates(self) -> bool:
        """Whether an island steps its optimizer by itself, and sends the change."""
        return isinstance(self.codec, Sparse) or self.local_steps > 1

    def wholes(self, named: Named, of: Callable[[Tensor], Tensor] = compat.local) -> Iterator[Tensor]:
        """On rank 0, `of` each tensor, whole. The other ranks must run through it too."""
        if not self.is_split:
            return (of(tensor).detach() for _, tensor in named if island().rank == 0)
        held = {name: mark(of(it).detach(), piece) if (piece := piece_of(it)) else of(it) for name, it in named}
        return Gathering(held, split=True, lane="rounds").tensors(held)

    def pieces(self, named: Named, wholes: Mapping[str, Tensor]) -> Iterator[Tensor]:
        """Each rank's part of rank 0's `wholes`."""
        entries = {name: Entry.of(tensor.dtype, whole_shape(tensor)) for name, tensor in named}
        wanted = {name: piece for name, tensor in named if (piece := piece_of(tensor))}
        dtypes = {name: tensor.dtype for name, tensor in named}
        return (it for _, it in scatter(entries, lambda name: wholes[name].to(dtypes[name]), wanted))

    def digests(self) -> list[str]:
        """On rank 0, of each parameter and buffer."""
        return [hashlib.sha256(raw_bytes(it).data).hexdigest()[:16] for it in self.wholes(self._state())]

    def _state(self) -> Named:
        stored = self._module.state_dict(keep_vars=True).keys()
        return [*self._module.named_parameters(), *(it for it in self._module.named_buffers() if it[0] in stored)]

    def equalise(self, islands: Islands) -> None:
        """Give every island the first one's values. Only those that differ travel."""
        named = self._state()
        if any(tensor.is_complex() for _, tensor in self._module.named_parameters()):
            raise UsageError("Complex weights cannot cross islands. Keep them as real ones, with torch.view_as_real.")
        outline = repr([(name, whole_shape(it), it.dtype) for name, it in named]) + str(self.codec)
        mine = [[islands.seat.name, hashlib.sha256(outline.encode()).hexdigest(), self.digests()]]
        sent = islands.exchange(what := "DistributedModel", mine)

        def compare() -> list[int]:
            theirs = values_in(sent, what)
            if odd := [name for name, it, _ in [*theirs, *mine] if it != theirs[0][1]]:
                raise UsageError(
                    f"Every rank must build the same model, with the same dtypes and gradient_compression, but that "
                    f"on {odd[0]} differs from that on {theirs[0][0]}."
                )
            return [
                at for at, all_of in enumerate(zip(*(it for _, _, it in theirs), strict=True)) if len(set(all_of)) > 1
            ]

        if differing := [named[at] for at in control.current().on_first(what, compare)]:
            values = list(self.wholes(differing))
            sent = islands.exchange(what := "the first weights", values if islands.is_keeper else [])
            values = values_in(sent, what) if island().rank == 0 else []
            wholes = {name: value for (name, _), value in zip(differing, values, strict=False)}
            for (_, tensor), piece in zip(differing, self.pieces(differing, wholes), strict=True):
                compat.local(tensor).data.copy_(piece)


class FlatParameters:
    """Some parameters of a model, end to end, and on rank 0 the sum of what the islands have sent for them."""

    def __init__(self, crossing: Crossing, named: Named) -> None:
        self.crossing, self.named = crossing, named
        self.slots = tuple(Slot(name, whole_shape(it), math.prod(whole_shape(it))) for name, it in named)
        self._lengths = [slot.length for slot in self.slots]
        self._dtype = reduce(torch.promote_types, {it.dtype for _, it in named} or {torch.float32})
        self._wide = torch.promote_types(self._dtype, torch.float32)
        # A sharded model may not fit one device.
        self._device = torch.device("cpu") if crossing.is_split else island().device
        self._total: Tensor | None = None

    @property
    def name(self) -> str:
        return f"{[slot.name for slot in self.slots[:1]]} of {sum(self._lengths)} values"

    def pack(self, of: Callable[[Tensor], Tensor], scale: float) -> Tensor | None:
        """On rank 0, the payload for `of` each parameter, times `scale`."""
        wholes = self.crossing.wholes(self.named, of)
        if island().rank:
            return next(wholes, None)
        flat = torch.empty(sum(self._lengths), dtype=self._dtype, device=self._device)
        for view, whole in zip(self._views(flat), wholes, strict=True):
            view.copy_(whole)
        if (codec := self.crossing.codec) is None:
            return flat if scale == 1 else flat.mul_(scale)
        payload = codec._pack(Load(flat, scale, self.slots, self.crossing.memory))
        if self._total is None and self._dtype == self._wide:  # New memory costs a CPU several times as much.
            self._total = flat.zero_()
        return payload

    def largest(self, payload: Any) -> float:
        """Of the values that a payload stands for: the same on any device. Raises if it is garbled."""
        if (codec := self.crossing.codec) is not None:
            return codec._largest(payload, self.slots)
        if (payload.dtype, payload.shape) != (self._dtype, (sum(self._lengths),)):
            raise ValueError("has the wrong size")
        return float(torch.stack(payload.aminmax()).abs().max())

    def add(self, payload: Tensor) -> None:
        if self._total is None:
            self._total = torch.zeros(sum(self._lengths), dtype=self._wide, device=self._device)
        if (codec := self.crossing.codec) is None:
            self._total += payload.to(self._device)
        else:
            codec._add_to(payload, self.slots, self._total)

    def totals(self) -> Iterator[Tensor]:
        """For each parameter, this rank's part of the sum. All ranks call it together."""
        total, self._total = self._total, None
        if total is None and not (self.crossing.is_split and island().rank):
            total = torch.zeros(sum(self._lengths), dtype=self._wide, device=self._device)
        if self.crossing.is_split:
            views = () if total is None else self._views(total)
            return self.crossing.pieces(
                self.named, {slot.name: it for slot, it in zip(self.slots, views, strict=False)}
            )
        assert total is not None
        if island().size > 1:
            dist.broadcast(as_bytes(total), 0, of_island())
        return iter(self._views(total))

    def _views(self, flat: Tensor) -> list[Tensor]:
        return [part.view(slot.shape) for part, slot in zip(flat.split(self._lengths), self.slots, strict=True)]

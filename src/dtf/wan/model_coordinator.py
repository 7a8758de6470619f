"""One model's part in rounds.

Only the island's rank 0 sends and receives, and always whole tensors, so that islands can differ in size and in how
they shard.
"""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dtf.checkpoint.torch.pieces import mark, piece_of, whole_shape
from dtf.checkpoint.torch.tensor_file import header_of
from dtf.checkpoint.torch.transfer import TensorGather, scatter
from dtf.comm import compat
from dtf.comm.batches import as_bytes, raw_bytes
from dtf.comm.coordinator import ModelCoordinator
from dtf.comm.group import of_island
from dtf.comm.world import island
from dtf.compress.builtin import Sparse
from dtf.compress.codec import Compressor
from dtf.compress.codec_state import CodecState, FlatGradients, Slot
from dtf.errors import UsageError
from dtf.parallel.ddp.grad_sync import GradSync
from dtf.rpc import control
from dtf.wan.client import RoundClient, values_in
from dtf.wan.running_stats import RunningStats

Named = Sequence[tuple[str, Tensor]]


class WanModelCoordinator(ModelCoordinator):
    """Holds a model's state between rounds, and converts between its ranks' shards and whole tensors."""

    def __init__(self, grad_sync: GradSync, client: RoundClient) -> None:
        super().__init__(grad_sync)
        self._module, self._client, self.has_peers = grad_sync.module, client, True
        self.memory, self.statistics = CodecState(), RunningStats(self._module)
        self.is_split = grad_sync.parallel_state.is_split
        #: While a `Run` is in charge: its steps for each round, and what it does after an optimizer's step.
        self.local_steps = 1
        self.after_optimizer: Callable[[torch.optim.Optimizer], None] | None = None
        #: By a parameter's id, its value after the last round.
        self.anchors: dict[int, Tensor] = {}

    @property
    def codec(self) -> Compressor | None:
        return self._reducer.asked

    @property
    def sends_updates(self) -> bool:
        """Whether an island steps its optimizer by itself, and sends the change in place of gradients."""
        return isinstance(self.codec, Sparse) or self.local_steps > 1

    @property
    def has_unsent_updates(self) -> bool:
        return bool(self.anchors)

    def wholes(self, named: Named, of: Callable[[Tensor], Tensor] = compat.local) -> Iterator[Tensor]:
        """On rank 0, `of(tensor)` for each tensor, gathered whole. The other ranks must exhaust the iterator too."""
        if not self.is_split:
            return (of(tensor).detach() for _, tensor in named if island().rank == 0)
        held = {name: mark(of(t).detach(), piece) if (piece := piece_of(t)) else of(t) for name, t in named}
        return TensorGather(held, split=True, lane="rounds").tensors(held)

    def pieces(self, named: Named, wholes: Mapping[str, Tensor]) -> Iterator[Tensor]:
        """Each rank's part of rank 0's `wholes`."""
        entries = {name: header_of(tensor.dtype, whole_shape(tensor)) for name, tensor in named}
        wanted = {name: piece for name, tensor in named if (piece := piece_of(tensor))}
        dtypes = {name: tensor.dtype for name, tensor in named}
        return (piece for _, piece in scatter(entries, lambda name: wholes[name].to(dtypes[name]), wanted))

    def digests(self) -> list[str]:
        """On rank 0, a hash of each parameter and buffer."""
        return [hashlib.sha256(raw_bytes(whole).data).hexdigest()[:16] for whole in self.wholes(self._state())]

    def _state(self) -> Named:
        stored = self._module.state_dict(keep_vars=True).keys()
        return [*self._module.named_parameters(), *(pair for pair in self._module.named_buffers() if pair[0] in stored)]

    def sync_initial_weights(self) -> None:
        """Give every island the leader's values. Only tensors that differ travel."""
        named, client = self._state(), self._client
        if any(tensor.is_complex() for _, tensor in self._module.named_parameters()):
            raise UsageError("Complex weights cannot cross islands. Keep them as real ones, with torch.view_as_real.")
        outline = repr([(name, whole_shape(tensor), tensor.dtype) for name, tensor in named]) + str(self.codec)
        mine = [[client.seat.name, hashlib.sha256(outline.encode()).hexdigest(), self.digests()]]
        sent = client.exchange(what := "DistributedModel", mine)

        def compare() -> list[int]:
            theirs = values_in(sent, what)
            if odd := [name for name, digest, _ in [*theirs, *mine] if digest != theirs[0][1]]:
                raise UsageError(
                    f"Every rank must build the same model, with the same dtypes and gradient_compression, but that "
                    f"on {odd[0]} differs from that on {theirs[0][0]}."
                )
            columns = zip(*(digests for _, _, digests in theirs), strict=True)
            return [index for index, column in enumerate(columns) if len(set(column)) > 1]

        if differing := [named[index] for index in control.current().run_on_rank_0(what, compare)]:
            values = list(self.wholes(differing))
            sent = client.exchange(what := "the first weights", values if client.is_leader else [])
            values = values_in(sent, what) if island().rank == 0 else []
            wholes = {name: value for (name, _), value in zip(differing, values, strict=False)}
            for (_, tensor), piece in zip(differing, self.pieces(differing, wholes), strict=True):
                compat.local(tensor).data.copy_(piece)


class FlatParameters:
    """Some parameters of a model as one flat payload, and on rank 0 the sum of the islands' payloads."""

    def __init__(self, model: WanModelCoordinator, named: Named) -> None:
        self.model, self.named = model, named
        self.slots = tuple(Slot(name, whole_shape(tensor), math.prod(whole_shape(tensor))) for name, tensor in named)
        self._lengths = [slot.length for slot in self.slots]
        self._dtype = reduce(torch.promote_types, {tensor.dtype for _, tensor in named} or {torch.float32})
        self._wide = torch.promote_types(self._dtype, torch.float32)
        # A sharded model may not fit one device.
        self._device = torch.device("cpu") if model.is_split else island().device
        self._total: Tensor | None = None

    @property
    def name(self) -> str:
        return f"{[slot.name for slot in self.slots[:1]]} of {sum(self._lengths)} values"

    def pack(self, of: Callable[[Tensor], Tensor], scale: float) -> Tensor | None:
        """On rank 0, the encoded payload of `of(parameter) * scale` for all parameters."""
        wholes = self.model.wholes(self.named, of)
        if island().rank:
            return next(wholes, None)
        flat = torch.empty(sum(self._lengths), dtype=self._dtype, device=self._device)
        for view, whole in zip(self._views(flat), wholes, strict=True):
            view.copy_(whole)
        if (codec := self.model.codec) is None:
            return flat if scale == 1 else flat.mul_(scale)
        payload = codec.pack(FlatGradients(flat, scale, self.slots, self.model.memory))
        if self._total is None and self._dtype == self._wide:  # New memory costs a CPU several times as much.
            self._total = flat.zero_()
        return payload

    def largest(self, payload: Any) -> float:
        """The largest magnitude in a payload, which is the same on any device. Raises if the payload is garbled."""
        if (codec := self.model.codec) is not None:
            return codec.largest(payload, self.slots)
        if (payload.dtype, payload.shape) != (self._dtype, (sum(self._lengths),)):
            raise ValueError("has the wrong size")
        return float(torch.stack(payload.aminmax()).abs().max())

    def add(self, payload: Tensor) -> None:
        """On rank 0, add an island's payload to the sum."""
        if self._total is None:
            self._total = torch.zeros(sum(self._lengths), dtype=self._wide, device=self._device)
        if (codec := self.model.codec) is None:
            self._total += payload.to(self._device)
        else:
            codec.add_to(payload, self.slots, self._total)

    def totals(self) -> Iterator[Tensor]:
        """For each parameter, this rank's part of the sum. All ranks call it together."""
        total, self._total = self._total, None
        if total is None and not (self.model.is_split and island().rank):
            total = torch.zeros(sum(self._lengths), dtype=self._wide, device=self._device)
        if self.model.is_split:
            views = () if total is None else self._views(total)
            wholes = {slot.name: view for slot, view in zip(self.slots, views, strict=False)}
            return self.model.pieces(self.named, wholes)
        assert total is not None
        if island().size > 1:
            dist.broadcast(as_bytes(total), 0, of_island())
        return iter(self._views(total))

    def _views(self, flat: Tensor) -> list[Tensor]:
        return [part.view(slot.shape) for part, slot in zip(flat.split(self._lengths), self.slots, strict=True)]

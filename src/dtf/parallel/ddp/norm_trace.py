"""The norms of what one rank computes and receives in an inner loop, in their order.

After the reduction, one rank's wrong gradient is in every rank's. These norms are taken before it, so comparing them
with those of a replay shows where a fault began. They stay on the device unless a step is bad.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from dtf.comm import compat

#: "received" comes from ranks that hold other samples or another stage, and "reduced" from the final reduction.
#: The rank has computed all other kinds itself. A "loss" and a "weight" are recorded as they are, with their signs.
Kind = Literal["received", "reduced", "gradient", "result", "loss", "weight"]


class Key(NamedTuple):
    """Identifies a norm, alike in each pass over an inner loop."""

    kind: Kind
    #: The tensor, in words for a message.
    label: str
    #: The micro-batch's place in the global batch. None for a tensor that belongs to no single micro-batch.
    place: int | None
    #: How many earlier norms have the same other fields.
    repeat: int


class NormTrace:
    """One rank's norms in one pass over an inner loop."""

    def __init__(self) -> None:
        #: The place of the running micro-batch.
        self.place: int | None = None
        #: Whether gradients have come from other ranks through one of the script's own collectives.
        self.has_collective = False
        self._values: list[tuple[Kind, str, int | None, Tensor | float]] = []

    def add_norm(self, kind: Kind, label: str, tensor: Tensor, *, is_of_micro_batch: bool = True) -> None:
        """Record the norm of this rank's part of `tensor`, unless it holds integers or is quantised."""
        part = compat.local(tensor).detach()
        if (part.is_floating_point() or part.is_complex()) and part.itemsize > 1 and part.layout == torch.strided:
            norm = torch.linalg.vector_norm(part, dtype=torch.promote_types(part.dtype, torch.float32))
            self._values.append((kind, label, self.place if is_of_micro_batch else None, norm))

    def add_value(self, kind: Kind, label: str, value: Tensor | float) -> None:
        """Record a single number, which nothing may change afterwards."""
        self._values.append((kind, label, self.place, value))

    def read(self, device: torch.device) -> dict[Key, float]:
        """All values, in their order. The host waits for the device."""
        tensors = [value.to(device) for *_, value in self._values if isinstance(value, Tensor)]
        numbers = iter(torch.stack(tensors).tolist() if tensors else ())
        found, repeats = {}, Counter[tuple[Kind, str, int | None]]()
        for kind, label, place, value in self._values:
            key = Key(kind, label, place, repeats[kind, label, place])
            found[key] = next(numbers) if isinstance(value, Tensor) else value
            repeats[kind, label, place] += 1
        return found


#: The trace of the running inner loop, in a run that replays bad steps. The hooks of every model add to it.
current: NormTrace | None = None


def add_norms(kind: Kind, label: str, tensors: Iterable[Tensor | None]) -> None:
    """Record each tensor's norm, if a trace is running."""
    if current is not None:
        for tensor in tensors:
            if tensor is not None:
                current.add_norm(kind, label, tensor)

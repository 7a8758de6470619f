"""A codec's state between steps. It is kept by parameter name, so it outlasts any change of buckets."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Slot(NamedTuple):
    """One parameter's place in a flat tensor."""

    name: str
    shape: tuple[int, ...]
    #: With the padding that follows.
    length: int


#: The parameters that a flat tensor holds, in order.
Slots = tuple[Slot, ...]


class CodecState:
    """One model's error-feedback residuals and other codec state, such as PowerSGD's factors."""

    def __init__(self) -> None:
        #: What has not been sent yet. Only the sum over the ranks matters.
        self.residuals: dict[str, Tensor] = {}
        #: Anything else, of which a new rank can take another's copy.
        self.notes: dict[str, Tensor] = {}
        self._flats: dict[Slots, Tensor] = {}

    def flat_residual(self, slots: Slots, device: torch.device) -> Tensor:
        """The slots' residuals end to end. Those in `residuals` become views of it."""
        if (flat := self._flats.get(slots)) is None:
            names, lengths = [slot.name for slot in slots], [slot.length for slot in slots]
            flat = torch.zeros(sum(lengths), dtype=torch.float32, device=device)
            for name, view in zip(names, flat.split(lengths), strict=True):
                if (earlier := self.residuals.get(name)) is not None and earlier.shape == view.shape:
                    view.copy_(earlier)
                self.residuals[name] = view
            taken = set(names)
            self._flats = {key: old for key, old in self._flats.items() if taken.isdisjoint(slot.name for slot in key)}
            self._flats[slots] = flat
        return flat

    def forget_unless(self, keeps: Tensor) -> None:
        """Zero the residuals unless the boolean `keeps` is true, without reading it from a GPU."""
        if not (keeps.is_cpu and keeps):
            for flat in self._flats.values():
                flat.mul_(keeps)


@dataclass(frozen=True)
class FlatGradients:
    """A flat tensor to be summed over ranks, in place, once it has been multiplied by `scale`."""

    values: Tensor
    scale: float
    slots: Slots
    memory: CodecState

    @property
    def residual(self) -> Tensor:
        return self.memory.flat_residual(self.slots, self.values.device)

"""The built-in codecs that have kernels: BF16, Int8, Int4 and Sparse."""

import math
from dataclasses import dataclass
from types import ModuleType
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from dtf.compress import formats
from dtf.compress.codec_state import Slots
from dtf.compress.kernels import KernelCodec, choose
from dtf.errors import UsageError


class _Dense(KernelCodec):
    """A codec that sends every value, in so many `bits`."""

    bits: ClassVar[int]

    def __str__(self) -> str:
        return "bf16" if self.bits == 16 else f"int{self.bits}"

    @property
    def record_bytes(self) -> int:
        return formats.dense_bytes(self.bits)

    def write(self, kernels: ModuleType, values: Tensor, residual: Tensor, payload: Tensor, scale: float) -> None:
        kernels.quantise(values, residual, payload, scale, self.bits)

    def read(self, kernels: ModuleType, payloads: Tensor, out: Tensor) -> None:
        kernels.add_up(payloads, out, self.bits)


@dataclass(frozen=True)
class BF16(_Dense):
    """Gradients travel as bf16, and are added up in float32."""

    bits = 16
    error_feedback = False

    def write(self, kernels: ModuleType, values: Tensor, residual: Tensor, payload: Tensor, scale: float) -> None:
        kernels.cast(values, payload, scale)


@dataclass(frozen=True)
class Int8(_Dense):
    """A byte for each value, on a scale for each block of 256, with error feedback."""

    bits = 8


@dataclass(frozen=True)
class Int4(_Dense):
    """Half a byte for each value, on a scale for each block of 128, with error feedback."""

    bits = 4


@dataclass(frozen=True)
class Sparse(KernelCodec):
    """Each rank steps its optimizer on its own gradient, and sends only the signs of the largest changes."""

    #: The share of the weights that a rank changes in a step.
    density: float = 1 / 64
    #: What a change that was not sent keeps of its size, for each step that it waits.
    decay: float = 0.99
    #: Multiplies the optimizer's changes, to make up for what decays. Default: 2 for Adam, and 1 for SGD.
    scale: float | None = None

    width = formats.CHUNK

    def __post_init__(self) -> None:
        for name, least, most, limits in (
            ("density", 1 / formats.CHUNK, formats.MOST_KEPT / formats.CHUNK, "from 1/4096 to 0.25"),
            ("decay", 0, 1, "from 0 to 1"),
            ("scale", math.ulp(0), 1e6, "above 0 and up to a million"),
        ):
            value = getattr(self, name)
            if (name, value) != ("scale", None) and not (isinstance(value, int | float) and least <= value <= most):
                raise UsageError(f"Sparse's {name} must be a number {limits}, not {value!r}.")

    def __str__(self) -> str:
        return "sparse"

    @property
    def keep(self) -> int:
        return round(self.density * formats.CHUNK)

    @property
    def record_bytes(self) -> int:
        return formats.sparse_bytes(self.keep)

    def apply(self, payloads: Tensor, weights: Tensor) -> None:
        """Add what the payloads stand for to `weights`, in their order."""
        choose(self, weights.device, len(weights)).apply(payloads, weights, self.keep)

    def add_to(self, payload: Tensor, slots: Slots, total: Tensor) -> None:
        index, changes = (tensor.to(total.device) for tensor in self._entries(payload, slots))
        total.scatter_(0, index, total.gather(0, index) + changes)

    def largest(self, payload: Tensor, slots: Slots) -> float:
        self._entries(payload, slots)
        return float(_sizes(payload).abs().max())

    def _entries(self, payload: Tensor, slots: Slots) -> tuple[Tensor, Tensor]:
        """The indices that an untrusted payload names, and their changes. The kernels would pass over bad ones."""
        count, records, keep = self._check_size(payload, slots), payload.numpy(), self.keep
        is_value = np.unpackbits(~records[:, keep:-2], axis=1, count=keep + formats.SEGMENTS, bitorder="little")
        if (is_value.sum(1) != keep).any():
            raise ValueError("has an index out of range")
        segments = (np.flatnonzero(is_value) % is_value.shape[1]).reshape(-1, keep) - np.arange(keep)
        starts, is_sent = np.arange(len(records))[:, None] * formats.CHUNK, segments < formats.SEGMENTS
        index = (starts + (segments << 7) + (records[:, :keep] & 127))[is_sent]
        if (np.diff(index, append=count) <= 0).any():
            raise ValueError("has an index out of range")
        sizes = _sizes(payload).float().numpy()
        return torch.from_numpy(index), torch.from_numpy(np.where(records[:, :keep] > 127, -sizes, sizes)[is_sent])

    def write(self, kernels: ModuleType, values: Tensor, residual: Tensor, payload: Tensor, scale: float) -> None:
        kernels.select(values, residual, payload, scale, self.decay, self.keep)

    def read(self, kernels: ModuleType, payloads: Tensor, out: Tensor) -> None:
        kernels.apply(payloads, out.zero_(), self.keep)


def _sizes(payload: Tensor) -> Tensor:
    return payload[:, -2:].flatten().clone().view(torch.bfloat16)[:, None]

"""The codecs that have kernels of their own."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from dtf.compress import formats, kernels
from dtf.compress.codec import Codec
from dtf.compress.memory import Slots
from dtf.errors import UsageError


class _WithKernels(Codec):
    def encode(self, rows: Tensor) -> Tensor:
        payload = self._new_payloads(1, rows.numel(), rows.device)[0]
        self._compress(rows.reshape(-1), rows.new_zeros(rows.numel(), dtype=torch.float32), payload, 1.0)
        return payload

    def decode(self, records: Tensor) -> Tensor:
        rows = records.new_empty(len(records), self.width, dtype=torch.float32)
        self._add_up(records.contiguous()[None], rows.view(-1))
        return rows

    def __init_subclass__(cls) -> None:
        if "encode" in vars(cls) or "decode" in vars(cls):
            raise UsageError(f"The kernels would pass over {cls.__name__}'s own methods. Derive it from dtf.Codec.")

    def _prepare(self, device: torch.device) -> None:
        kernels.choose(self, device)

    def _compress(self, values: Tensor, residual: Tensor, payload: Tensor, scale: float) -> None:
        self._write(kernels.choose(self, values.device, len(values)), values, residual, payload, scale)

    def _add_up(self, payloads: Tensor, out: Tensor) -> None:
        self._read(kernels.choose(self, out.device, len(out)), payloads, out)

    def _write(self, using: Any, values: Tensor, residual: Tensor, payload: Tensor, scale: float) -> None:
        raise NotImplementedError

    def _read(self, using: Any, payloads: Tensor, out: Tensor) -> None:
        raise NotImplementedError


class _Dense(_WithKernels):
    _BITS: ClassVar[int]

    def __str__(self) -> str:
        return "bf16" if self._BITS == 16 else f"int{self._BITS}"

    @property
    def _record_bytes(self) -> int:
        return formats.dense_bytes(self._BITS)

    def _write(self, using: Any, values: Tensor, residual: Tensor, payload: Tensor, scale: float) -> None:
        using.quantise(values, residual, payload, scale, self._BITS)

    def _read(self, using: Any, payloads: Tensor, out: Tensor) -> None:
        using.add_up(payloads, out, self._BITS)


@dataclass(frozen=True)
class BF16(_Dense):
    """Gradients travel as bf16, and are added up in float32."""

    _BITS = 16
    error_feedback = False

    def _write(self, using: Any, values: Tensor, residual: Tensor, payload: Tensor, scale: float) -> None:
        using.cast(values, payload, scale)


@dataclass(frozen=True)
class Int8(_Dense):
    """A byte for each value, on a scale for each block of 256, with error feedback."""

    _BITS = 8


@dataclass(frozen=True)
class Int4(_Dense):
    """Half a byte for each value, on a scale for each block of 128, with error feedback."""

    _BITS = 4


@dataclass(frozen=True)
class Sparse(_WithKernels):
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
    def _keep(self) -> int:
        return round(self.density * formats.CHUNK)

    @property
    def _record_bytes(self) -> int:
        return formats.sparse_bytes(self._keep)

    def _apply(self, payloads: Tensor, weights: Tensor) -> None:
        kernels.choose(self, weights.device, len(weights)).apply(payloads, weights, self._keep)

    def _add_to(self, payload: Tensor, slots: Slots, total: Tensor) -> None:
        index, changes = (it.to(total.device) for it in self._entries(payload, slots))
        total.scatter_(0, index, total.gather(0, index) + changes)

    def _largest(self, payload: Tensor, slots: Slots) -> float:
        self._entries(payload, slots)
        return float(_sizes(payload).abs().max())

    def _entries(self, payload: Tensor, slots: Slots) -> tuple[Tensor, Tensor]:
        """The indices that a stranger's payload names, and their changes. The kernels would pass over bad ones."""
        count, records, keep = self._check_size(payload, slots), payload.numpy(), self._keep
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

    def _write(self, using: Any, values: Tensor, residual: Tensor, payload: Tensor, scale: float) -> None:
        using.select(values, residual, payload, scale, self.decay, self._keep)

    def _read(self, using: Any, payloads: Tensor, out: Tensor) -> None:
        using.apply(payloads, out.zero_(), self._keep)


def _sizes(payload: Tensor) -> Tensor:
    return payload[:, -2:].flatten().clone().view(torch.bfloat16)[:, None]

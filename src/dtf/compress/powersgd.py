"""PowerSGD (Vogels, Karimireddy and Jaggi, 2019): each matrix as the product of two thin ones."""

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dtf.compress.codec import Codec
from dtf.compress.memory import Load
from dtf.compress.wire import Wire
from dtf.errors import require_int


@dataclass(frozen=True)
class PowerSGD(Codec):
    """One step of power iteration for each matrix, from the step before's factor, with error feedback.

    Vectors, and matrices that it would not halve, travel whole.
    """

    rank: int = 32

    def __post_init__(self) -> None:
        require_int("PowerSGD's rank", self.rank)

    def __str__(self) -> str:
        return "powersgd"

    def _prepare(self, device: torch.device) -> None:
        pass

    def _shrinks(self, values: Tensor) -> bool:
        return values.is_floating_point()

    def _sum(self, load: Load, wire: Wire) -> Iterator[Any]:
        lengths, notes = [slot.length for slot in load.slots], load.memory.notes
        whole, matrices = [], []
        for slot, values, owed in zip(
            load.slots, load.values.split(lengths), load.residual.split(lengths), strict=True
        ):
            count, rows = math.prod(slot.shape), slot.shape[0] if slot.shape else 1
            if not count or 2 * self.rank * (rows + count // rows) > count:
                whole.append(values)
                continue
            matrix = owed[:count].add_(values[:count], alpha=load.scale).view(rows, -1)
            if slot.name not in notes or notes[slot.name].shape != (matrix.shape[1], self.rank):
                notes[slot.name] = _random(slot.name, matrix.shape[1], self.rank)
            notes[slot.name] = notes[slot.name].to(matrix.device)
            matrices.append((matrix, notes[slot.name], values[:count].view(rows, -1)))

        first, parts = _joined([it.float() * load.scale for it in whole] + [matrix @ q for matrix, q, _ in matrices])
        yield wire.add(first)
        for values, total in zip(whole, parts, strict=False):
            values.copy_(total)
        if not matrices:
            return

        # In float64, so that rounding hides how a rank's threads shared the work.
        bases = [torch.linalg.qr(p.double()).Q.float() for p in parts[len(whole) :]]
        second, parts = _joined([matrix.T @ p for (matrix, _, _), p in zip(matrices, bases, strict=True)])
        for (matrix, _, _), p, q in zip(matrices, bases, parts, strict=True):
            matrix.addmm_(p, q.T, alpha=-1).nan_to_num_(0, 0, 0)
        yield wire.add(second)
        for (_, start, values), p, q in zip(matrices, bases, parts, strict=True):
            torch.mm(p, q.T, out=values) if values.dtype == p.dtype else values.copy_(p @ q.T)
            # A direction in which the gradient was zero, or not finite, would be lost for good.
            direction = q / q.abs().amax(0)
            start.copy_(torch.where(direction.isfinite().all(0), direction, start))


def _random(name: str, rows: int, columns: int) -> Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.randn(rows, columns, generator=generator, dtype=torch.float32, device="cpu")


def _joined(tensors: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """A copy of them end to end, and a view of it for each."""
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    parts = flat.split([tensor.numel() for tensor in tensors])
    return flat, [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]

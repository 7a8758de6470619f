"""PowerSGD (Vogels, Karimireddy and Jaggi, 2019): each matrix as the product of two thin ones."""

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dtf.comm.mesh import Axis
from dtf.compress import async_ops
from dtf.compress.codec import Compressor
from dtf.compress.codec_state import FlatGradients, Slot, Slots
from dtf.errors import require_int


@dataclass(frozen=True)
class PowerSGD(Compressor):
    """One step of power iteration for each matrix, from the step before's factor, with error feedback.

    Vectors, and matrices that it would not halve, travel whole.
    """

    #: The columns of each of the two factors that stand for a matrix.
    rank: int = 32

    def __post_init__(self) -> None:
        require_int("PowerSGD's rank", self.rank)

    def __str__(self) -> str:
        return "powersgd"

    def shrinks(self, values: Tensor) -> bool:
        return values.is_floating_point()

    def all_reduce(self, load: FlatGradients, axis: Axis) -> Iterator[Any]:
        whole, matrices = self._partition(load)
        first, parts = _joined(
            [values.float() * load.scale for values in whole] + [matrix @ q for matrix, q, _ in matrices]
        )
        yield async_ops.all_reduce(first, axis)
        for values, total in zip(whole, parts, strict=False):
            values.copy_(total)
        if not matrices:
            return

        # In float64, so that rounding hides how a rank's threads shared the work.
        bases = [torch.linalg.qr(p.double()).Q.float() for p in parts[len(whole) :]]
        second, parts = _joined([matrix.T @ p for (matrix, _, _), p in zip(matrices, bases, strict=True)])
        for (matrix, _, _), p, q in zip(matrices, bases, parts, strict=True):
            matrix.addmm_(p, q.T, alpha=-1).nan_to_num_(0, 0, 0)
        yield async_ops.all_reduce(second, axis)
        for (_, start, values), p, q in zip(matrices, bases, parts, strict=True):
            torch.mm(p, q.T, out=values) if values.dtype == p.dtype else values.copy_(p @ q.T)
            _warm_start(q, start)

    def pack(self, load: FlatGradients) -> Tensor:
        """A round has no time for two sums, so each island sends both factors of its own matrices."""
        whole, matrices = self._partition(load)
        parts = [values.float() * load.scale for values in whole]
        for matrix, start, _ in matrices:
            p = torch.linalg.qr((matrix @ start).double()).Q.float()
            q = matrix.T @ p
            matrix.addmm_(p, q.T, alpha=-1).nan_to_num_(0, 0, 0)
            _warm_start(q, start)
            parts += [p, q]
        return _joined(parts)[0]

    def add_to(self, payload: Tensor, slots: Slots, total: Tensor) -> None:
        totals = dict(zip(slots, total.split([slot.length for slot in slots]), strict=True))
        for slot, factors in self._factors(payload.to(total.device), slots):
            totals[slot] += factors[0] if len(factors) == 1 else (factors[0] @ factors[1].T).flatten()

    def largest(self, payload: Tensor, slots: Slots) -> float:
        """An estimate of the largest magnitude, with no sum that devices would round differently."""
        sizes = [
            math.prod(factor.abs().max().double() for factor in factors)
            for slot, factors in self._factors(payload, slots)
            if slot.length
        ]
        return float(torch.tensor(sizes, dtype=torch.float64, device="cpu").max())

    def _factors(self, payload: Tensor, slots: Slots) -> list[tuple[Slot, list[Tensor]]]:
        shapes = {
            slot: [(side, self.rank) for side in sides] if (sides := self._sides(slot)) else [(slot.length,)]
            for slot in sorted(slots, key=lambda slot: bool(self._sides(slot)))
        }
        lengths = [math.prod(shape) for of_slot in shapes.values() for shape in of_slot]
        if (payload.dtype, payload.shape) != (torch.float32, (sum(lengths),)):
            raise ValueError("has the wrong size")
        parts = iter(payload.split(lengths))
        return [(slot, [next(parts).view(shape) for shape in of_slot]) for slot, of_slot in shapes.items()]

    def _sides(self, slot: Slot) -> tuple[int, int] | None:
        """The rows and columns of the slot as a matrix; None if factoring would not halve it."""
        count, rows = math.prod(slot.shape), slot.shape[0] if slot.shape else 1
        return (rows, count // rows) if count and 2 * self.rank * (rows + count // rows) <= count else None

    def _partition(self, load: FlatGradients) -> tuple[list[Tensor], list[tuple[Tensor, Tensor, Tensor]]]:
        """What travels whole; and each matrix with its residual added, the factor to start from, and its values."""
        lengths, notes = [slot.length for slot in load.slots], load.memory.notes
        whole, matrices = [], []
        parts = zip(load.slots, load.values.split(lengths), load.residual.split(lengths), strict=True)
        for slot, values, residual in parts:
            if (sides := self._sides(slot)) is None:
                whole.append(values)
                continue
            count = math.prod(sides)
            matrix = residual[:count].add_(values[:count], alpha=load.scale).view(sides)
            if slot.name not in notes or notes[slot.name].shape != (sides[1], self.rank):
                notes[slot.name] = _random(slot.name, sides[1], self.rank)
            notes[slot.name] = notes[slot.name].to(matrix.device)
            matrices.append((matrix, notes[slot.name], values[:count].view(sides)))
        return whole, matrices


def _warm_start(q: Tensor, start: Tensor) -> None:
    direction = q / q.abs().amax(0)
    # A direction in which the gradient was zero, or not finite, would be lost for good.
    start.copy_(torch.where(direction.isfinite().all(0), direction, start))


def _random(name: str, rows: int, columns: int) -> Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.randn(rows, columns, generator=generator, dtype=torch.float32, device="cpu")


def _joined(tensors: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """A copy of them end to end, and a view of it for each."""
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    parts = flat.split([tensor.numel() for tensor in tensors])
    return flat, [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]

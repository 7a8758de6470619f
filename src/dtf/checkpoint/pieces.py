"""Which part of a whole tensor a rank holds. Under a split layout, each parameter carries its `Piece`."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

Span = tuple[int, int]
_Box = tuple[slice, ...]


@dataclass(frozen=True)
class Piece:
    #: Of the whole.
    shape: tuple[int, ...]
    #: For each dimension, the runs of indices that are held, end to end.
    spans: tuple[tuple[Span, ...], ...]

    @staticmethod
    def whole(shape: Sequence[int]) -> "Piece":
        return Piece(tuple(shape), tuple(((0, length),) for length in shape))

    @property
    def local_shape(self) -> tuple[int, ...]:
        return tuple(sum(stop - start for start, stop in runs) for runs in self.spans)

    def narrowed(self, dim: int, wanted: Sequence[Span]) -> "Piece":
        """A piece of this piece. `wanted` counts within what is held."""
        runs = [
            (whole.start + max(start, held.start) - held.start, whole.start + min(stop, held.stop) - held.start)
            for start, stop in wanted
            for whole, held in _paired(self.spans[dim])
            if max(start, held.start) < min(stop, held.stop)
        ]
        return Piece(self.shape, (*self.spans[:dim], tuple(runs), *self.spans[dim + 1 :]))

    def cut(self, whole: torch.Tensor, device: torch.device | str) -> torch.Tensor:
        """A copy of this piece of `whole`."""
        held = whole.new_empty(self.local_shape, device=device)
        for outer, inner in self._boxes():
            held[inner] = whole[outer]
        return held

    def place(self, held: torch.Tensor, whole: torch.Tensor) -> None:
        for outer, inner in self._boxes():
            whole[outer] = held[inner]

    def _boxes(self) -> Iterator[tuple[_Box, _Box]]:
        for pairs in itertools.product(*map(_paired, self.spans)):
            yield tuple(whole for whole, _ in pairs), tuple(held for _, held in pairs)


def _paired(runs: Sequence[Span]) -> list[tuple[slice, slice]]:
    ends = itertools.accumulate(stop - start for start, stop in runs)
    return [
        (slice(start, stop), slice(end - (stop - start), end)) for (start, stop), end in zip(runs, ends, strict=True)
    ]


def chunk(length: int, rank: int, size: int) -> Span:
    """A rank's run of `length` items, as FSDP and DTensor cut them."""
    each = -(-length // size)
    return min(rank * each, length), min((rank + 1) * each, length)


def piece_of(tensor: Any) -> Piece | None:
    return getattr(tensor, "_dtf_piece", None)


def mark(tensor: torch.Tensor, piece: Piece) -> torch.Tensor:
    vars(tensor)["_dtf_piece"] = piece
    return tensor


def whole_shape(tensor: torch.Tensor) -> tuple[int, ...]:
    piece = piece_of(tensor)
    return tuple(tensor.shape) if piece is None else piece.shape


def layout(module: nn.Module) -> dict[str, int] | None:
    """The ranks of each kind of parallelism, if the module is split."""
    return vars(module).get("_dtf_layout")


def is_split(module: nn.Module) -> bool:
    return layout(module) is not None


def absent(module: nn.Module) -> dict[str, tuple[int, ...]]:
    """The names and shapes in a split module's state that only other pipeline stages hold."""
    return vars(module).get("_dtf_absent", {})  # type: ignore[no-any-return]


def unset(module: nn.Module) -> set[str]:
    """The names of tensors from the meta device that have been neither initialised nor loaded."""
    return vars(module).get("_dtf_unset", set())  # type: ignore[no-any-return]

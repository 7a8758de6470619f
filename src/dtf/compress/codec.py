"""Codec: the interface, and the sums over ranks that follow from it."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from dtf.compress.formats import ROW
from dtf.compress.memory import Load, Slots
from dtf.compress.twins import tiles
from dtf.compress.wire import Wire
from dtf.errors import UsageError


class Codec:
    """A way to write gradients in fewer bytes. To make your own, implement `encode` and `decode`.

    dtf does the rest: error feedback, non-finite values, the exchange and checkpoints.
    """

    #: The values in a row.
    width: int = ROW
    #: Whether what a step's encoding loses is added to the next step's gradient.
    error_feedback: bool = True

    def encode(self, rows: Tensor) -> Tensor:
        """From a float32 matrix of finite values, a uint8 matrix of a fixed width. Each row stands by itself."""
        raise UsageError(f"{self} has no encode method. A dtf.Codec needs encode(rows) and decode(records).")

    def decode(self, records: Tensor) -> Tensor:
        """The float32 rows that `records` stand for. All ranks must get the very same."""
        raise UsageError(f"{self} has no decode method. A dtf.Codec needs encode(rows) and decode(records).")

    def __str__(self) -> str:
        return type(self).__name__

    def _prepare(self, device: torch.device) -> None:
        """Before the first step: fail now if it cannot work."""
        if not isinstance(self.width, int) or self.width < 1:
            raise UsageError(f"{self}.width must be a whole number above 0, not {self.width!r}.")
        sample = torch.linspace(-1, 1, 3 * self.width, dtype=torch.float32, device=device).view(3, -1)
        records, fewer = self.encode(sample.clone()), self.encode(sample[:2].clone())
        if not _is(records, torch.uint8, 3) or not _is(fewer, torch.uint8, 2, records.shape[1]):
            raise UsageError(
                f"{self}.encode must return a uint8 matrix with a record of one size for each row, but for 3 rows it "
                f"gave {_describe(records)}, and for 2 {_describe(fewer)}. Use .view(torch.uint8) on other types."
            )
        if not _is(rows := self.decode(records), torch.float32, 3, self.width):
            raise UsageError(f"{self}.decode must return float32 of shape [3, {self.width}], not {_describe(rows)}.")
        vars(self)["_encoded_bytes"] = records.shape[1]

    @property
    def _record_bytes(self) -> int:
        """A last byte says whether the row was finite."""
        encoded: int = vars(self)["_encoded_bytes"]
        return encoded + 1

    def _shrinks(self, values: Tensor) -> bool:
        return values.is_floating_point() and self._record_bytes < self.width * values.element_size()

    def _new_payloads(self, parts: int, values: int, device: torch.device) -> Tensor:
        return torch.empty(parts, -(-values // self.width), self._record_bytes, dtype=torch.uint8, device=device)

    def _compress(self, values: Tensor, residual: Tensor, payload: Tensor, scale: float) -> None:
        """Encode `values * scale + residual`, and leave in `residual` what that lost. Without feedback it is empty."""
        owing = tiles(residual, self.width, changed=True)
        for rows, tile in tiles(values, self.width):
            tile = tile * scale
            if self.error_feedback:
                tile += (owed := next(owing)[1])
            is_lost = ~tile.isfinite().all(1, keepdim=True)
            records = self.encode(tile.masked_fill_(is_lost, 0).clone())
            payload[rows, :-1], payload[rows, -1:] = records, is_lost
            if self.error_feedback:
                torch.sub(tile, self.decode(records), out=owed).nan_to_num_(0, 0, 0).masked_fill_(is_lost, 0)
        next(owing, None)  # It writes a ragged last row back.

    def _add_up(self, payloads: Tensor, out: Tensor) -> None:
        """Set `out` to the sum of what the payloads stand for, in their order."""
        for rows, total in tiles(out, self.width, changed=True):
            total.zero_()
            for records in payloads[:, rows]:
                total += self.decode(records[:, :-1].clone(memory_format=torch.contiguous_format))
                total.masked_fill_(records[:, -1:] != 0, torch.nan)

    def _sum(self, load: Load, wire: Wire) -> Iterator[Any]:
        """Sum over the ranks, yielding twice at most what must be waited for. All end with the same bits.

        Each rank sums one share and encodes it again, so it sends under two payloads however many ranks there are.
        """
        values, residual = load.values, self._residual(load)
        if wire.size == 2:  # Swapping whole payloads costs the same, and rounds only once.
            payloads = self._new_payloads(2, len(values), values.device)
            self._compress(values, residual, payloads[wire.rank], load.scale)
            yield wire.gather(payloads)
            self._add_up(payloads, values)
            return
        shares = self._new_payloads(wire.size, -(-len(values) // wire.size), values.device)
        records, length = shares.flatten(0, 1), shares.shape[1] * self.width
        records[len(values) // self.width :].zero_()
        self._compress(values, residual, records, load.scale)
        received = torch.empty_like(shares)
        yield wire.swap(received, shares)
        mine = slice(wire.rank * length, (wire.rank + 1) * length)
        self._add_up(received, values[mine])
        del received
        # One residual serves both roundings: this adds back what the first took from this rank's own term.
        self._compress(values[mine], residual[mine], shares[wire.rank], 1.0)
        yield wire.gather(shares)
        self._add_up(records[None], values)

    def _sum_shares(self, load: Load, wire: Wire, out: Tensor) -> Iterator[Any]:
        """A reduce-scatter: `out` gets the sum of this rank's share of `load`."""
        shares, residual = self._new_payloads(wire.size, len(out), out.device), self._residual(load)
        for rank, payload in enumerate(shares):
            part = slice(rank * len(out), (rank + 1) * len(out))
            self._compress(load.values[part], residual[part], payload, load.scale)
        received = torch.empty_like(shares)
        yield wire.swap(received, shares)
        self._add_up(received, out)

    def _pack(self, load: Load) -> Tensor:
        """A payload for a round, where every island gets all of them."""
        payload = self._new_payloads(1, len(load.values), load.values.device)[0]
        self._compress(load.values, self._residual(load), payload, load.scale)
        return payload

    def _add_to(self, payload: Tensor, slots: Slots, total: Tensor) -> None:
        """`payload` is on the CPU."""
        self._add_up(payload[None].to(total.device), term := torch.empty_like(total, dtype=torch.float32))
        total += term

    def _largest(self, payload: Tensor, slots: Slots) -> float:
        """Of the values that a stranger's payload stands for. Raises a ValueError that says what it "has" wrong."""
        values = torch.empty(self._check_size(payload, slots), dtype=torch.float32, device="cpu")
        self._add_up(payload[None], values)
        return float(torch.stack(values.aminmax()).abs().max())

    def _check_size(self, payload: Tensor, slots: Slots) -> int:
        count = sum(slot.length for slot in slots)
        if not _is(payload, torch.uint8, -(-count // self.width), self._record_bytes):
            raise ValueError("has the wrong size")
        return count

    def _residual(self, load: Load) -> Tensor:
        return load.residual if self.error_feedback else _nothing(load.values.device)


@functools.cache
def _nothing(device: torch.device) -> Tensor:
    return torch.empty(0, dtype=torch.float32, device=device)


def _is(value: Any, dtype: torch.dtype, *shape: int) -> bool:
    return (
        isinstance(value, Tensor) and value.dtype == dtype and value.dim() == 2 and value.shape[: len(shape)] == shape
    )


def _describe(value: Any) -> str:
    if not isinstance(value, Tensor):
        return f"a {type(value).__name__}"
    return f"{str(value.dtype).removeprefix('torch.')} of shape {list(value.shape)}"

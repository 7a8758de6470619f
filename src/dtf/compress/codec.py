"""`Codec`, which users subclass, and `Compressor`, which has the compressed collectives that dtf calls.

Error feedback follows Seide et al., "1-bit stochastic gradient descent" (2014).
"""

from collections.abc import Iterator
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor

from dtf.comm.mesh import Axis
from dtf.compress import async_ops
from dtf.compress.codec_state import FlatGradients, Slots
from dtf.compress.formats import ROW
from dtf.compress.reference import tiles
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


class Compressor(Codec):
    """A codec with all that dtf needs of it. The built-in codecs are compressors, and `CustomCodec` wraps a user's.

    A *record* is one encoded row, and a *payload* is the records of one flat tensor.
    """

    @property
    def original(self) -> Codec:
        """The codec as the script knows it."""
        return self

    def describe(self) -> str:
        """The codec's name, with its settings if it is a dataclass. Ranks compare it, and checkpoints store it."""
        return repr(self.original) if is_dataclass(self.original) else str(self)

    def prepare(self, device: torch.device) -> None:
        """Check before the first step that the codec works on `device`."""

    @property
    def record_bytes(self) -> int:
        raise NotImplementedError

    def shrinks(self, values: Tensor) -> bool:
        """Whether encoding makes `values` smaller."""
        return values.is_floating_point() and self.record_bytes < self.width * values.element_size()

    def new_payloads(self, parts: int, values: int, device: torch.device) -> Tensor:
        """Room for `parts` payloads of so many `values` each."""
        return torch.empty(parts, -(-values // self.width), self.record_bytes, dtype=torch.uint8, device=device)

    def compress(self, values: Tensor, residual: Tensor, payload: Tensor, scale: float) -> None:
        """Encode `values * scale + residual`, and leave in `residual` what that lost. Without feedback it is empty."""
        raise NotImplementedError

    def add_up(self, payloads: Tensor, out: Tensor) -> None:
        """Set `out` to the sum of what the payloads stand for, in their order."""
        raise NotImplementedError

    def all_reduce(self, load: FlatGradients, axis: Axis) -> Iterator[Any]:
        """Sum over the ranks, yielding twice at most what must be waited for. All end with the same bits.

        Each rank sums one share and encodes it again, so it sends under two payloads however many ranks there are.
        """
        values, residual = load.values, self._residual(load)
        if axis.size == 2:  # Swapping whole payloads costs the same, and rounds only once.
            payloads = self.new_payloads(2, len(values), values.device)
            self.compress(values, residual, payloads[axis.rank], load.scale)
            yield async_ops.all_gather(payloads, axis)
            self.add_up(payloads, values)
            return
        shares = self.new_payloads(axis.size, -(-len(values) // axis.size), values.device)
        records, length = shares.flatten(0, 1), shares.shape[1] * self.width
        records[len(values) // self.width :].zero_()
        self.compress(values, residual, records, load.scale)
        received = torch.empty_like(shares)
        yield async_ops.all_to_all(received, shares, axis)
        mine = slice(axis.rank * length, (axis.rank + 1) * length)
        self.add_up(received, values[mine])
        del received
        # One residual serves both roundings: this adds back what the first took from this rank's own term.
        self.compress(values[mine], residual[mine], shares[axis.rank], 1.0)
        yield async_ops.all_gather(shares, axis)
        self.add_up(records[None], values)

    def reduce_scatter(self, load: FlatGradients, axis: Axis, out: Tensor) -> Iterator[Any]:
        """Set `out` to the ranks' sum of this rank's share of `load`."""
        shares, residual = self.new_payloads(axis.size, len(out), out.device), self._residual(load)
        for rank, payload in enumerate(shares):
            part = slice(rank * len(out), (rank + 1) * len(out))
            self.compress(load.values[part], residual[part], payload, load.scale)
        received = torch.empty_like(shares)
        yield async_ops.all_to_all(received, shares, axis)
        self.add_up(received, out)

    def pack(self, load: FlatGradients) -> Tensor:
        """Encode one payload for a round, in which every island receives every payload."""
        payload = self.new_payloads(1, len(load.values), load.values.device)[0]
        self.compress(load.values, self._residual(load), payload, load.scale)
        return payload

    def add_to(self, payload: Tensor, slots: Slots, total: Tensor) -> None:
        """Decode a payload, which is on the CPU, and add it to `total`."""
        self.add_up(payload[None].to(total.device), term := torch.empty_like(total, dtype=torch.float32))
        total += term

    def largest(self, payload: Tensor, slots: Slots) -> float:
        """The largest magnitude in an untrusted payload. A ValueError says what the payload "has" wrong."""
        values = torch.empty(self._check_size(payload, slots), dtype=torch.float32, device="cpu")
        self.add_up(payload[None], values)
        return float(torch.stack(values.aminmax()).abs().max())

    def _check_size(self, payload: Tensor, slots: Slots) -> int:
        count = sum(slot.length for slot in slots)
        if not _is_matrix(payload, torch.uint8, -(-count // self.width), self.record_bytes):
            raise ValueError("has the wrong size")
        return count

    def _residual(self, load: FlatGradients) -> Tensor:
        return load.residual if self.error_feedback else load.values.new_empty(0, dtype=torch.float32)


class CustomCodec(Compressor):
    """Runs a user's codec. It adds a last byte to each record, which says whether the row was finite."""

    def __init__(self, codec: Codec) -> None:
        self._codec, self.width, self.error_feedback = codec, codec.width, codec.error_feedback

    def __str__(self) -> str:
        return str(self._codec)

    @property
    def original(self) -> Codec:
        return self._codec

    @property
    def record_bytes(self) -> int:
        return self._encoded_bytes + 1

    def prepare(self, device: torch.device) -> None:
        if not isinstance(self.width, int) or self.width < 1:
            raise UsageError(f"{self}.width must be a whole number above 0, not {self.width!r}.")
        sample = torch.linspace(-1, 1, 3 * self.width, dtype=torch.float32, device=device).view(3, -1)
        records, fewer = self._codec.encode(sample.clone()), self._codec.encode(sample[:2].clone())
        if not _is_matrix(records, torch.uint8, 3) or not _is_matrix(fewer, torch.uint8, 2, records.shape[1]):
            raise UsageError(
                f"{self}.encode must return a uint8 matrix with a record of one size for each row, but for 3 rows it "
                f"gave {_describe(records)}, and for 2 {_describe(fewer)}. Use .view(torch.uint8) on other types."
            )
        if not _is_matrix(rows := self._codec.decode(records), torch.float32, 3, self.width):
            raise UsageError(f"{self}.decode must return float32 of shape [3, {self.width}], not {_describe(rows)}.")
        self._encoded_bytes = records.shape[1]

    def compress(self, values: Tensor, residual: Tensor, payload: Tensor, scale: float) -> None:
        residual_tiles = tiles(residual, self.width, changed=True)
        for rows, tile in tiles(values, self.width):
            tile = tile * scale
            if self.error_feedback:
                _, residual_tile = next(residual_tiles)
                tile += residual_tile
            is_non_finite = ~tile.isfinite().all(1, keepdim=True)
            records = self._codec.encode(tile.masked_fill_(is_non_finite, 0).clone())
            payload[rows, :-1], payload[rows, -1:] = records, is_non_finite
            if self.error_feedback:
                torch.sub(tile, self._codec.decode(records), out=residual_tile)
                residual_tile.nan_to_num_(0, 0, 0).masked_fill_(is_non_finite, 0)
        next(residual_tiles, None)  # It writes a ragged last row back.

    def add_up(self, payloads: Tensor, out: Tensor) -> None:
        for rows, total in tiles(out, self.width, changed=True):
            total.zero_()
            for records in payloads[:, rows]:
                total += self._codec.decode(records[:, :-1].clone(memory_format=torch.contiguous_format))
                total.masked_fill_(records[:, -1:] != 0, torch.nan)


def _is_matrix(value: Any, dtype: torch.dtype, *shape: int) -> bool:
    is_matrix = isinstance(value, Tensor) and value.dim() == 2
    return is_matrix and value.dtype == dtype and value.shape[: len(shape)] == shape


def _describe(value: Any) -> str:
    if not isinstance(value, Tensor):
        return f"a {type(value).__name__}"
    return f"{str(value.dtype).removeprefix('torch.')} of shape {list(value.shape)}"

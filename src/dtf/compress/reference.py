"""The reference kernels, in plain torch for any device. They work on tiles that fit in a CPU's cache.

`values`, `residual` and `out` are flat. A `payload` has a record for each row, and `payloads` stacks several ranks'.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from dtf.compress.formats import BLOCKS, CHUNK, NAN, ROW, SEGMENTS, SMALLEST_STEP, TOO_LARGE, marker_bytes

_CPU_TILE = 1 << 18
_DEVICE_TILE = 1 << 20


def tiles(flat: Tensor, width: int, *, changed: bool = False) -> Iterator[tuple[slice, Tensor]]:
    """`flat` as float32 matrices of whole rows, each with the numbers of its rows."""
    rows = max(1, (_CPU_TILE if flat.is_cpu else _DEVICE_TILE) // width)
    for number, part in enumerate(flat.split(rows * width) if len(flat) else ()):
        tile = part.float()
        tile = F.pad(tile, (0, missing)) if (missing := -len(part) % width) else tile
        yield slice(number * rows, number * rows + len(tile) // width), tile.view(-1, width)
        if changed and tile is not part:
            part.copy_(tile[: len(part)])


def cast(values: Tensor, payload: Tensor, scale: float) -> None:
    """Write `values * scale` to `payload` as bf16."""
    halves = payload.view(torch.bfloat16)
    for rows, tile in tiles(values, ROW):
        halves[rows] = tile if scale == 1 else tile * scale
        if not tile.is_cpu or tile.sum().isnan():  # Devices differ in the bits of a NaN.
            payload.view(torch.int16)[rows].masked_fill_(halves[rows].isnan(), NAN)


def quantise(values: Tensor, residual: Tensor, payload: Tensor, scale: float, bits: int) -> None:
    """Quantise `values * scale + residual` into `payload`, and leave the rounding error in `residual`."""
    codes, steps = _codes_and_steps(payload, bits)
    work = residual[:0]
    for (rows, tile), (_, carried) in zip(tiles(values, ROW), tiles(residual, ROW, changed=True), strict=True):
        work = work if work.shape == tile.shape else torch.empty_like(tile)
        carried.add_(tile if scale == 1 else torch.mul(tile, scale, out=work))
        carried = carried.view(len(tile), -1, BLOCKS[bits])
        blocks = torch.abs(carried, out=work.view_as(carried))
        top = blocks.view(torch.int32).amax(-1, keepdim=True)  # Integers order as floats do, and are quicker.
        lost = top >= TOO_LARGE << 16 if not top.is_cpu or int(top.max()) >= TOO_LARGE << 16 else None
        if lost is not None:
            carried.masked_fill_(lost, 0)
            top.masked_fill_(lost, 0)
        step = top.view(torch.float32).mul_(1 / (2 ** (bits - 1) - 1))
        top.add_(0xFFFF).bitwise_and_(-0x10000).clamp_(min=SMALLEST_STEP << 16)  # Up to a bf16.
        torch.mul(carried, step.reciprocal(), out=blocks).round_()
        carried.addcmul_(blocks, step, value=-1)
        if lost is not None:
            top.masked_fill_(lost, NAN << 16)
        steps[rows] = top.view(torch.int16)[..., 1]
        if bits == 8:
            codes[rows] = work
        else:
            low, high = work.to(torch.int8).chunk(2, 1)
            torch.add(low.bitwise_and_(15), high, alpha=16, out=codes[rows])


def add_up(payloads: Tensor, out: Tensor, bits: int) -> None:
    """Set `out` to the sum of what the payloads stand for, in their order."""
    for rows, total in tiles(out, ROW, changed=True):
        for number, payload in enumerate(payloads[:, rows]):
            term = torch.empty_like(total) if number else total
            if bits == 16:
                term.copy_(payload.view(torch.bfloat16))
            else:
                codes, steps = _codes_and_steps(payload, bits)
                if bits == 8:
                    term.copy_(codes)
                else:
                    term[:, : ROW // 2], term[:, ROW // 2 :] = (codes * 16) >> 4, codes >> 4
                term.view(len(term), -1, BLOCKS[bits]).mul_(steps.view(torch.bfloat16).float().unsqueeze(-1))
            if number:
                total.add_(term)


def select(values: Tensor, remainder: Tensor, payload: Tensor, scale: float, decay: float, keep: int) -> None:
    """Encode the `keep` largest of each row of `values * scale + remainder * decay`; `remainder` keeps the rest.

    Values are ranked by their first 16 bits and then by their index, so the choice is the same on any device.
    """
    places = torch.arange(CHUNK - 1, -1, -1, dtype=torch.int32, device=values.device)
    for (rows, tile), (_, carried) in zip(tiles(values, CHUNK), tiles(remainder, CHUNK, changed=True), strict=True):
        keys = tile * scale
        carried.mul_(decay).add_(keys)
        keys = torch.bitwise_right_shift(carried.view(torch.int32), 4, out=keys.view(torch.int32))
        keys = _largest(keys.bitwise_and_(0x7FFF000).bitwise_or_(places), keep)
        top = keys.amax(1, keepdim=True) >> 12
        order = ((~keys & (CHUNK - 1)) + (keys < CHUNK) * CHUNK).sort(1).values  # Zeros last, as they are not sent.
        index, is_sent = order & (CHUNK - 1), order < CHUNK
        had = carried.gather(1, index)
        size = _mean_size(torch.where(is_sent, had, 0), is_sent, top)
        is_lost = top >= TOO_LARGE
        # Not by scatter_add_, here and below: a GPU's atomic addition flushes denormals.
        carried.scatter_(1, index, torch.where(is_sent, had - _from_bf16(size).copysign(had), had))
        if not carried.is_cpu or is_lost.any():
            carried.masked_fill_(is_lost, 0)
        size.masked_fill_(is_lost, NAN)
        payload[rows, :keep] = ((index & 127) | (had < 0) * 128) * is_sent
        payload[rows, keep:-2] = _markers((order >> 7).clamp_(max=SEGMENTS), keep)
        payload[rows, -2:] = torch.cat([size & 255, size >> 8], 1)


def apply(payloads: Tensor, out: Tensor, keep: int) -> None:
    """Add to `out` what the sparse payloads stand for, in their order."""
    shifts = torch.arange(8, dtype=torch.uint8, device=out.device)
    places = torch.arange(8 * marker_bytes(keep), device=out.device)
    rows = _DEVICE_TILE // 8 // len(places)
    for number, part in enumerate(out.split(rows * CHUNK) if len(out) else ()):
        starts = torch.arange(0, len(part), CHUNK, device=out.device).unsqueeze(1)
        for records in payloads[:, number * rows : number * rows + len(starts)]:
            markers = ((records[:, keep:-2, None] >> shifts) & 1).flatten(1)
            segment = markers.cumsum(1)
            rank = places - segment
            byte = records.gather(1, rank.clamp(0, keep - 1))
            index = starts + (segment << 7) + (byte & 127)
            is_sent = (markers == 0) & (segment < SEGMENTS) & (rank < keep) & (index < len(part))
            size = _from_bf16(records[:, -2:-1].int() | records[:, -1:].int() << 8)
            change = torch.where(is_sent, torch.where(byte > 127, -size, size), 0).flatten()
            # Entries that hold nothing all write to the first weight, and must agree on what.
            is_first = (index := index.mul_(is_sent).flatten()) == 0
            change = torch.where(is_first, torch.where(is_first, change, 0).sum(), change)
            part.scatter_(0, index, part.gather(0, index) + change)


def _codes_and_steps(payload: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    return payload.view(torch.int8)[:, : ROW * bits // 8], payload.view(torch.int16)[:, ROW * bits // 16 :]


def _from_bf16(bits: Tensor) -> Tensor:
    return (bits << 16).view(torch.float32)


def _largest(keys: Tensor, count: int) -> Tensor:
    """Of each row, in any order."""
    if count <= 128:  # They are in the groups with the largest maxima, which leaves topk a fraction to look at.
        groups = keys.view(len(keys), 8, -1)
        best = groups.amax(1, keepdim=True).topk(count, sorted=False).indices
        keys = groups.gather(2, best.expand(-1, 8, -1)).flatten(1)
    return keys.topk(count, sorted=False).values


def _mean_size(sent: Tensor, is_sent: Tensor, top: Tensor) -> Tensor:
    """As the bits of a bf16. The sum is of integers, so its order does not matter."""
    exponent = (top >> 7).clamp_(min=19) - 18
    units = (sent.abs() * _from_bf16((254 - exponent) << 7)).int().sum(1, keepdim=True)
    mean = units.float() / is_sent.sum(1, keepdim=True).clamp_(min=1).float() * _from_bf16(exponent << 7)
    return mean.view(torch.int32) >> 16


def _markers(segments: Tensor, keep: int) -> Tensor:
    counts = segments.new_zeros(len(segments), SEGMENTS + 1).scatter_add_(1, segments, torch.ones_like(segments))
    places = (counts[:, :SEGMENTS] + 1).cumsum(1) - 1
    return segments.new_zeros(len(segments), marker_bytes(keep)).scatter_add_(1, places >> 3, 1 << (places & 7))

"""The kernels in Triton: one pass over memory each, and one program for each row. `reference` documents each."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dtf.compress import formats

_ROW = tl.constexpr(formats.ROW)
_HALF = tl.constexpr(formats.ROW // 2)
_CHUNK = tl.constexpr(formats.CHUNK)
_SEGMENTS = tl.constexpr(formats.SEGMENTS)
_NAN = tl.constexpr(formats.NAN)
_TOO_LARGE = tl.constexpr(formats.TOO_LARGE)
_SMALLEST_STEP = tl.constexpr(formats.SMALLEST_STEP)
#: Adding this to a small float32 leaves no bits for a fraction.
_ROUNDER = tl.constexpr(1.5 * 2**23)

#: A fused multiply and add would round once where the reference kernels round twice.
OPTIONS = {"enable_fp_fusion": False}

_kernel: Callable[[Callable[..., Any]], Callable[..., Any]] = triton.jit


def launch(kernel: Any, rows: int, *args: Any, **constants: int) -> None:
    """Launch `kernel` with one program for each row."""
    if rows:
        kernel[(rows,)](*args, **constants, **OPTIONS)


def cast(values: Tensor, payload: Tensor, scale: float) -> None:
    launch(_cast, triton.cdiv(len(values), formats.ROW), values, payload.view(torch.int16), len(values), float(scale))


def quantise(values: Tensor, residual: Tensor, payload: Tensor, scale: float, bits: int) -> None:
    arguments = values, residual, payload.view(torch.int8), payload.view(torch.int16), len(values), float(scale)
    launch(_quantise, triton.cdiv(len(values), formats.ROW), *arguments, **_dense_format(bits))


def add_up(payloads: Tensor, out: Tensor, bits: int) -> None:
    arguments = payloads.view(torch.int8), payloads.view(torch.int16), out, len(out), payloads.shape[1]
    launch(_add_up, triton.cdiv(len(out), formats.ROW), *arguments, PARTS=len(payloads), **_dense_format(bits))


def select(values: Tensor, remainder: Tensor, payload: Tensor, scale: float, decay: float, keep: int) -> None:
    arguments = values, remainder, payload, len(values), float(scale), float(decay)
    launch(_select, triton.cdiv(len(values), formats.CHUNK), *arguments, **_sparse_format(keep), num_warps=8)


def apply(payloads: Tensor, out: Tensor, keep: int) -> None:
    arguments = payloads, out, len(out), payloads.shape[1]
    launch(_apply, triton.cdiv(len(out), formats.CHUNK), *arguments, PARTS=len(payloads), **_sparse_format(keep))


def _dense_format(bits: int) -> dict[str, int]:
    return {"BITS": bits, "BLOCK": formats.BLOCKS.get(bits, 256), "BYTES": formats.dense_bytes(bits)}


def _sparse_format(keep: int) -> dict[str, int]:
    bits = triton.next_power_of_2(8 * formats.marker_bytes(keep))
    return {"KEEP": keep, "BYTES": formats.sparse_bytes(keep), "MARKER_BITS": bits}


@_kernel
def _bits_of(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@_kernel
def _from_bf16(bits: tl.tensor) -> tl.tensor:
    return (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)


@_kernel
def _to_bf16(x: tl.tensor) -> tl.tensor:
    """By hand, since Triton's interpreter rounds otherwise than a GPU does."""
    bits = _bits_of(x)
    return tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, _NAN).to(tl.int16)


@_kernel
def _load(values: tl.tensor, at: tl.tensor, count: tl.tensor) -> tl.tensor:
    x = tl.load(values + at, at < count, 0)
    if x.dtype == tl.bfloat16:
        x = _from_bf16(x.to(tl.int16, bitcast=True))
    return x.to(tl.float32)


@_kernel
def _store(out: tl.tensor, at: tl.tensor, count: tl.tensor, x: tl.tensor) -> None:
    if out.dtype.element_ty == tl.bfloat16:
        x = _to_bf16(x).to(tl.bfloat16, bitcast=True)
    tl.store(out + at, x, at < count)


@_kernel
def _blocks(BLOCK: tl.constexpr) -> tl.tensor:
    """The places in half a row, a block to a line."""
    return tl.arange(0, _HALF // BLOCK)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]


@_kernel
def _cast(values: tl.tensor, halves: tl.tensor, count: tl.tensor, scale: tl.tensor) -> None:
    at = tl.program_id(0).to(tl.int64) * _ROW + tl.arange(0, _ROW)
    tl.store(halves + at, _to_bf16(_load(values, at, count) * scale))


@_kernel
def _quantise_half(
    values: tl.tensor,
    residual: tl.tensor,
    steps: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    at = start + _blocks(BLOCK)
    x = tl.load(residual + at, at < count, 0) + _load(values, at, count) * scale
    top = tl.max(_bits_of(x) & 0x7FFFFFFF, 1)
    is_finite = top < _TOO_LARGE << 16
    step = _bits_of(tl.where(is_finite, top, 0).to(tl.float32, bitcast=True) * (1.0 / ((1 << (BITS - 1)) - 1)))
    step = tl.maximum((step + 0xFFFF) >> 16, _SMALLEST_STEP)
    size = _from_bf16(step)
    x = tl.where(is_finite[:, None], x, 0.0)
    codes = (x * tl.div_rn(tl.full(size.shape, 1.0, tl.float32), size)[:, None] + _ROUNDER) - _ROUNDER
    tl.store(residual + at, x - codes * size[:, None], at < count)
    tl.store(steps + tl.arange(0, _HALF // BLOCK), tl.where(is_finite, step, _NAN).to(tl.int16))
    return codes.to(tl.int32)


@_kernel
def _quantise(
    values: tl.tensor,
    residual: tl.tensor,
    codes: tl.tensor,
    halves: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
    BYTES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    steps = halves + row * (BYTES // 2) + _ROW * BITS // 16
    low = _quantise_half(values, residual, steps, row * _ROW, count, scale, BITS, BLOCK)
    high = _quantise_half(values, residual, steps + _HALF // BLOCK, row * _ROW + _HALF, count, scale, BITS, BLOCK)
    codes += row * BYTES + _blocks(BLOCK)
    if BITS == 8:
        tl.store(codes, low.to(tl.int8))
        tl.store(codes + _HALF, high.to(tl.int8))
    else:
        tl.store(codes, ((low & 15) + high * 16).to(tl.int8))


@_kernel
def _add_up(
    codes: tl.tensor,
    halves: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    PARTS: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
    BYTES: tl.constexpr,
) -> None:
    row, places = tl.program_id(0).to(tl.int64), _blocks(BLOCK)
    low, high, record = tl.zeros(places.shape, tl.float32), tl.zeros(places.shape, tl.float32), row
    for _ in range(PARTS):
        if BITS == 16:
            low += _from_bf16(tl.load(halves + record * _ROW + places))
            high += _from_bf16(tl.load(halves + record * _ROW + _HALF + places))
        else:
            first = tl.load(codes + record * BYTES + places).to(tl.int32)
            if BITS == 8:
                second = tl.load(codes + record * BYTES + _HALF + places).to(tl.int32)
            else:
                first, second = ((first & 15) ^ 8) - 8, first >> 4
            steps = halves + record * (BYTES // 2) + _ROW * BITS // 16 + tl.arange(0, _HALF // BLOCK)
            low += first.to(tl.float32) * _from_bf16(tl.load(steps))[:, None]
            high += second.to(tl.float32) * _from_bf16(tl.load(steps + _HALF // BLOCK))[:, None]
        record += rows
    _store(out, row * _ROW + places, count, low)
    _store(out, row * _ROW + _HALF + places, count, high)


@_kernel
def _select(
    values: tl.tensor,
    remainder: tl.tensor,
    payload: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    decay: tl.tensor,
    KEEP: tl.constexpr,
    BYTES: tl.constexpr,
    MARKER_BITS: tl.constexpr,
) -> None:
    row, segment, lane = tl.program_id(0).to(tl.int64), tl.arange(0, _SEGMENTS), tl.arange(0, 128)[None, :]
    values, remainder, record = values + row * _CHUNK, remainder + row * _CHUNK, payload + row * BYTES
    at, count = segment[:, None] * 128 + lane, tl.minimum(count - row * _CHUNK, _CHUNK).to(tl.int32)
    x = tl.load(remainder + at, at < count, 0) * decay + _load(values, at, count) * scale
    key = (_bits_of(x) >> 4) & 0x7FFF000 | (_CHUNK - 1 - at)
    top = tl.max(key) >> 12

    # A bound that KEEP keys reach is found bit by bit, in registers. Nothing is sorted.
    least, bit = top * 0, top * 0 + (1 << 26)
    while bit > 0:
        reach = tl.sum((key >= (least | bit)).to(tl.int32))
        least = tl.where(reach >= KEEP, least | bit, least)
        bit = tl.where(reach == KEEP, 0, bit >> 1)
    is_sent = key >= tl.maximum(least, _CHUNK)  # A zero is not.
    in_segment = tl.sum(is_sent.to(tl.int32), 1)
    ends, sent = tl.cumsum(in_segment, 0), tl.sum(in_segment)

    is_finite = top < _TOO_LARGE
    exponent = tl.maximum(top >> 7, 19) - 18
    units = (tl.where(is_sent & is_finite, tl.abs(x), 0.0) * _from_bf16((254 - exponent) << 7)).to(tl.int32)
    mean = tl.div_rn(tl.sum(units).to(tl.float32), tl.maximum(sent, 1).to(tl.float32)) * _from_bf16(exponent << 7)
    size = tl.where(is_finite, _bits_of(mean) >> 16, _NAN)
    left = tl.where(is_sent, x - tl.where(x < 0, -_from_bf16(size), _from_bf16(size)), x)
    tl.store(remainder + at, tl.where(is_finite, left, 0.0), at < count)

    rank = tl.cumsum(is_sent.to(tl.int32), 1) + (ends - in_segment - 1)[:, None]
    tl.store(record + rank, (lane | tl.where(x < 0, 128, 0)).to(tl.uint8), is_sent)
    spare = tl.arange(0, MARKER_BITS)
    tl.store(record + spare, tl.zeros(spare.shape, tl.uint8), (spare >= sent) & (spare < KEEP))
    byte, marker = tl.arange(0, MARKER_BITS // 8), (ends + segment)[None, :]
    markers = tl.sum(tl.where(marker >> 3 == byte[:, None], 1 << (marker & 7), 0), 1)
    tl.store(record + KEEP + byte, markers.to(tl.uint8), byte < BYTES - KEEP - 2)
    tl.store(record + BYTES - 2 + tl.arange(0, 2), ((size >> 8 * tl.arange(0, 2)) & 255).to(tl.uint8))


@_kernel
def _apply(
    payloads: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    PARTS: tl.constexpr,
    KEEP: tl.constexpr,
    BYTES: tl.constexpr,
    MARKER_BITS: tl.constexpr,
) -> None:
    row, place = tl.program_id(0).to(tl.int64), tl.arange(0, MARKER_BITS)
    number = row
    for _ in range(PARTS):
        record = payloads + number * BYTES
        markers = tl.load(record + KEEP + (place >> 3), place >> 3 < BYTES - KEEP - 2, 255).to(tl.int32)
        is_marker = (markers >> (place & 7)) & 1
        segment = tl.cumsum(is_marker, 0)
        is_sent = (is_marker == 0) & (segment < _SEGMENTS) & (place - segment < KEEP)
        byte = tl.load(record + place - segment, is_sent, 0).to(tl.int32)
        at = row * _CHUNK + segment * 128 + (byte & 127)
        is_sent &= at < count
        size = _from_bf16(tl.load(record + BYTES - 2).to(tl.int32) | tl.load(record + BYTES - 1).to(tl.int32) << 8)
        before = tl.load(out + at, is_sent, 0)
        tl.debug_barrier()  # Several threads can hold one place, and all must have read it.
        tl.store(out + at, tl.where(byte > 127, before - size, before + size), is_sent)
        tl.debug_barrier()  # The next part may change the same weight from another thread.
        number += rows

"""The kernels in C, for CPUs. Importing this module compiles them for this machine. `reference` documents each."""

import ctypes
import platform
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dtf.compress import formats, reference
from dtf.compress.formats import CHUNK, ROW


def _build() -> ctypes.CDLL:
    constants = {name: getattr(formats, name) for name in ("ROW", "CHUNK", "SEGMENTS", "TOO_LARGE", "SMALLEST_STEP")}
    constants |= {"NAN_BITS": formats.NAN, **{f"BLOCK_{bits}": size for bits, size in formats.BLOCKS.items()}}
    flags = ["-O3", "-shared", "-fPIC", "-fno-math-errno", "-fno-trapping-math"]
    flags += ["-ffp-contract=off"]  # A fused multiply-add would round otherwise than the reference kernels do.
    if platform.machine() == "x86_64":
        flags.append("-march=native")
    flags += [f"-D{name}={value}" for name, value in constants.items()]
    with tempfile.TemporaryDirectory(prefix="dtf-", ignore_cleanup_errors=True) as folder:
        library, source = Path(folder, "native.so"), Path(__file__).with_suffix(".c")
        subprocess.run(["cc", *flags, "-o", library, source], check=True, capture_output=True, timeout=60)
        return ctypes.CDLL(str(library))


_library = _build()


def cast(values: Tensor, payload: Tensor, scale: float) -> None:
    for rows, tile in _tiles(values, ROW):
        _call("cast", tile, _records(payload, rows, formats.dense_bytes(16)), len(tile), float(scale))


def quantise(values: Tensor, residual: Tensor, payload: Tensor, scale: float, bits: int) -> None:
    for rows, tile, residual_tile in _pairs(values, residual, ROW):
        records = _records(payload, rows, formats.dense_bytes(bits))
        _call("quantise", tile, residual_tile, records, len(tile), float(scale), bits)


def add_up(payloads: Tensor, out: Tensor, bits: int) -> None:
    _read("add_up", payloads, out, ROW, formats.dense_bytes(bits), bits)


def select(values: Tensor, remainder: Tensor, payload: Tensor, scale: float, decay: float, keep: int) -> None:
    size = formats.sparse_bytes(keep)
    for rows, tile, residual_tile in _pairs(values, remainder, CHUNK):
        records = _records(payload, rows, size)
        _call("select_largest", tile, residual_tile, records, size, len(tile), float(scale), float(decay), keep)


def apply(payloads: Tensor, out: Tensor, keep: int) -> None:
    if out.dtype == torch.float32:
        _read("apply", payloads, out, CHUNK, formats.sparse_bytes(keep), keep)
    else:  # The sum is in the weights' own precision.
        reference.apply(payloads, out, keep)


def _read(name: str, payloads: Tensor, out: Tensor, width: int, record_bytes: int, setting: int) -> None:
    payloads = payloads if payloads[0].is_contiguous() else payloads.contiguous()
    for rows, tile in _tiles(out, width, changed=True):
        first = _records(payloads[0], rows, record_bytes)
        _call(name, first, len(payloads), payloads.stride(0), record_bytes, tile, len(tile), setting)


def _tiles(flat: Tensor, width: int, *, changed: bool = False) -> Iterator[tuple[slice, Tensor]]:
    """As `reference.tiles`, but the ragged row stands apart, so that it alone is copied."""
    whole = len(flat) // width
    yield from reference.tiles(flat[: whole * width], width, changed=changed)
    for _, tile in reference.tiles(flat[whole * width :], width, changed=changed):
        yield slice(whole, whole + 1), tile


def _pairs(values: Tensor, residual: Tensor, width: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
    assert len(values) == len(residual)
    residual_tiles = _tiles(residual, width, changed=True)
    for (rows, tile), (_, residual_tile) in zip(_tiles(values, width), residual_tiles, strict=True):
        yield rows, tile, residual_tile


def _records(payload: Tensor, rows: slice, record_bytes: int) -> Tensor:
    """Checked, as the C code would run past their end."""
    records = payload[rows]
    assert records.shape == (rows.stop - rows.start, record_bytes) and records.dtype == torch.uint8
    return records


def _call(name: str, *arguments: Tensor | int | float) -> None:
    _library[name](*map(_to_c, arguments))


def _to_c(argument: Tensor | int | float) -> Any:
    if isinstance(argument, Tensor):
        assert argument.is_cpu and argument.is_contiguous()
        return ctypes.c_void_p(argument.data_ptr())
    return ctypes.c_float(argument) if isinstance(argument, float) else ctypes.c_int64(argument)

"""Which kernels a codec uses on a device: Triton's or those in C, once they are seen to agree with their twins."""

import functools
import importlib
import logging
from types import ModuleType
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from dtf.compress import twins
from dtf.log import get_logger

if TYPE_CHECKING:
    from dtf.compress.builtin import _WithKernels


#: On a CPU, fewer values than this are not worth a second of compiling.
_FEW = 1 << 16


def choose(codec: "_WithKernels", device: torch.device, values: int = 0) -> ModuleType:
    if device.type in ("cuda", "xpu"):
        return checked(codec, device, "fused")
    return checked(codec, device, "native") if device.type == "cpu" and values >= _FEW else twins


@functools.cache
def checked(codec: "_WithKernels", device: torch.device, name: str) -> ModuleType:
    try:
        module = importlib.import_module(f"dtf.compress.{name}")
        values = awkward_values(5 * codec.width + 77).to(device)
        ours, theirs = round_trip(codec, module, values), round_trip(codec, twins, values)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
    except Exception as error:  # Triton or a compiler can be missing, or not know the device.
        differ = isinstance(error, AssertionError)
        get_logger("dtf.kernels", all_ranks=True).log(
            logging.WARNING if differ or name == "fused" else logging.INFO,
            "The %s kernels for %s do not work on %s (%s). Plain torch takes over: the same result, but slower.",
            *("Triton" if name == "fused" else "C", codec, device),
            "they differ from torch's" if differ else f"{type(error).__name__}: {error}"[:200],
        )
        return twins
    return module


def awkward_values(count: int) -> Tensor:
    """Of many sizes, with ties, zeros, denormals and an infinity."""
    normal = torch.randn(2, count, generator=torch.Generator().manual_seed(count), dtype=torch.float32, device="cpu")
    values = normal[0] * (3 * normal[1]).exp()
    tenth = count // 10
    values[tenth : 2 * tenth] = values[tenth : 2 * tenth].sign()
    values[3 * tenth : 6 * tenth] = 0
    values[6 * tenth : 8 * tenth] *= 1e-41
    values[9 * tenth] = torch.inf
    return values


def round_trip(codec: "_WithKernels", using: ModuleType, values: Tensor) -> list[Tensor]:
    """Two steps' payloads, the residual that they leave, and their sum."""
    payloads = codec._new_payloads(2, len(values), values.device)
    residual, out = torch.zeros_like(values, dtype=torch.float32), torch.empty_like(values)
    for payload in payloads:
        codec._write(using, values, residual, payload, 1 / 3)
    codec._read(using, payloads, out)
    return [payloads, residual, out]

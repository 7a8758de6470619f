"""Which kernels a codec uses on a device: Triton's, once they have been seen to agree with their twins."""

import functools
import importlib
from types import ModuleType
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from dtf.compress import twins
from dtf.log import get_logger

if TYPE_CHECKING:
    from dtf.compress.builtin import _WithKernels


@functools.cache
def choose(codec: "_WithKernels", device: torch.device) -> ModuleType:
    return checked(codec, device) if device.type in ("cuda", "xpu") else twins


def checked(codec: "_WithKernels", device: torch.device) -> ModuleType:
    try:
        fused = importlib.import_module("dtf.compress.fused")
        values = awkward_values(5 * codec.width + 77).to(device)
        ours, theirs = round_trip(codec, fused, values), round_trip(codec, twins, values)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
    except Exception as error:  # Triton can be missing, lack a compiler, or not know the device.
        reason = "they differ from torch's" if isinstance(error, AssertionError) else repr(error)[:200]
        get_logger("dtf.kernels", all_ranks=True).warning(
            "The Triton kernels for %s do not work on %s (%s). Plain torch takes over: the same result, but slower.",
            *(codec, device, reason),
        )
        return twins
    return fused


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

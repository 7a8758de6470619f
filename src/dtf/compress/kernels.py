"""Chooses a codec's kernels for a device: Triton's or those in C, once they match the reference kernels."""

import functools
import importlib
import logging
from types import ModuleType

import torch
from torch import Tensor

from dtf.compress import reference
from dtf.compress.codec import Compressor
from dtf.errors import UsageError
from dtf.log import get_logger

#: On a CPU, fewer values than this are not worth a second of compiling.
_MIN_VALUES_FOR_C = 1 << 16


class KernelCodec(Compressor):
    """A codec with kernels in `reference`, `fused` and `native`. `write` and `read` call those of one module."""

    def encode(self, rows: Tensor) -> Tensor:
        payload = self.new_payloads(1, rows.numel(), rows.device)[0]
        self.compress(rows.reshape(-1), rows.new_zeros(rows.numel(), dtype=torch.float32), payload, 1.0)
        return payload

    def decode(self, records: Tensor) -> Tensor:
        rows = records.new_empty(len(records), self.width, dtype=torch.float32)
        self.add_up(records.contiguous()[None], rows.view(-1))
        return rows

    def __init_subclass__(cls) -> None:
        if "encode" in vars(cls) or "decode" in vars(cls):
            raise UsageError(f"The kernels would pass over {cls.__name__}'s own methods. Derive it from dtf.Codec.")

    def prepare(self, device: torch.device) -> None:
        choose(self, device)

    def compress(self, values: Tensor, residual: Tensor, payload: Tensor, scale: float) -> None:
        self.write(choose(self, values.device, len(values)), values, residual, payload, scale)

    def add_up(self, payloads: Tensor, out: Tensor) -> None:
        self.read(choose(self, out.device, len(out)), payloads, out)

    def write(self, kernels: ModuleType, values: Tensor, residual: Tensor, payload: Tensor, scale: float) -> None:
        raise NotImplementedError

    def read(self, kernels: ModuleType, payloads: Tensor, out: Tensor) -> None:
        raise NotImplementedError


def choose(codec: KernelCodec, device: torch.device, values: int = 0) -> ModuleType:
    """The module with the fastest working kernels for so many `values` on `device`."""
    if device.type in ("cuda", "xpu"):
        return checked(codec, device, "fused")
    return checked(codec, device, "native") if device.type == "cpu" and values >= _MIN_VALUES_FOR_C else reference


@functools.cache
def checked(codec: KernelCodec, device: torch.device, name: str) -> ModuleType:
    """The kernel module `name` if it loads and gives the reference kernels' bits, and else `reference`."""
    try:
        module = importlib.import_module(f"dtf.compress.{name}")
        values = awkward_values(5 * codec.width + 77).to(device)
        ours, theirs = round_trip(codec, module, values), round_trip(codec, reference, values)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
    except Exception as error:  # Triton or a compiler can be missing, or not know the device.
        differ = isinstance(error, AssertionError)
        get_logger("dtf.kernels", all_ranks=True).log(
            logging.WARNING if differ or name == "fused" else logging.INFO,
            "The %s kernels for %s do not work on %s (%s). Plain torch takes over: the same result, but slower.",
            *("Triton" if name == "fused" else "C", codec, device),
            "they differ from torch's" if differ else f"{type(error).__name__}: {error}"[:200],
        )
        return reference
    return module


def awkward_values(count: int) -> Tensor:
    """Test values of many magnitudes, with ties, zeros, denormals and an infinity."""
    normal = torch.randn(2, count, generator=torch.Generator().manual_seed(count), dtype=torch.float32, device="cpu")
    values = normal[0] * (3 * normal[1]).exp()
    tenth = count // 10
    values[tenth : 2 * tenth] = values[tenth : 2 * tenth].sign()
    values[3 * tenth : 6 * tenth] = 0
    values[6 * tenth : 8 * tenth] *= 1e-41
    values[9 * tenth] = torch.inf
    return values


def round_trip(codec: KernelCodec, kernels: ModuleType, values: Tensor) -> list[Tensor]:
    """Encode `values` twice and decode the sum. Returns the payloads, the residual and that sum."""
    payloads = codec.new_payloads(2, len(values), values.device)
    residual, out = torch.zeros_like(values, dtype=torch.float32), torch.empty_like(values)
    for payload in payloads:
        codec.write(kernels, values, residual, payload, 1 / 3)
    codec.read(kernels, payloads, out)
    return [payloads, residual, out]

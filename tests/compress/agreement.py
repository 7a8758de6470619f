"""Kernels against their reference, bit for bit: python -m tests.compress.agreement fused|native DEVICE"""

import importlib
import itertools
import sys

import torch

import dtf
from dtf.compress import kernels, reference

CODECS = [dtf.BF16(), dtf.Int8(), dtf.Int4(), *(dtf.Sparse(density=keep / 4096) for keep in (1, 64, 101, 1024))]


def samples():
    yield from (kernels.awkward_values(count) for count in (1, 255, 2049, 4096, 20_003))
    yield torch.zeros(5000)
    yield torch.full((4097,), -1e-42)
    yield torch.tensor([1.0, torch.nan, -torch.inf, 3e38, 1.6e38, -0.0]).repeat_interleave(1500)
    yield torch.arange(-127, 127.1, 0.5)  # Ties in rounding.


def main(name, device):
    module = importlib.import_module(f"dtf.compress.{name}")
    assert all(kernels.checked(codec, device, name) is module for codec in CODECS)
    cases = [(values, torch.float32) for values in samples()]
    if name == "native":  # Too many for Triton's interpreter.
        bits = torch.randint(-(2**31), 2**31, (300_001,), generator=torch.Generator().manual_seed(0)).int()
        cases += [
            (pattern.view(torch.float32), torch.float32) for pattern in (bits, bits & ~(1 << 30), bits & ~(63 << 25))
        ]
    cases += [(kernels.awkward_values(9001), dtype) for dtype in (torch.float64, torch.float16, torch.bfloat16)]
    for codec, (values, dtype) in itertools.product(CODECS, cases):
        if isinstance(codec, dtf.Sparse) and dtype.itemsize == 2:
            continue  # It works on a copy in float32.
        values = values.to(dtype)
        results = [kernels.round_trip(codec, using, values.to(device)) for using in (module, reference)]
        results.append(kernels.round_trip(codec, reference, values))
        for result in results[1:]:
            options = {"rtol": 0, "atol": 0, "equal_nan": True, "check_device": False}
            torch.testing.assert_close(
                results[0], result, **options, msg=f"{codec!r}, {dtype}, {len(values)}: {{}}".format
            )

    # Bytes that no encoder wrote stay inside the weights.
    noise = torch.randint(256, (3, 2, 78), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)).to(device)
    for using in (module, reference):
        weights = torch.zeros(9000, device=device)
        using.apply(noise, weights[:5000], 64)
        assert weights[:5000].any() and not weights[5000:].any()


if __name__ == "__main__":
    main(sys.argv[1], torch.device(sys.argv[2]))

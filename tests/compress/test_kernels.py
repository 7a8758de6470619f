import logging
import os
import random
import struct
import subprocess
import sys

import pytest
import torch

import dtf
from dtf.compress import kernels, reference
from tests.compress import agreement
from tests.lab.hosts import require
from tests.lab.ranks import alone, run_ranks

pytestmark = pytest.mark.slow


def test_the_kernels_agree_with_the_reference():
    """In Triton's interpreter. tests/gpu has the same on a GPU."""
    pytest.importorskip("triton")
    env = {**os.environ, "TRITON_INTERPRET": "1"}
    command = [sys.executable, "-m", "tests.compress.agreement", "fused", "cpu"]
    done = subprocess.run(command, env=env, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def test_the_c_kernels_agree_with_the_reference():
    require("cc")
    agreement.main("native", torch.device("cpu"))


def test_without_a_compiler_the_reference_kernels_do_the_work():
    def job():
        rows = torch.randn(64, 2048, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
        return dtf.Int8().encode(rows), "dtf.compress.native" in sys.modules

    require("cc")
    (end,), (expected, is_compiled) = run_ranks(1, job, env={"PATH": ""}), alone(job)
    assert is_compiled and not end.value[1] and torch.equal(end.value[0], expected)
    assert "The C kernels for int8 do not work" in end.stderr and "'cc'" in end.stderr


@pytest.mark.parametrize("target", [("cuda", 80, 32), ("cuda", 90, 32), ("hip", "gfx942", 64)], ids=str)
def test_the_kernels_compile(target, monkeypatch, tmp_path):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import mangle_type

    from dtf.compress import fused

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    built = {}

    def compile_kernel(kernel, rows, *args, num_warps=4, **constants):
        types = {name: mangle_type(arg) for name, arg in zip(kernel.arg_names, args, strict=False)}
        # As Triton's launcher does: a 1 becomes a constant, and multiples of 16 allow wide loads.
        constants |= {name: 1 for name, arg in zip(types, args, strict=True) if type(arg) is int and arg == 1}
        wide = [at for at, arg in enumerate(args) if torch.is_tensor(arg) or (type(arg) is int and arg % 16 == 0)]
        types, hints = types | dict.fromkeys(constants, "constexpr"), {(at,): [["tt.divisibility", 16]] for at in wide}
        key, source = (
            (kernel.__name__, str([types, constants, wide])),
            triton.compiler.ASTSource(kernel, types, constants, hints),
        )
        built[key] = (
            built.get(key) or triton.compile(source, GPUTarget(*target), {**fused.OPTIONS, "num_warps": num_warps}).asm
        )

    monkeypatch.setattr(fused, "launch", compile_kernel)
    for codec in (dtf.BF16(), dtf.Int8(), dtf.Int4(), dtf.Sparse()):
        kernels.round_trip(codec, fused, torch.ones(8192))
    kernels.round_trip(dtf.Sparse(), fused, torch.ones(1))
    kernels.round_trip(dtf.Int8(), fused, torch.ones(5000, dtype=torch.bfloat16))
    assert {name for name, *_ in built} == {"_cast", "_quantise", "_add_up", "_select", "_apply"}
    for asm in built.values():
        assert asm["cubin" if target[0] == "cuda" else "hsaco"]
        # Any of these would round otherwise than the reference do.
        assert not any(word in asm.get("ptx", "") for word in ("fma.", ".ftz", ".approx", "div.full"))


@pytest.mark.parametrize("fault", ["wrong", "broken"])
def test_the_reference_kernels_take_over_from_kernels_that_fail_their_check(fault, monkeypatch, caplog):
    pytest.importorskip("triton")
    from dtf.compress import fused

    def quantise(values, residual, payload, scale, bits):
        if fault == "broken":
            raise RuntimeError("no compiler")
        reference.quantise(values, residual, payload, scale * 1.000001, bits)

    monkeypatch.setattr(fused, "quantise", quantise)
    monkeypatch.setattr(fused, "add_up", reference.add_up)
    monkeypatch.setattr(dtf.get_logger("dtf.kernels", all_ranks=True), "handlers", [caplog.handler])
    with caplog.at_level(logging.WARNING):
        assert kernels.checked.__wrapped__(dtf.Int8(), torch.device("cpu"), "fused") is reference
    assert ("no compiler" if fault == "broken" else "they differ") in caplog.text


def bf16(two_bytes):
    return struct.unpack("<f", b"\0\0" + two_bytes)[0]


def read_as_documented(codec, record):
    if str(codec) == "bf16":
        return [bf16(record[2 * i : 2 * i + 2]) for i in range(2048)]
    if str(codec) == "int8":
        return [
            code * bf16(record[2048 + i // 256 * 2 :][:2]) for i, code in enumerate(struct.unpack_from("2048b", record))
        ]
    if str(codec) == "int4":
        codes = [byte & 15 for byte in record[:1024]] + [byte >> 4 for byte in record[:1024]]
        return [(code - 16 * (code > 7)) * bf16(record[1024 + i // 128 * 2 :][:2]) for i, code in enumerate(codes)]
    keep, row = round(codec.density * 4096), [0.0] * 4096
    bits, entries = "".join(f"{byte:08b}"[::-1] for byte in record[keep:-2]), iter(record)
    for segment, zeros in enumerate(bits.split("1")[:32]):
        for _, byte in zip(zeros, entries, strict=False):
            row[segment * 128 + byte % 128] = bf16(record[-2:]) * (-1 if byte > 127 else 1)
    return row


@pytest.mark.parametrize(
    ("codec", "size"),
    [(dtf.BF16(), 4096), (dtf.Int8(), 2064), (dtf.Int4(), 1056), (dtf.Sparse(), 78), (dtf.Sparse(density=0.1), 468)],
    ids=str,
)
def test_records_are_as_the_format_says(codec, size):
    rows = kernels.awkward_values(4 * codec.width).nan_to_num(0, 0).view(4, -1)
    records = codec.encode(rows)
    assert records.shape == (4, size)
    assert codec.decode(records).tolist() == [read_as_documented(codec, bytes(record.tolist())) for record in records]


def cases(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    for _ in range(12):
        count = draw.choice([draw.randint(1, 5000), draw.randint(1, 600_000)])
        size = 10 ** draw.uniform(-20, 20)
        yield size * torch.randn(count) * (torch.rand(count) < draw.random()), size / 9 * torch.randn(count), draw


@pytest.mark.parametrize(("codec", "block", "levels"), [(dtf.Int8(), 256, 127), (dtf.Int4(), 128, 7)], ids=str)
def test_quantising_loses_nothing_and_keeps_at_most_half_a_step(codec, block, levels):
    for values, residual, _ in cases(levels):
        whole, payloads, sent = values * 0.5 + residual, codec.new_payloads(1, len(values), "cpu"), values.clone()
        codec.compress(values, residual, payloads[0], 0.5)
        codec.add_up(payloads, sent)
        assert torch.equal(whole - sent, residual)
        blocks = torch.nn.functional.pad(torch.stack([whole, residual]), (0, -len(whole) % block)).view(2, -1, block)
        largest, left = blocks.abs().amax(2)
        assert (left <= 0.505 * largest / levels).all()


def test_selection_takes_the_largest_and_never_a_zero():
    for values, remainder, draw in cases(3):
        codec = dtf.Sparse(density=draw.choice([1, 7, 64, 129, 1024]) / 4096, decay=0.9)
        remainder *= values != 0
        whole, payloads, sent = 2 * values + 0.9 * remainder, codec.new_payloads(1, len(values), "cpu"), values.clone()
        codec.compress(values, remainder, payloads[0], 2)
        codec.add_up(payloads, sent)
        assert torch.equal(whole - sent, remainder)
        for had, got in zip(whole.split(4096), sent.split(4096), strict=True):
            chosen = got != 0
            assert chosen.sum() == min(codec.keep, had.count_nonzero())
            if chosen.any():
                assert had[chosen].abs().min() >= 0.99 * (had * ~chosen).abs().max()
                torch.testing.assert_close(
                    got[chosen], had[chosen].sign() * had[chosen].abs().mean(), rtol=0.01, atol=0
                )

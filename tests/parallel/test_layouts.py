"""One script under every layout, against plain single-process PyTorch in float64."""

import itertools
import math

import pytest
import torch

import dtf
from tests.lab.layouts import plainly, train
from tests.lab.models import metrics
from tests.lab.ranks import alone, on_ranks

#: Llama computes its norms in float32, where even scaling a micro-batch's loss changes the rounding. The models that
#: end in -64 have float64 norms instead.
BOUNDS = {"gpt": 1e-9, "gpt2": 1e-9, "llama": 5e-7, "llama-64": 1e-9, "qwen3-64": 1e-9}
KINDS = ["sharded", "tensor", "pipeline", "context"]
PAIRS = [
    *itertools.combinations(["data", "sharded", "tensor", "pipeline"], 2),
    ("data", "context"),
    ("sharded", "context"),
]
QUICK = {
    *(("gpt", kind) for kind in KINDS),
    *[("gpt2", "tensor"), ("gpt2", "pipeline"), ("llama", "tensor"), ("llama-64", "context")],
    *[
        ("gpt", "data sharded"),
        ("gpt", "data pipeline"),
        ("gpt", "sharded context"),
        ("gpt", "sharded tensor pipeline"),
    ],
}


def check(name, parallelism, ranks, **options):
    expected = alone(plainly, name)
    for result in on_ranks(ranks, lambda: train(name, parallelism, **options)):
        torch.testing.assert_close(dict(result["state"]), dict(expected["state"]), rtol=0, atol=BOUNDS[name])
        assert result["held_out"] == pytest.approx(expected["held_out"], abs=BOUNDS[name])
    assert [row["grad_norm"] for row in metrics("run")] == pytest.approx(expected["norms"], abs=BOUNDS[name])
    assert min(expected["norms"]) > 0.5  # So every step was clipped.


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        pytest.param(name, kinds, marks=[] if (name, kinds) in QUICK else [pytest.mark.long])
        for name in ("gpt", "gpt2", "llama", "llama-64")
        for kinds in [*KINDS, *map(" ".join, PAIRS), "sharded tensor pipeline", "data sharded tensor"]
    ],
)
def test_the_same_model_as_plain_pytorch(name, kinds):
    sizes = dict.fromkeys(kinds.split(), 2)
    check(name, sizes, math.prod(sizes.values()))


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("name", "parallelism", "ranks"),
    [
        ("gpt", dtf.Sharded(activation_checkpointing=True, offload=True), 3),
        ("gpt", dtf.Tensor(sequence=True, loss=True), 2),
        ("gpt", dtf.Pipeline(schedule="gpipe", cuts=["blocks.1", "blocks.3"]), 3),
        ("gpt", dtf.Pipeline(schedule="interleaved"), 2),
        ("gpt", [dtf.Context(), dtf.Sharded(1, activation_checkpointing=True)], 3),
        ("gpt", "sharded", 1),
        ("qwen3-64", dtf.Tensor(sequence=True, loss=True), 2),
        long("gpt", dtf.Sharded(reshard_after_forward=False), 2),
        long("gpt", "tensor", 4),
        long("gpt", "pipeline", 4),
        long("gpt", [dtf.Data(2), dtf.Pipeline(schedule="interleaved")], 4),
        long("gpt", [dtf.Data(2), dtf.Sharded(2), dtf.Context(2)], 8),
        long("gpt", [dtf.Data(2), dtf.Sharded(2), dtf.Pipeline(2)], 8),
        long("gpt2", dtf.Tensor(sequence=True, loss=True), 2),
        long("gpt2", [dtf.Sharded(2, activation_checkpointing=True), dtf.Context(2)], 4),
        long("llama-64", [dtf.Sharded(2, activation_checkpointing=True), dtf.Tensor(2, sequence=True)], 4),
        long(
            "gpt2", [dtf.Sharded(2), dtf.Tensor(2, sequence=True, loss=True), dtf.Pipeline(schedule="interleaved")], 8
        ),
    ],
)
def test_options(name, parallelism, ranks):
    check(name, parallelism, ranks)


@pytest.mark.long
@pytest.mark.parametrize("kind", KINDS)
def test_compiled(kind):
    check("gpt", kind, 2, compile=True)

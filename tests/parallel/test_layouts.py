"""One script under every layout, against plain single-process PyTorch in float64."""

import itertools
import math

import pytest
import torch

import dtf
from dtf.comm.mesh import Mesh
from tests.lab import models
from tests.lab.layouts import plainly, reference, train
from tests.lab.models import assert_same, metrics, mlp, plain_training, points
from tests.lab.ranks import alone, on_ranks

#: Llama computes its norms in float32, where even scaling a micro-batch's loss changes the rounding. The models that
#: end in -64 have float64 norms instead.
BOUNDS = {"gpt": 1e-9, "gpt2": 1e-9, "llama": 5e-7, "llama-64": 1e-9, "qwen3-64": 1e-9}
KINDS = ["sharded", "tensor", "pipeline", "context"]
PAIRS = [
    *itertools.combinations(["data", "sharded", "tensor", "pipeline"], 2),
    ("data", "context"),
    ("sharded", "context"),
    ("context", "tensor"),
]
#: All other cases are long.
TIERS = {
    **{("gpt", kinds): [] for kinds in [*KINDS, "data sharded"]},
    **{case: [] for case in [("gpt2", "tensor"), ("gpt2", "pipeline"), ("llama", "tensor"), ("llama-64", "context")]},
    ("gpt", "sharded tensor pipeline"): [pytest.mark.slow],
}


def check(name, parallelism, ranks, timeout_s=180, **options):
    expected = reference(name)
    for result in on_ranks(ranks, lambda: train(name, parallelism, **options), timeout_s=timeout_s):
        torch.testing.assert_close(dict(result["state"]), dict(expected["state"]), rtol=0, atol=BOUNDS[name])
        assert result["held_out"] == pytest.approx(expected["held_out"], abs=BOUNDS[name])
    assert [row["grad_norm"] for row in metrics("run")] == pytest.approx(expected["norms"], abs=BOUNDS[name])
    assert min(expected["norms"]) > 0.5  # So every step was clipped.


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        pytest.param(name, kinds, marks=TIERS.get((name, kinds), [pytest.mark.long]))
        for name in ("gpt", "gpt2", "llama", "llama-64")
        for kinds in [*KINDS, *map(" ".join, PAIRS), "sharded tensor pipeline", "data sharded tensor"]
    ],
)
def test_the_same_model_as_plain_pytorch(name, kinds):
    sizes = dict.fromkeys(kinds.split(), 2)
    check(name, sizes, math.prod(sizes.values()))


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.slow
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
        long("llama-64", dtf.Tensor(sequence=False), 2),
        long("qwen3-64", {"sharded": 2, "context": 2, "tensor": 2}, 8),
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
    check("gpt", kind, 2, timeout_s=900, compile=True)  # With a cold cache, a busy machine compiles for minutes.


@pytest.mark.long
@pytest.mark.parametrize("kind", ["sharded", "tensor", "pipeline"])
def test_a_compiled_sequential(kind):
    def job():
        model = dtf.DistributedModel(mlp(), kind, compile=True)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
        for step in dtf.Run(points(16), model, optimizer, epochs=2, batch_size=16):
            step.forward_backward(lambda output, batch: torch.nn.functional.cross_entropy(output, batch[1]))
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    assert_same(on_ranks(2, job), alone(lambda: dict(plain_training(mlp(), [points(16)[:]] * 2)[0])))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parallelism", "precision"),
    [
        (dtf.Sharded(mixed_precision=True), None),
        *[("sharded", "fp16"), ("pipeline", "fp16")],
        *(long(kind, "bf16") for kind in KINDS),
        *(long(kind, "fp16") for kind in ("tensor", "context")),
    ],
)
def test_mixed_precision_stays_near_full_precision(parallelism, precision):
    def in_float32(fn, *args, **options):
        torch.set_default_dtype(torch.float32)
        return fn("gpt", *args, **options)

    expected = alone(in_float32, plainly)
    found = on_ranks(2, lambda: in_float32(train, parallelism, precision=precision))[0]
    assert [row["grad_norm"] for row in metrics("run")] == pytest.approx(expected["norms"], rel=0.05)
    assert 0 < abs(found["held_out"] - expected["held_out"]) < 0.02
    assert all(value.dtype == torch.float32 for value in found["state"].values())


@pytest.mark.slow
def test_context_with_rotary_angles_in_bf16():
    def job(fn, *args, **options):
        torch.set_default_dtype(torch.float32)
        return fn("llama", *args, **options)["held_out"]

    assert on_ranks(2, lambda: job(train, "context", precision="bf16"))[0] == pytest.approx(
        alone(job, plainly), abs=0.02
    )


def test_an_overflow_in_one_stage_skips_the_step_in_all():
    def job():
        model = dtf.DistributedModel(mlp().float(), "pipeline", precision="fp16")
        optimizer, before = torch.optim.SGD(model.parameters(), lr=1), model.state_dict()
        if dtf.init().rank == 0:
            next(model.parameters()).register_hook(lambda gradient: gradient * torch.inf)
        for step in dtf.Run(torch.ones(4, 6).float(), model, optimizer, steps=1, batch_size=4):
            step.forward_backward(lambda output, _: output.mean() / 100)
            optimizer.step()
        assert_same([model.state_dict()], before, 0)

    on_ranks(2, job)


@pytest.mark.slow
@pytest.mark.parametrize("shards_itself", [False, True])
def test_streams(shards_itself):
    def job():
        model = dtf.DistributedModel(mlp(), {"sharded": 2, "tensor": 2})
        rows = list(zip(*points(9).tensors, strict=True))
        stream = iter([rows[:8], rows[8:]][model.data_rank] if shards_itself else rows)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
        return models.train(dtf.Run(stream, model, optimizer, epochs=1, batch_size=8), model, optimizer)

    order = [[0, 1, 2, 3, 8], [4, 5, 6, 7]] if shards_itself else [list(range(8)), [8]]
    expected = alone(lambda: dict(plain_training(mlp(), [points(9)[batch] for batch in order])[0]))
    assert_same(on_ranks(4, job), expected)


@pytest.mark.slow
def test_meshes_need_no_split_group():
    def job():
        torch.distributed.split_group = torch.distributed.device_mesh.split_group = None
        return train("gpt", {"data": 2, "sharded": 2}, 1)["held_out"], Mesh({"data": 2, "tensor": 2}).lines("tensor")

    assert on_ranks(4, job)[0] == (pytest.approx(reference("gpt", 1)["held_out"]), [[0, 1], [2, 3]])

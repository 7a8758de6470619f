import copy
import shutil
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dtf
from tests.lab.models import assert_same, in_order, mlp, plain_training, points, train
from tests.lab.ranks import alone, on_ranks, run_ranks


def gradient(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


@pytest.mark.parametrize("loop", ["plain", "run", "run with weights"])
@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 2e-2), ("fp16", 2e-3)])
def test_gradients_too_small_for_fp16_come_out_true(loop, precision, tolerance):
    def loss_of(model, x, y):
        # The penalty reaches the weights without passing through the model's output.
        penalty = sum(parameter.square().sum() for parameter in model.parameters()) / 50
        return 1e-7 * (F.cross_entropy(model(x), y) + penalty)

    def job():
        torch.set_default_dtype(torch.float32)
        reference = mlp()
        loss_of(reference, *points(15)[:]).backward()
        model = dtf.DistributedModel(mlp(), precision=precision)
        optimizer = torch.optim.SGD(model.parameters())
        model.attach(optimizer)
        dtypes = []
        model.module[0].register_forward_hook(lambda _, __, output: dtypes.append(output.dtype))
        if loop == "plain":
            for x, y in model.shard(in_order(points(15), 15)):
                loss = loss_of(model, x, y)
                loss.backward()
                assert f"{loss:.1f}" == "0.0" and type(loss.detach()) is torch.Tensor
        else:
            for step in dtf.Run(points(15), model, optimizer, steps=1, batch_size=15, micro_batch_size=4):
                for x, y in step:
                    step.backward(loss_of(model, x, y), 1e6 * len(x) if "weights" in loop else None)
        assert set(dtypes) == {torch.bfloat16 if precision == "bf16" else torch.float16}
        return ((gradient(model) - gradient(reference)).norm() / gradient(reference).norm()).item()

    assert max(on_ranks(2, job)) < tolerance


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("loop", ["plain", "run"])
def test_an_overflow_on_one_rank_skips_the_step_on_all(loop, fused):
    def job():
        torch.set_default_dtype(torch.float32)
        model = dtf.DistributedModel(mlp(), precision="fp16")
        optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
        model.attach(optimizer)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        moved = []
        steps = dtf.Run(points(), model, optimizer, steps=3, batch_size=16, clip_norm=1.0) if loop == "run" else None
        for number, step in enumerate(steps or ([batch] for batch in model.shard(in_order(points(48), 16)))):
            before = copy.deepcopy(model.state_dict())
            for x, y in step:
                loss = F.cross_entropy(model(x), y) * (1e6 if (number, model.data_rank) == (1, 1) else 0.1)
                step.backward(loss) if steps else loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            moved.append(not torch.equal(before["0.weight"], model.state_dict()["0.weight"]))
        counts = {state["step"].item() for state in optimizer.state.values()}
        return (
            moved,
            counts,
            model._grad_sync.loss_scale.value.item(),
            all(p.isfinite().all() for p in model.parameters()),
        )

    assert on_ranks(2, job) == [([True, False, True], {2}, 2.0**15, True)] * 2


def test_the_loss_scale_is_resumed():
    def job(steps):
        torch.set_default_dtype(torch.float32)
        model = dtf.DistributedModel(mlp(), precision="fp16")
        optimizer = torch.optim.SGD(model.parameters())
        for step in dtf.Run(points(), model, optimizer, steps=steps, batch_size=8, directory="run"):
            step.forward_backward(lambda output, _: 1e9 * output.sum())
            optimizer.step()
            optimizer.zero_grad()
        return model._grad_sync.loss_scale.value.item()

    assert (alone(job, 2), alone(job, 3)) == (2.0**14, 2.0**13)


def test_fp16_without_attach_is_an_error():
    (end,) = run_ranks(1, lambda: dtf.DistributedModel(mlp().float(), precision="fp16")(torch.zeros(1, 6).float()))
    assert "model.attach(optimizer)" in end.error


@pytest.mark.skipif(not shutil.which("c++"), reason="torch.compile needs a C++ compiler")
@pytest.mark.long
def test_a_compiled_model_matches_plain_pytorch_and_has_plain_names():
    def wide():
        torch.manual_seed(0)
        layers = [torch.nn.Linear(*shape) for shape in [(6, 400), (400, 400), (400, 400), (400, 3)]]
        return torch.nn.Sequential(*layers[:2], torch.nn.Tanh(), *layers[2:])

    def job():
        model = dtf.DistributedModel(wide(), dtf.Data(bucket_mb=0.5), compile=True)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
        run = dtf.Run(points(48), model, optimizer, epochs=1, batch_size=16, shuffle=False)
        state = train(run, model, optimizer)
        assert torch._dynamo.utils.counters["aot_autograd"]["ok"] > 1  # The graph was cut at the buckets.
        return state

    assert_same(on_ranks(2, job, timeout_s=500), alone(lambda: plain_training(wide(), in_order(points(48), 16)))[0])


@pytest.mark.parametrize("loop", ["run", "plain", "plain, not attached"])
def test_an_fp32_model_trained_through_a_frozen_fp16_one(loop):
    def job():
        torch.set_default_dtype(torch.float32)
        first = dtf.DistributedModel(torch.nn.Linear(6, 6))
        frozen = dtf.DistributedModel(mlp().requires_grad_(False), precision="fp16")
        optimizer = torch.optim.SGD(first.parameters())
        if loop == "plain":
            first.attach(optimizer)
        for step in (
            dtf.Run(points(), [first, frozen], optimizer, steps=1, batch_size=8) if loop == "run" else [[points()[:8]]]
        ):
            for x, _ in step:
                (step.backward if loop == "run" else lambda loss: loss.backward())(1e3 * frozen(first(x)).sum())
            optimizer.step()
        return first.weight.isfinite().all().item(), frozen._grad_sync.loss_scale.value.item()

    (end,) = run_ranks(1, job)
    assert "attach(optimizer) for each" in end.error if "not" in loop else end.value == (True, 2.0**15)


def test_fp16_refuses_a_closure():
    def job():
        model = dtf.DistributedModel(mlp(), precision="fp16")
        optimizer = torch.optim.SGD(model.parameters())
        model.attach(optimizer)
        optimizer.step(lambda: None)

    assert "not in a closure" in run_ranks(1, job)[0].error


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"gradient_compression": "int8"}, {"parallelism": "sharded"}])
def test_a_run_keeps_the_wrapper_that_is_inside_torch_compile(options):
    def job(wrap):
        torch.manual_seed(0)
        model = dtf.DistributedModel(nn.Sequential(nn.Linear(2, 64), nn.Linear(64, 2)), **options)
        optimizer, data = torch.optim.SGD(model.parameters(), lr=0.1), torch.randn(7, 2)
        run = dtf.Run(data, wrap(model), optimizer, steps=2, batch_size=4)
        for step in run:
            step.forward_backward(lambda output, _: output.square().mean())
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict(), run.predict(data, model=wrap(model))

    def both():
        torch.testing.assert_close(
            job(partial(torch.compile, backend="eager")), job(lambda module: module), rtol=0, atol=0
        )

    on_ranks(2, both)


class WithLoss(nn.Linear):
    def forward(self, x):
        logits = super().forward(x)
        return {"logits": logits, "loss": logits.float().square().mean()}


def test_logits_beside_a_loss_act_as_float32_and_are_copied_only_when_used():
    def use(output):
        logits = output["logits"]
        with torch.no_grad():
            accuracy = (logits.argmax(-1) == 0).float().mean()
        logits /= 3
        described = logits.dtype, output["logits"].detach().numpy().dtype, torch.cat([output["logits"]]).dtype
        compiled = torch.compile(lambda x: x.softmax(-1)[:, 0].sum(), backend="eager")(output["logits"])
        return output["loss"] + compiled + output["logits"].exp().sum() + accuracy, described

    def job():
        torch.set_default_dtype(torch.float32)
        plain, x = WithLoss(4, 5), torch.randn(3, 4)
        model = dtf.DistributedModel(copy.deepcopy(plain), precision="bf16")
        output = model(x)
        assert output["logits"].shape == (3, 5) and output["logits"].size(1) == 5
        with torch.no_grad():
            assert type(model(x)["logits"]) is torch.Tensor
        assert output["logits"]._copy.tensor.dtype == torch.bfloat16
        with torch.autocast("cpu", torch.bfloat16):
            expected = {name: value.float() for name, value in plain(x).items()}
        results = [use(output), use(expected)]
        assert results[0][1] == results[1][1]
        for loss, _ in results:
            loss.backward()
        torch.testing.assert_close(
            [results[0][0], model.weight.grad], [results[1][0], plain.weight.grad], rtol=0, atol=0
        )

    alone(job)


@pytest.mark.parametrize("is_changed", [False, True])
def test_such_logits_give_an_autograd_function_the_right_gradient_or_an_error(is_changed):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            assert x.dtype == torch.float32
            context.save_for_backward(x.clone())
            return x.square_().mean()  # In place, as fused losses work.

        @staticmethod
        def backward(context, gradient):
            return 2 * gradient * context.saved_tensors[0] / 15

    def job():
        torch.set_default_dtype(torch.float32)
        model, x = dtf.DistributedModel(WithLoss(4, 5), precision="bf16"), torch.randn(3, 4)
        logits = model(x)["logits"]
        if is_changed:
            logits.mul_(2)
        gradients = [torch.autograd.grad(loss, model.weight) for loss in (Square.apply(logits), model(x)["loss"])]
        torch.testing.assert_close(*gradients)

    (end,) = run_ranks(1, job)
    assert "Call .float() on it first" in end.error if is_changed else end.code == 0, end.stderr


@pytest.mark.parametrize("in_a_run", [False, True])
def test_under_fp16_a_tensor_outside_the_model_gets_its_true_gradient(in_a_run):
    def job():
        torch.set_default_dtype(torch.float32)
        (x, y), model = points(8)[:], dtf.DistributedModel(mlp(), precision="fp16")
        model.attach(optimizer := torch.optim.SGD(model.parameters()))
        (expected,) = torch.autograd.grad(F.cross_entropy(mlp()(x.requires_grad_()), y), x)
        if in_a_run:
            for step in dtf.Run(None, model, optimizer, steps=1):
                step.backward(F.cross_entropy(model(x), y))
        else:
            F.cross_entropy(model(x), y).backward()
        torch.testing.assert_close(x.grad, expected, rtol=0.05, atol=1e-4)

    alone(job)

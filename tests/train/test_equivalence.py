"""Any number of ranks and any micro-batch size give the model of plain single-process PyTorch."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset

import dtf
from tests.lab.models import (
    assert_same,
    in_order,
    metrics,
    mlp,
    noisy_net,
    plain_training,
    points,
    train,
    train_noting_order,
)
from tests.lab.ranks import alone, on_ranks

SMALL_BUCKETS = dtf.Data(bucket_mb=0.0002)


def set_up(net, dataset, **options):
    model = dtf.DistributedModel(net, SMALL_BUCKETS)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    return dtf.Run(dataset, model, optimizer, **options), model, optimizer


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("micro", [None, 1, 5, 7, 64])
def test_matches_plain_pytorch(size, micro):
    # 50 samples in batches of 16 leave a last batch of 2: fewer samples than ranks.
    options = {"epochs": 2, "batch_size": 16, "micro_batch_size": micro, "shuffle": False, "clip_norm": 0.3}
    states = on_ranks(size, lambda: train(*set_up(mlp(), points(), directory="run", **options)))
    expected, losses = alone(lambda: plain_training(mlp(), in_order(points(), 16, 2), clip_norm=0.3))
    assert_same(states, expected)
    assert [record["loss"] for record in metrics("run")] == pytest.approx(losses, abs=1e-10)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(40))
def test_matches_plain_pytorch_for_random_shapes(seed):
    draw = random.Random(seed).randint
    size, count, batch, micro = draw(1, 6), draw(1, 70), draw(1, 40), draw(0, 12) or None
    options = {"epochs": 2, "batch_size": batch, "micro_batch_size": micro, "shuffle": False}
    states = on_ranks(size, lambda: train(*set_up(mlp(), points(count), **options)))
    assert_same(states, alone(lambda: plain_training(mlp(), in_order(points(count), batch, 2)))[0])


def test_a_shuffled_run_matches_plain_pytorch_on_the_same_batches():
    def shuffled():
        run, model, optimizer = set_up(
            mlp(), [(*sample, i) for i, sample in enumerate(points())], epochs=2, batch_size=16
        )
        return train_noting_order(run, model, optimizer)

    states, orders = zip(*on_ranks(3, shuffled), strict=True)
    first, second = torch.cat(orders[0]).view(2, 50).tolist()
    assert sorted(first) == sorted(second) == list(range(50))
    assert first != second != list(range(50))
    assert_same(states, alone(lambda: plain_training(mlp(), [points()[index] for index in orders[0]]))[0])


class Augmented(Dataset):
    def __init__(self):
        self.points = points(52)

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        x, y = self.points[index]
        return x + 0.1 * (torch.randn(6) + random.random() + np.random.rand()), y


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.slow
def test_dropout_batchnorm_and_augmentation_agree_on_any_size(momentum):
    def job(workers):
        options = {"epochs": 3, "batch_size": 16, "micro_batch_size": 4, "num_workers": workers}
        return train(*set_up(noisy_net(momentum), Augmented(), **options))

    expected = alone(job, 0)
    assert expected["1.num_batches_tracked"] == 39
    assert_same(on_ranks(2, job, 2), expected)
    assert_same(on_ranks(3, job, 0), expected)


def test_each_micro_batch_and_step_has_its_own_randomness():
    def draws():
        run, _, _ = set_up(mlp(), points(), steps=3, batch_size=8, micro_batch_size=2)
        inside, between = [], []
        for step in run:
            inside += [torch.rand(()).item() for _ in range(2) for _ in step]
            between.append(torch.rand(()).item())
        return inside, between

    (inside, between), (other_inside, other_between) = on_ranks(2, draws)
    assert len(set(inside + other_inside + between)) == 3 * 2 * 4 + 3
    assert between == other_between


def gan(with_dtf, noise, **options):
    torch.manual_seed(3)
    # No bias before BatchNorm: its true gradient is 0, and Adam would blow up the rounding noise.
    generator = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 6, bias=False))
    layers = (nn.BatchNorm1d(12), nn.Dropout(0.2)) if noise else ()
    critic = nn.Sequential(nn.Linear(6, 12, bias=False), *layers, nn.Tanh(), nn.Linear(12, 1))
    if with_dtf:
        generator, critic = dtf.DistributedModel(generator, SMALL_BUCKETS), dtf.DistributedModel(critic, SMALL_BUCKETS)
    optimizers = [torch.optim.Adam(model.parameters(), lr=0.01) for model in (generator, critic)]
    if with_dtf:
        steps = dtf.Run(
            points(52),
            [generator, critic],
            optimizers,
            epochs=2,
            batch_size=16,
            shuffle=False,
            clip_norm=0.2,
            **options,
        )
    else:
        steps = [[batch] for batch in in_order(points(52), 16, 2)]
    for step in steps:
        backward = step.backward if with_dtf else torch.Tensor.backward
        for turn, model in ((1, critic), (0, generator)):
            optimizers[turn].zero_grad()
            for x, _ in step:
                fake = generator(torch.randn_like(x) if noise else x.flip(1))
                if model is critic:
                    backward(F.softplus(-critic(x)).mean())
                    backward(F.softplus(critic(fake.detach())).mean())
                else:
                    backward(F.softplus(-critic(fake)).mean())
            if not with_dtf:
                nn.utils.clip_grad_norm_(model.parameters(), 0.2)
            optimizers[turn].step()
    return {"generator": generator.state_dict(), "critic": critic.state_dict()}


@pytest.mark.slow
def test_a_gan_agrees_on_any_size():
    expected = alone(lambda: gan(True, True, micro_batch_size=4))
    for size in (2, 3):
        assert_same(on_ranks(size, lambda: gan(True, True, micro_batch_size=4)), expected)


def test_a_gan_matches_plain_pytorch():
    assert_same(on_ranks(3, lambda: gan(True, False, micro_batch_size=3)), alone(gan, False, False))


def padded():
    """Sequences with 0 to 4 tokens that count. The first eight have none at all."""
    generator = torch.Generator().manual_seed(4)
    x, y = torch.randn(30, 4, 6, generator=generator), torch.randint(3, (30, 4), generator=generator)
    lengths = torch.randint(5, (30, 1), generator=generator)
    lengths[:8] = 0
    return [{"x": x, "y": y, "mask": mask} for x, y, mask in zip(x, y, torch.arange(4) < lengths, strict=True)]


def token_loss(logits, batch):
    """NaN, with NaN gradients, where the mask is empty."""
    losses = F.cross_entropy(logits.transpose(1, 2), batch["y"], reduction="none")
    return (losses * batch["mask"]).sum() / batch["mask"].sum()


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("weights", ["numbers", "tensors", "tensors as on a GPU"])
def test_token_weights_give_the_mean_over_all_tokens(size, weights):
    def job():
        if weights == "tensors as on a GPU":
            from dtf.train import grad_accumulator

            grad_accumulator.stays_on_device = lambda _: True
        options = {"epochs": 2, "batch_size": 14, "micro_batch_size": 2, "shuffle": False, "directory": "run"}
        run, model, optimizer = set_up(mlp(), padded(), **options)
        count = int if weights == "numbers" else torch.as_tensor
        for step in run:
            step.forward_backward(token_loss, inputs=lambda b: b["x"], weight=lambda b: count(b["mask"].sum()))
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    def reference():
        batches = [torch.utils.data.default_collate(batch) for batch in in_order(padded(), 14, 2)]
        return plain_training(mlp(), batches, lambda model, batch: token_loss(model(batch["x"]), batch))

    expected, losses = alone(reference)
    assert_same(on_ranks(size, job), expected)
    assert [record["loss"] for record in metrics("run")] == pytest.approx(losses, abs=1e-10)


class Routed(nn.Module):
    """Each sample goes through the layer that its label names; the last layer never has one."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(5)
        self.experts = nn.ModuleList(nn.Linear(6, 3) for _ in range(4))

    def loss(self, x, y):
        return torch.stack(
            [F.cross_entropy(self.experts[label](row), label) for row, label in zip(x, y, strict=True)]
        ).mean()


def test_layers_unused_on_some_ranks_or_steps_train_as_in_one_process():
    def job():
        run, model, optimizer = set_up(Routed(), points(), epochs=1, batch_size=3, shuffle=False, directory="run")
        for step in run:
            for x, y in step:
                step.backward(model.loss(x, y))
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    expected, _ = alone(lambda: plain_training(Routed(), in_order(points(), 3), lambda model, b: model.loss(*b)))
    assert_same(on_ranks(3, job), expected)
    assert_same(on_ranks(2, job), expected)  # From the checkpoint, in which one layer has no Adam state.


@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_left_from_earlier_steps_add_up_as_in_plain_pytorch(set_to_none):
    def job(with_dtf):
        model = dtf.DistributedModel(mlp()) if with_dtf else mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        run = dtf.Run(points(), model, optimizer, epochs=1, batch_size=8, shuffle=False) if with_dtf else None
        for number, step in enumerate(run or [[batch] for batch in in_order(points(), 8)]):
            for x, y in step:
                (step.backward if with_dtf else torch.Tensor.backward)(F.cross_entropy(model(x), y))
            optimizer.step()
            if number % 2:
                optimizer.zero_grad(set_to_none)
        return model.state_dict()

    assert_same(on_ranks(3, job, True), alone(job, False))


def test_thawing_layers_during_a_run():
    def job(with_dtf):
        net = mlp()
        net[0].requires_grad_(False)
        model = dtf.DistributedModel(net) if with_dtf else net
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
        run = dtf.Run(points(), model, optimizer, epochs=1, batch_size=8, shuffle=False) if with_dtf else None
        for number, step in enumerate(run or [[batch] for batch in in_order(points(), 8)]):
            net[0].requires_grad_(number >= 2)
            net[2].requires_grad_(number < 4)
            for x, y in step:
                (step.backward if with_dtf else torch.Tensor.backward)(F.cross_entropy(model(x), y))
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    assert_same(on_ranks(2, job, True), alone(job, False))


def test_distillation_with_plain_modules_and_a_frozen_teacher():
    def loss_of(student, teacher, x):
        return F.mse_loss(student(x), teacher(x))

    def job():
        student, teacher = mlp(1), mlp(2).requires_grad_(False)
        optimizer = torch.optim.AdamW(student.parameters(), lr=0.02)
        for step in dtf.Run(points(), [student, teacher], optimizer, epochs=1, batch_size=8, shuffle=False):
            for x, _ in step:
                step.backward(loss_of(student, teacher, x))
            optimizer.step()
            optimizer.zero_grad()
        return student.state_dict()

    expected, _ = alone(lambda: plain_training(mlp(1), in_order(points(), 8), lambda m, b: loss_of(m, mlp(2), b[0])))
    assert_same(on_ranks(2, job), expected)


def test_a_run_without_a_data_set_agrees_on_any_size():
    def job():
        run, model, optimizer = set_up(mlp(), None, steps=4, batch_size=12, micro_batch_size=3)
        for step in run:
            for places in step:
                step.backward(model(torch.randn(len(places), 6)).square().mean())
            step.backward(sum(parameter.square().sum() for parameter in model.parameters()) / 100)
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    assert_same(on_ranks(3, job), alone(job))


def test_accumulation_reduces_each_bucket_once_a_step_and_overlaps_it():
    def job():
        run, model, optimizer = set_up(mlp(), points(48), steps=3, batch_size=16, micro_batch_size=2)
        calls, real = [], torch.distributed.all_reduce

        def noting_sums(tensor, op=torch.distributed.ReduceOp.SUM, *args, **options):
            if op == torch.distributed.ReduceOp.SUM:
                calls.append(1)
            return real(tensor, op, *args, **options)

        torch.distributed.all_reduce = noting_sums
        seen = []
        for step in run:
            for x, y in step:
                step.backward(F.cross_entropy(model(x), y))
                seen.append(len(calls))
            seen.append(len(calls))
            calls.clear()
            optimizer.step()
            optimizer.zero_grad()
        return seen, len(model._grad_sync.buckets)

    seen, buckets = on_ranks(2, job)[0]
    assert buckets > 1
    assert seen == [0, 0, 0, 0, buckets] + [0, 0, 0, buckets, buckets] * 2


def test_without_overlap_any_step_may_have_a_second_loss():
    def job():
        model = dtf.DistributedModel(mlp(), dtf.Data(overlap=False))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in dtf.Run(points(), model, optimizer, steps=4, batch_size=8):
            for x, _ in step:
                for power in range(1, 2 + step.number % 2):
                    step.backward(model(x).pow(power).mean())
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    assert_same(on_ranks(2, job), alone(job))

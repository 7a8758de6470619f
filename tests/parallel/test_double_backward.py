"""Gradients of gradients, against plain PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import dtf
from tests.lab.marks import long
from tests.lab.models import assert_same, in_order, mlp, plain_training, points
from tests.lab.ranks import alone, on_ranks, run_ranks


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 4)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


def critic():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(3, 4), Block(), Block(), nn.Linear(4, 1))


def sequences():
    return torch.randn(11, 8, 3, generator=torch.Generator())


def with_gradient_penalty(model, x):
    (slope,) = torch.autograd.grad(model(x := x.clone().requires_grad_()).sum(), x, create_graph=True)
    return model(x.detach()).square().mean() + (slope.flatten(1).norm(dim=1) - 1).square().mean()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parallelism", "size", "in_a_run"),
    [
        ("sharded", 2, True),
        ("sharded", 2, False),
        ("tensor", 2, True),
        ("context", 2, True),
        *long(("data", 3, False), (dtf.Tensor(sequence=True), 2, True), ({"sharded": 2, "tensor": 2}, 4, True)),
        *long(({"data": 2, "sharded": 2}, 4, True), (dtf.Sharded(activation_checkpointing=True), 2, True)),
    ],
    ids=str,
)
def test_a_gradient_penalty(parallelism, size, in_a_run):
    def job():
        model = dtf.DistributedModel(critic(), parallelism)
        if not in_a_run:
            return plain_training(model, model.shard(DataLoader(sequences(), batch_size=5)), with_gradient_penalty)[0]
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
        for step in dtf.Run(sequences(), model, optimizer, epochs=1, batch_size=5, micro_batch_size=2, shuffle=False):
            for x in step:
                step.backward(with_gradient_penalty(model, x))
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    expected = alone(lambda: plain_training(critic(), sequences().split(5), with_gradient_penalty)[0])
    assert_same(on_ranks(size, job), expected)


def penalise_the_gradients(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches:
        F.cross_entropy(model(x), y).backward(create_graph=True)
        sum(parameter.grad.square().sum() for parameter in model.parameters()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def with_create_graph(parallelism):
    model = dtf.DistributedModel(mlp(), parallelism)
    return penalise_the_gradients(model, model.shard(DataLoader(points(16), batch_size=7)))


def test_the_mean_gradient_can_be_differentiated():
    expected = alone(lambda: penalise_the_gradients(mlp(), in_order(points(16), 7)))
    assert_same(on_ranks(3, with_create_graph, "data"), expected)


def test_but_not_a_part_of_it():
    assert 'needs parallelism="data"' in run_ranks(2, with_create_graph, "sharded")[0].error

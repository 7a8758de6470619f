"""Weights that only the device knows, as `mask.sum()` is on a GPU. A micro-batch of weight 0 has NaN gradients."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import dtf
from dtf.parallel.zero_weight import GradientFilter
from dtf.train import grad_accumulator
from tests.lab.marks import long
from tests.lab.models import assert_same, in_order, metrics, mlp, plain_training, points
from tests.lab.ranks import alone, on_ranks
from tests.train.test_equivalence import padded, token_loss


@pytest.mark.parametrize(
    ("ranks", "parallelism"),
    [
        *[(1, "data"), (3, dtf.Data(bucket_mb=0.0002)), (2, "sharded"), (2, "pipeline")],
        *long((4, {"data": 2, "sharded": 2}), (4, {"data": 2, "pipeline": 2}), (2, "tensor")),
    ],
    ids=str,
)
@pytest.mark.slow
def test_clipped_steps_are_those_of_plain_pytorch(ranks, parallelism):
    def job():
        grad_accumulator.stays_on_device = lambda _: True
        model = dtf.DistributedModel(mlp(), parallelism)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
        options = {"epochs": 2, "batch_size": 14, "micro_batch_size": 2, "shuffle": False, "directory": "run"}
        for step in dtf.Run(padded(), model, optimizer, clip_norm=0.2, **options):
            step.forward_backward(token_loss, inputs=lambda b: b["x"], weight=lambda b: b["mask"].sum())
            optimizer.step()
            optimizer.zero_grad()
        return dict(model.state_dict())

    def reference():
        batches = [torch.utils.data.default_collate(batch) for batch in in_order(padded(), 14, 2)]
        return plain_training(mlp(), batches, lambda model, batch: token_loss(model(batch["x"]), batch), 0.2)[0]

    pairs = [torch.utils.data.default_collate(pair) for pair in in_order(padded(), 2)]
    assert any(not pair["mask"].any() for pair in pairs)
    assert_same(on_ranks(ranks, job), dict(alone(reference)))
    assert max(record["grad_norm"] for record in metrics("run")) > 0.2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64])
@pytest.mark.parametrize("weight", [0.0, 0.5])
def test_the_filter_keeps_every_bit_or_none(dtype, weight):
    gradient = torch.tensor([[1.5, torch.nan, -torch.inf], [-0.25, 1e-6, 3.0]]).to(dtype).t()
    fresh, summed = (nn.Parameter(torch.zeros_like(gradient)) for _ in range(2))
    summed.grad = torch.ones_like(gradient)
    gradient_filter = GradientFilter([fresh, summed], None, torch.tensor(weight))
    for parameter in (fresh, summed, summed):
        gradient_filter.take(parameter, gradient.clone())
    gradient_filter.finish()
    added = gradient if weight else torch.zeros_like(gradient)
    torch.testing.assert_close([fresh.grad, summed.grad], [added, 1 + added + added], rtol=0, atol=0, equal_nan=True)


class Block(nn.Module):
    """As in Llama, the norm is registered last and used first, so gradients arrive out of the buckets' order."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(16, 16, bias=False), nn.LayerNorm(16, bias=False)

    def forward(self, x):
        return self.linear(self.norm(x)).tanh()


class Recomputed(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.first = nn.Linear(6, 16)
        self.blocks = nn.ModuleList(Block() for _ in range(6))
        self.last = nn.Linear(16, 3)

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = x + checkpoint(block, x, use_reentrant=True)
        return self.last(x)


@pytest.mark.slow
def test_reentrant_checkpointing_loses_no_gradient_whatever_the_buckets():
    """Each block then has a backward pass of its own, which does not reach the other blocks' parameters."""
    sizes_mb = [size_kb / 1024 for size_kb in (0.5, 1, 2, 2.5, 3, 4, 5, 6)]

    def job(bucket_mb):
        grad_accumulator.stays_on_device = lambda _: True
        model = dtf.DistributedModel(Recomputed(), dtf.Data(bucket_mb=bucket_mb))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
        for step in dtf.Run(points(24), model, optimizer, epochs=1, batch_size=8, shuffle=False):
            step.forward_backward(lambda y, batch: F.cross_entropy(y, batch[1]), weight=lambda b: (b[1] >= 0).sum())
            optimizer.step()
            optimizer.zero_grad()
        return dict(model.state_dict())

    expected = alone(lambda: dict(plain_training(Recomputed(), in_order(points(24), 8))[0]))
    for states in zip(*on_ranks(2, lambda: list(map(job, sizes_mb))), strict=True):
        assert_same(states, expected)


def test_stages_clip_alike_when_only_one_has_gradients_from_earlier_steps():
    """The first layer is in no optimizer, so its gradients are never cleared."""

    def train(is_plain):
        net = mlp()
        model = net if is_plain else dtf.DistributedModel(net, dtf.Pipeline(cuts=["4"]))
        optimizer = torch.optim.SGD([p for name, p in model.named_parameters() if not name.startswith("0.")], lr=0.1)
        options = {"epochs": 1, "batch_size": 8, "shuffle": False, "clip_norm": 0.1}
        for step in in_order(points(24), 8) if is_plain else dtf.Run(points(24), model, optimizer, **options):
            if is_plain:
                F.cross_entropy(model(step[0]), step[1]).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            else:
                step.forward_backward(lambda y, batch: F.cross_entropy(y, batch[1]), weight=lambda b: 5 * len(b[1]))
            optimizer.step()
            optimizer.zero_grad()
        return dict(model.state_dict())

    assert_same(on_ranks(2, train, False), alone(train, True))

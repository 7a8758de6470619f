"""Weights that only the device knows, as `mask.sum()` is on a GPU. A micro-batch of weight 0 has NaN gradients."""

import pytest
import torch
from torch import nn

import dtf
from dtf.parallel.zero_weight import GradientFilter
from dtf.train import sweep
from tests.lab.marks import long
from tests.lab.models import assert_same, in_order, metrics, mlp, plain_training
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
def test_clipped_steps_are_those_of_plain_pytorch(ranks, parallelism):
    def job():
        sweep.stays_on_device = lambda _: True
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

"""Buckets leave during the backward pass even if some parameter gets no gradient in it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dtf
from dtf.train import grad_accumulator
from tests.lab.models import assert_same, points
from tests.lab.ranks import alone, on_ranks

STEPS, BATCH = 6, 8


class Net(nn.Module):
    """Like BERT's pooler, `extra` comes last, and so is in the bucket that has to leave first."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.body = nn.Sequential(nn.Linear(6, 16), *(nn.Linear(16, 16) for _ in range(4)), nn.Linear(16, 3))
        self.extra = nn.Linear(6, 3)

    def losses(self, x, y, case, step):
        """A list, each of which gets its own backward pass."""
        loss = F.cross_entropy(self.body(x), y)
        if case == "sometimes" and step % 2 == 0:
            return [loss + F.cross_entropy(self.extra(x), y)]
        if case == "late" and step >= 3:
            return [loss, F.cross_entropy(self.extra(x), y)]
        return [loss]


def train(case, directory="run", has_device_weights=False):
    model = dtf.DistributedModel(net := Net(), dtf.Data(bucket_mb=0.001))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    buckets, sent_early = model._grad_sync.buckets, []
    net.body[0].weight.register_hook(lambda _: sent_early.append(buckets._launched))
    if has_device_weights:
        grad_accumulator.stays_on_device = lambda _: True
    # The last step has one sample, and so leaves ranks with none.
    run = dtf.Run(points(41), model, optimizer, steps=STEPS, batch_size=BATCH, shuffle=False, directory=directory)
    for step in run:
        for x, y in step:
            weight = torch.tensor(len(x)) if has_device_weights else None
            for loss in net.losses(x, y, case, step.number):
                step.backward(loss, weight)
        optimizer.step()
        optimizer.zero_grad()
    return {"state": model.state_dict(), "sent_early": sent_early, "buckets": len(buckets)}


def plainly(case):
    net = Net()
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.02)
    for step in range(STEPS):
        sum(net.losses(*points(41)[step * BATCH : (step + 1) * BATCH], case, step)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return net.state_dict()


@pytest.mark.parametrize("has_device_weights", [False, True])
@pytest.mark.parametrize("case", ["never", "sometimes", "late"])
@pytest.mark.slow
def test_the_model_is_that_of_one_process_and_buckets_still_overlap(case, has_device_weights):
    """In the case `late`, a second backward pass brings a gradient for a bucket that has left without it."""
    results = on_ranks(3, train, case, "run", has_device_weights)
    assert_same([result["state"] for result in results], alone(plainly, case))
    overlapping = results[0]["sent_early"][1:4]
    assert min(overlapping) >= results[0]["buckets"] - 2 > 2, results[0]["sent_early"]

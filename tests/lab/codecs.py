"""What the tests of compression share."""

import os

import torch
import torch.nn.functional as F
from torch import nn

import dtf
from tests.lab.models import points

SMALL_BUCKETS = dtf.Data(bucket_mb=0.02)


class Signs(dtf.Codec):
    """A user's codec: a byte for each sign, and each row's mean size. Unlike dtf's own, it turns zeros into others."""

    width = 100

    def encode(self, rows):
        return torch.cat([rows.abs().mean(1, keepdim=True).view(torch.uint8), (rows >= 0).to(torch.uint8)], 1)

    def decode(self, records):
        return records[:, :4].contiguous().view(torch.float32) * (2 * records[:, 4:].float() - 1)


def codec_named(name):
    return {"signs": Signs(), "powersgd": dtf.PowerSGD(2)}.get(name, name)


def on_machines(machines):
    """Before wrapping: put rank i on `machines[i]`, as far as dtf can tell."""
    os.environ["GROUP_RANK"] = str(machines[dtf.init().rank]) if machines else "0"


def net():
    """Large enough for several records, with sizes that fill none evenly."""
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(6, 101), nn.Tanh(), nn.Linear(101, 99), nn.Tanh(), nn.Linear(99, 3))


def loss_on(model, batch=None):
    x, y = points()[:] if batch is None else batch
    output = model(x)
    return F.cross_entropy(output, y.to(output.device))


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def owed(model):
    """This rank's residuals, in the order of the parameters."""
    residuals = model._grad_sync.reducer.memory.residuals
    return flat(residuals[n][: p.numel()] if n in residuals else 0 * p for n, p in model.named_parameters()).double()


def assert_identical(values):
    for value in values[1:]:
        torch.testing.assert_close(value, values[0], rtol=0, atol=0, equal_nan=True)

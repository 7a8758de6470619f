"""Small models and data, and the single-process PyTorch that dtf is compared with."""

import json
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import dtf


def mlp(seed=1):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 3))


def noisy_net(momentum=0.1):
    torch.manual_seed(1)
    return nn.Sequential(
        nn.Linear(6, 16, bias=False),
        nn.BatchNorm1d(16, momentum=momentum),
        nn.Tanh(),
        nn.Dropout(0.3),
        nn.Linear(16, 8, bias=False),
        nn.BatchNorm1d(8, momentum=0.3),
        nn.Tanh(),
        nn.Linear(8, 3),
    )


def points(count=50):
    generator = torch.Generator().manual_seed(2)
    return TensorDataset(torch.randn(count, 6, generator=generator), torch.randint(3, (count,), generator=generator))


def in_order(dataset, batch_size, epochs=1):
    return [dataset[start : start + batch_size] for _ in range(epochs) for start in range(0, len(dataset), batch_size)]


def plain_training(model, batches, loss_of=None, clip_norm=None):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    losses = []
    for batch in batches:
        loss = loss_of(model, batch) if loss_of else F.cross_entropy(model(batch[0]), batch[1])
        loss.backward()
        if clip_norm:
            nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return model.state_dict(), losses


def train(run, model, optimizer, after_step=None):
    for step in run:
        for x, y in step:
            step.backward(F.cross_entropy(model(x), y))
        optimizer.step()
        optimizer.zero_grad()
        if after_step:
            after_step(step)
    return model.state_dict()


def train_noting_order(run, model, optimizer, stop_at=None):
    """For samples that end with their index: the weights, and the indices in each global batch."""
    order = []
    for step in run:
        mine = torch.zeros(0, dtype=torch.long)
        for x, y, index in step:
            step.backward(F.cross_entropy(model(x), y))
            mine = torch.cat([mine, index])
        order.append(dtf.all_gather(mine))
        optimizer.step()
        optimizer.zero_grad()
        if step.number == stop_at:
            run.stop()
    return model.state_dict(), order


def assert_same(states, expected, tolerance=1e-10):
    """Replicas are bit-identical, and within `tolerance` of `expected`."""
    for state in states:
        torch.testing.assert_close(state, states[0], rtol=0, atol=0)
    torch.testing.assert_close(states[0], expected, rtol=0, atol=tolerance)


def metrics(directory):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    lines = Path(directory, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=refuse) for line in lines]

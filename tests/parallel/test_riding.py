"""Small gradients on CPUs are summed in the ranks' meeting, and not by Gloo."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import dtf
from tests.lab.models import assert_same
from tests.lab.ranks import alone, on_ranks


class Net(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.rare, self.last = (torch.nn.Linear(*it) for it in ((8, width), (width, 1), (width, 3)))

    def forward(self, x, y, uses_rare):
        hidden = self.first(x).tanh()
        return F.cross_entropy(self.last(hidden), y) + (self.rare(hidden).square().mean() if uses_rare else 0)


def train(loop, width=6):
    """Every rank uses the rare layer in steps 0, 3 and 4; one does in step 1, and none in step 2."""
    torch.manual_seed(0)
    net, sums, all_reduce = Net(width), [], dist.all_reduce
    x, y = torch.randn(5, 3, 4, 8), torch.randint(3, (5, 3, 4))
    model = net if loop == "torch" else dtf.DistributedModel(net)
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)

    def noting_sums(tensor, op=dist.ReduceOp.SUM, *args, **kwargs):
        if op == dist.ReduceOp.SUM:
            sums.append(number)
        return all_reduce(tensor, op, *args, **kwargs)

    dist.all_reduce = noting_sums
    steps = dtf.Run(None, model, optimizer, steps=5) if loop == "run" else range(5)
    for number, step in enumerate(steps):
        for part in range(3) if loop == "torch" else [dtf.init().rank]:
            loss = model(x[number, part], y[number, part], number != 2 and (number != 1 or part == 2))
            step.backward(loss) if loop == "run" else (loss / (3 if loop == "torch" else 1)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return net.state_dict(), sums


@pytest.mark.parametrize("loop", ["run", "plain"])
def test_they_ride_unless_one_is_missing(loop):
    states, sums = zip(*on_ranks(3, train, loop), strict=True)
    assert_same(states, alone(train, "torch")[0])
    assert sums == ([1, 2],) * 3


def test_a_larger_model_does_not_ride():
    assert set(on_ranks(3, train, "run", 2000)[0][1]) == set(range(5))

"""On a GPU, a rank that has sent a bucket may stand still until the others have sent theirs. Gloo plays that part."""

import pytest
import torch
import torch.nn.functional as F

import dtf
from dtf.parallel.ddp import buckets
from tests.lab.models import assert_same
from tests.lab.ranks import alone, on_ranks


class Net(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.rare, self.last = (torch.nn.Linear(*sizes) for sizes in ((8, width), (width, 1), (width, 3)))

    def forward(self, x, y, uses_rare):
        hidden = self.first(x).tanh()
        return F.cross_entropy(self.last(hidden), y) + (self.rare(hidden).square().mean() if uses_rare else 0)


def train(loop):
    """In step 2 no rank uses the rare layer, and in step 3 one does. In a run, the last step leaves one rank idle."""
    buckets.SPINNING_BACKENDS = ("gloo",)
    torch.manual_seed(0)
    net, x, y = Net(3000), torch.randn(5, 3, 4, 8), torch.randint(3, (5, 3, 4))
    model = net if loop.startswith("torch") else dtf.DistributedModel(net, dtf.Data(bucket_mb=0.01))
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)

    def synchronise(*_):
        for work in model._grad_sync.reducer._exact:
            work.wait()

    def loss_of(number, part):
        return model(x[number, part], y[number, part], number != 2 and (number != 3 or part == 1))

    if loop in ("run", "plain"):
        net.first.weight.register_post_accumulate_grad_hook(synchronise)
    parts = [(number, part) for number in range(5) for part in range(3)][: 14 if "run" in loop else 15]
    run = loop == "run" and dtf.Run(parts, model, optimizer, epochs=1, batch_size=3, shuffle=False, collate_fn=list)
    for number, step in enumerate(run or range(5)):
        own = [place for place in parts if place[0] == number]
        if loop == "run":
            for (place,) in step:
                step.backward(loss_of(*place))
        elif loop == "plain":
            loss_of(*own[dtf.init().rank]).backward()
        else:
            (sum(loss_of(*place) for place in own) / len(own)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return net.state_dict()


@pytest.mark.parametrize("loop", ["run", "plain"])
def test_no_rank_waits_for_a_meeting_before_it_sends(loop):
    assert_same(on_ranks(3, train, loop), alone(train, f"torch {loop}"))

"""Ranks that split a model drop other values of their own parts, and the same values of what they share."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import dtf
from tests.lab.models import assert_same
from tests.lab.ranks import on_ranks

LAYOUTS = ["tensor", dtf.Tensor(sequence=True), "context"]


class Block(nn.Module):
    def __init__(self, recomputes):
        super().__init__()
        self.up, self.inner, self.down, self.outer = nn.Linear(8, 32), nn.Dropout(), nn.Linear(32, 8), nn.Dropout()
        self.recomputes, self.masks = recomputes, {}

    def forward(self, x):
        hidden = self.up(x)
        return x + (checkpoint(self.rest, hidden, use_reentrant=False) if self.recomputes else self.rest(hidden))

    def rest(self, hidden):
        hidden = self.inner(hidden.tanh())
        y = self.outer(self.down(hidden))
        self.masks = {"inner": hidden == 0, "outer": y == 0}
        return y


def step(parallelism, recomputes=False):
    torch.manual_seed(1)
    model = dtf.DistributedModel(nn.Sequential(Block(recomputes), Block(recomputes)), parallelism)
    output = model(torch.randn(2, 8, 8))
    masks = [block.masks for block in model.module]
    output.square().sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return masks, output.detach(), model.state_dict()


@pytest.mark.slow
@pytest.mark.parametrize("parallelism", LAYOUTS, ids=["tensor", "sequence", "context"])
def test_masks_differ_only_on_what_is_split(parallelism):
    (masks, output, state), (other_masks, other_output, _) = on_ranks(2, step, parallelism)
    assert not masks[0]["inner"].equal(other_masks[0]["inner"]) and not masks[0]["inner"].equal(masks[1]["inner"])
    assert masks[1]["outer"].equal(other_masks[1]["outer"]) == (parallelism == "tensor")
    assert output.equal(other_output)
    assert_same([on_ranks(2, step, parallelism, True)[0][2]], state)


@pytest.mark.parametrize("parallelism", ["tensor", "context"])
def test_attention_drops_other_weights_on_each_rank(parallelism):
    class Attention(nn.Module):
        """Its result counts the weights that are kept, alike for all heads and positions."""

        def __init__(self):
            super().__init__()
            self.query, self.out, self.dropout = nn.Linear(8, 8), nn.Linear(8, 8), 0.5

        def forward(self, x):
            ones = 1 + 0 * self.query(x).unflatten(-1, (-1, 4)).transpose(1, 2)
            heads = F.scaled_dot_product_attention(ones, ones, ones, dropout_p=self.dropout if self.training else 0.0)
            self.seen = heads.detach()
            return self.out(heads.transpose(1, 2).flatten(2))

    def job():
        model = dtf.DistributedModel(nn.Sequential(Attention()), parallelism)
        model(torch.ones(2, 16, 8))
        return model[0].seen

    first, second = on_ranks(2, job)
    assert first.numel() == 2 * 16 * 8 // 2 and not first.equal(second)

"""Ranks that split a model drop other values of their own parts, and the same values of what they share."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import dtf
from tests.lab.language import language_model
from tests.lab.marks import long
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


class Dropping(nn.Module):
    """It has dropout at a rate that no attribute shows, or else in a layer, and may drop whole samples too."""

    def __init__(self, is_functional, depth_rate=0.0):
        super().__init__()
        self.up, self.down, self.depth_rate = nn.Linear(8, 32), nn.Linear(32, 8), depth_rate
        self.is_functional, self.outer = is_functional, None if is_functional else nn.Dropout()

    def forward(self, x):
        hidden = F.dropout(self.up(x), 0.5, self.training) if self.is_functional else self.up(x)
        y = F.dropout(self.down(hidden), 0.5, self.training) if self.is_functional else self.outer(self.down(hidden))
        self.masks = {"inner": hidden == 0, "outer": y == 0}
        if self.depth_rate and self.training:
            self.masks["samples"] = torch.rand(len(x), 1, 1) < self.depth_rate
            y = y * ~self.masks["samples"]
        return x + y


def masks_of(make, parallelism):
    """Those of the last block."""
    model = dtf.DistributedModel(nn.Sequential(*make()), parallelism)
    model(torch.ones(32, 8, 8)).sum().backward()
    return model[-1].masks


def differing(first, second):
    return {name for name in first if not first[name].equal(second[name])}


@pytest.mark.parametrize("parallelism", LAYOUTS, ids=["tensor", "sequence", "context"])
def test_functional_dropout_differs_only_on_what_is_split(parallelism):
    found = on_ranks(2, masks_of, lambda: [Dropping(True)], parallelism)
    assert differing(*found) == ({"inner"} if parallelism == "tensor" else {"inner", "outer"})


@pytest.mark.parametrize("parallelism", LAYOUTS[1:], ids=["sequence", "context"])
def test_stochastic_depth_drops_all_parts_of_a_sample_or_none(parallelism):
    def job():
        with pytest.raises(dtf.DtfError, match=r"masks.*split sequence"):
            masks_of(lambda: [Dropping(True, 0.5)], parallelism)
        return masks_of(lambda: [Dropping(False), Dropping(False, 0.5)], parallelism)

    assert differing(*on_ranks(2, job)) == {"outer"}


@pytest.mark.slow
def test_tensor_ranks_with_the_same_part_of_the_context_share_its_masks():
    def job():
        model = dtf.DistributedModel(nn.Sequential(Block(False)), {"context": 2, "tensor": 2})
        model(torch.ones(2, 8, 8))
        return [tuple(model[0].masks[name].flatten().tolist()) for name in ("inner", "outer")]

    inner, outer = zip(*on_ranks(4, job), strict=True)
    assert len(set(inner)) == 4 and outer[0] == outer[1] != outer[2] == outer[3]


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [{"context": 2}, *long({"tensor": 2}, {"context": 2, "tensor": 2})], ids=str)
def test_a_block_with_dropout_is_one_graph_and_draws_as_it_does_eagerly(sizes):
    def job(is_compiled):
        graphs = []

        def backend(graph, _):
            graphs.append(graph.code)
            return graph

        net = language_model("gpt2", attn_pdrop=0.3, resid_pdrop=0.3).train()
        layout = {**sizes, "sharded": dtf.Sharded(1, activation_checkpointing=is_compiled)}
        model = dtf.DistributedModel(torch.compile(net, backend=backend) if is_compiled else net, layout)
        dtf.CausalLMLoss()(model, torch.arange(32).view(4, 8)).backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        return model.state_dict(), [code for code in graphs if "dropout" in code]

    (expected, _), (found, (block,)) = (on_ranks(2 ** len(sizes), job, compiles)[0] for compiles in (False, True))
    assert_same([found], expected)
    assert block.count("functional.dropout(") == 2 and "scaled_dot_product_attention" in block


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

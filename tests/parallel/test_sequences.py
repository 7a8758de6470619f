"""Sequences that are split for context and sequence parallelism, in models as people write them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dtf
from tests.lab.language import in_float64, language_model
from tests.lab.marks import long
from tests.lab.models import assert_same
from tests.lab.ranks import on_ranks

#: The lengths of the sequences that the blocks' norms have had.
LENGTHS = []


def take_lengths():
    taken, LENGTHS[:] = [*LENGTHS], []
    return taken


class Norm(nn.LayerNorm):
    def forward(self, x):
        LENGTHS.append(x.shape[1])
        return super().forward(x)


class Attention(nn.Module):
    def __init__(self, heads, kv_heads):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(8, 2 * count) for count in (heads, kv_heads, kv_heads))
        self.out = nn.Linear(2 * heads, 8)

    def forward(self, x, bias):
        q, k, v = (layer(x).unflatten(-1, (-1, 2)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        heads = F.scaled_dot_product_attention(q, k, v, bias, is_causal=bias is None, enable_gqa=True)
        return self.out(heads.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, heads, kv_heads, after):
        super().__init__()
        self.norm, self.attention, self.after = Norm(8), Attention(heads, kv_heads), after

    def forward(self, x, bias, scale):
        return x + self.after(self.attention(self.norm(x), bias)) * scale


class GradientCheckpointingLayer(Block):
    """dtf knows Transformers' blocks by this name."""


class Net(nn.Module):
    def __init__(self, between=None, after=nn.Identity, heads=4, kv_heads=2, has_bias=False, learns_scale=False):
        super().__init__()
        torch.manual_seed(1)
        self.blocks = nn.ModuleList(GradientCheckpointingLayer(heads, kv_heads, after()) for _ in range(3))
        self.between = between or (lambda x, total: (x, total))
        self.bias = nn.Parameter(torch.randn(heads, 64, 64)) if has_bias else None
        self.scale = nn.Parameter(torch.ones(8), requires_grad=learns_scale)

    def forward(self, x):
        total, length = 0, x.shape[1]
        for block in self.blocks:
            bias = None if self.bias is None else self.bias[None, :, :length, :length]
            x, total = self.between(block(x, bias, self.scale * 1), total)
        return x.square().mean() + total


def lengths_in_training(make, parallelism, lengths=(8,), ranks=2, prepare=lambda model: None):
    """Asserts that the weights are those of plain PyTorch. All forward passes of a step come before its backward."""

    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        prepare(model)
        for step in range(2):
            take_lengths()
            torch.manual_seed(step)
            loss, seen = sum(model(torch.randn(2, length, 8)) for length in lengths), take_lengths()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return dict(model.state_dict()), seen

    def job():
        dtf.init()
        (expected, _), (found, seen) = train(make()), train(dtf.DistributedModel(make(), parallelism))
        assert_same([found], expected)
        return seen

    return on_ranks(ranks, job)[0]


def test_tensor_splits_each_sequence_whose_length_divides():
    layout = [dtf.Tensor(), dtf.Sharded(1, activation_checkpointing=True)]
    assert lengths_in_training(Net, layout, (8, 7, 60)) == [4] * 3 + [7] * 3 + [30] * 3


def pooled(x, total):
    return x, total + x.mean(1).square().mean()


def changed_in_place(x, total):
    x[:, 0] = 1
    return x, total


def shortened(x, total):
    return x[:, ::2], total


@pytest.mark.parametrize("parallelism", ["tensor", "context"])
@pytest.mark.parametrize("between", [pooled, *long(changed_in_place, shortened)])
def test_code_between_the_blocks_sees_whole_sequences(between, parallelism):
    assert lengths_in_training(lambda: Net(between), parallelism, (16,))[0] == 8


class Statistics(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


class FunctionalDropout(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.5, self.training)


def with_hook(model):
    model.blocks[1].norm.register_forward_hook(lambda *_: None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "prepare"),
    [
        ({"after": lambda: Statistics(8)}, None),
        ({"learns_scale": True}, None),
        ({}, with_hook),
    ],
    ids=["batch norm", "learnt argument", "hook"],
)
def test_tensor_leaves_sequences_whole_for_what_would_notice(options, prepare):
    assert lengths_in_training(lambda: Net(**options), "tensor", prepare=prepare or (lambda _: None)) == [8] * 3


def test_functional_dropout_never_has_one_mask_for_all_parts_by_default():
    def job():
        dtf.DistributedModel(Net(after=FunctionalDropout), "tensor")(torch.randn(2, 8, 8, generator=torch.Generator()))
        return take_lengths()[-3:]

    assert on_ranks(2, job)[0] == [8] * 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("heads", "kv_heads", "ranks", "has_bias"),
    [(4, 2, 3, True), *long((4, 2, 4, False), (6, 3, 2, True), (6, 2, 3, False), (1, 1, 2, False))],
)
def test_context_takes_any_heads_and_lengths(heads, kv_heads, ranks, has_bias):
    def make():
        return Net(heads=heads, kv_heads=kv_heads, has_bias=has_bias, learns_scale=True)

    layout = [dtf.Context(), dtf.Sharded(1, activation_checkpointing=True)]
    assert lengths_in_training(make, layout, (61, 12, 3), ranks)[::3] == [-(-61 // ranks), 12 // ranks, 3]


@pytest.mark.slow
def test_tensor_splits_the_contexts_parts_again():
    assert lengths_in_training(Net, {"context": 2, "tensor": 2}, (16, 10), 4)[::3] == [4, 5]


@pytest.mark.parametrize("parallelism", ["tensor", "context"])
def test_the_checks_run_on_a_few_tokens(parallelism):
    def job():
        dtf.DistributedModel(Net(), parallelism)(torch.ones(1, 200, 8))
        return take_lengths()

    *checks, first, _, _ = on_ranks(2, job)[0]
    assert first == 100 and 0 < max(checks) <= 24


def test_a_model_of_ones_own_keeps_whole_sequences_by_default():
    def make():
        net = Net()
        net.blocks[1] = Block(4, 2, nn.Identity())
        return net

    assert lengths_in_training(make, "tensor") == [8] * 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parallelism", "is_reentrant"), [("tensor", True), *long(("tensor", False), ("context", True), ("context", False))]
)
def test_transformers_own_checkpointing_with_several_passes_before_a_backward(parallelism, is_reentrant):
    def train(model):
        model(torch.ones(1, 8, dtype=torch.long))
        model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        passes = [torch.arange(2 * length).view(2, length) for length in (8, 7, 12)]
        sum(model(tokens, use_cache=False).logits.square().mean() for tokens in passes).backward()
        optimizer.step()
        return dict(model.state_dict())

    def job():
        dtf.init()
        nets = [in_float64(language_model("llama")).train() for _ in range(2)]
        assert_same([train(dtf.DistributedModel(nets[0], parallelism))], train(nets[1]), 1e-9)

    on_ranks(2, job)


def test_a_block_that_reads_an_outer_parameter_cannot_take_a_part_of_a_sequence():
    def job():
        net = Net()
        net.blocks[0].after.forward = lambda x: x * net.scale
        net.scale.requires_grad_()
        net.forward = lambda x: net.blocks[0](x, None, 1.0)
        with pytest.raises(dtf.DtfError, match="another result on a split sequence"):
            dtf.DistributedModel(net, dtf.Tensor(sequence=True))(torch.ones(1, 8, 8))

    on_ranks(2, job)


def test_what_context_cannot_split_is_refused():
    class Rotating(nn.Sequential):
        def forward(self, x, table):
            return self[0](x * table[: x.shape[1]])

    def job():
        with pytest.raises(dtf.DtfError, match="lists one block several times"):
            dtf.DistributedModel(nn.Sequential(*[Rotating(nn.Linear(4, 4))] * 2), "context")
        (block,) = dtf.DistributedModel(nn.ModuleList([Rotating(nn.Linear(4, 4))]), "context").module
        block(torch.ones(1, 8, 4), torch.ones(8, 4))
        with pytest.raises(dtf.DtfError, match="has 8 positions, and the sequence 6"):
            block(torch.ones(1, 6, 4), torch.ones(8, 4))

    on_ranks(2, job)

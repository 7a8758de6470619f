"""Sequences that are split for context and sequence parallelism, in models as people write them."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import dtf
from tests.lab.language import in_float64, language_model
from tests.lab.marks import long
from tests.lab.models import assert_same
from tests.lab.ranks import alone, on_ranks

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


class Tracking(nn.Module):
    """Keeps `statistic(x)` in a running sum that does not affect its output, and counts its calls."""

    def __init__(self, statistic):
        super().__init__()
        self.statistic, self.calls = statistic, 0
        self.register_buffer("total", torch.ones(()))

    def forward(self, x):
        if self.training:
            self.total += 1e-4 * self.statistic(x.detach())
            self.calls += 1
        return x


class Noise(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x) if self.training else x


def with_hook(model):
    model.blocks[1].norm.register_forward_hook(lambda *_: None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "prepare"),
    [
        ({"after": lambda: Statistics(8)}, None),
        ({"after": partial(Tracking, torch.mean)}, None),
        ({"learns_scale": True}, None),
        ({}, with_hook),
    ],
    ids=["batch norm", "running mean", "learnt argument", "hook"],
)
def test_tensor_leaves_sequences_whole_for_what_would_notice(options, prepare):
    assert lengths_in_training(lambda: Net(**options), "tensor", prepare=prepare or (lambda _: None)) == [8] * 3


@pytest.mark.parametrize("parallelism", ["context", dtf.Tensor(sequence=True)], ids=["context", "sequence"])
def test_what_would_learn_from_a_part_of_a_sequence_is_refused_in_training(parallelism):
    def job():
        for after, message in [
            (partial(Statistics, 8), "gives its buffer after.running_mean other values"),
            (partial(Tracking, torch.mean), "gives its buffer after.total other values"),
            (partial(Tracking, torch.numel), "gives its buffer after.total other values"),
            (Noise, "gives another result"),
        ]:
            model = dtf.DistributedModel(Net(after=after), parallelism)
            model.eval()(torch.ones(2, 12, 8))
            with pytest.raises(dtf.DtfError, match=f"blocks.0 {message} on a split sequence"):
                model.train()(torch.ones(2, 12, 8))

    on_ranks(2, job)


@pytest.mark.parametrize("parallelism", ["context", "tensor"])
def test_the_checks_leave_a_count_of_calls_alone(parallelism):
    def job():
        model = dtf.DistributedModel(Net(after=partial(Tracking, len)), parallelism)
        model(torch.ones(2, 12, 8))
        return take_lengths()[-1], model.blocks[0].after.calls, float(model.blocks[0].after.total)

    assert on_ranks(2, job)[0] == (6, 1, pytest.approx(1.0002))


class TrackedMLP(nn.Module):
    def __init__(self, statistic):
        super().__init__()
        self.up, self.tracking, self.down = nn.Linear(8, 16), Tracking(statistic), nn.Linear(16, 8)

    def forward(self, x):
        return self.down(self.tracking(self.up(x).tanh()))


def test_a_statistic_of_split_features_covers_them_all():
    lengths_in_training(lambda: Net(after=partial(TrackedMLP, torch.mean)), "tensor")


def test_a_buffer_that_differs_only_after_the_check_is_refused():
    def job():
        model = dtf.DistributedModel(Net(after=partial(TrackedMLP, len)), "tensor")
        model(torch.ones(2, 8, 8)).backward()
        model.blocks[1].after.tracking.statistic = lambda x: 1e4 * x.mean()
        with pytest.raises(dtf.DtfError, match=r"blocks.1.after.tracking.total differs between the ranks"):
            model(torch.ones(2, 8, 8)).backward()

    on_ranks(2, job)


def test_the_error_of_a_block_that_raises_on_a_part_is_shown():
    def job():
        net = Net(after=partial(Tracking, lambda x: x.view(2, 12, 8).mean() * 0))
        with pytest.raises(dtf.DtfError, match=r"blocks.0 raises RuntimeError.*invalid for input") as caught:
            dtf.DistributedModel(net, "context")(torch.ones(2, 12, 8))
        assert type(caught.value.__cause__) is RuntimeError

    on_ranks(2, job)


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


class CheckpointingNet(Net):
    """Checkpoints a block together with its hooks, as Transformers 5.17 does."""

    def forward(self, x, output_attentions=False):
        for block in self.blocks:
            x = checkpoint(block, x, None, 1.0, use_reentrant=False)
        return x.square().mean()


def test_a_checkpoint_around_a_block_repeats_it_as_its_own_call_was_split():
    def train(model):
        optimizer, x = torch.optim.SGD(model.parameters(), lr=0.5), torch.randn(2, 8, 8, generator=torch.Generator())
        sum(model(x, output_attentions=collects) for collects in (False, True, False, True)).backward()
        optimizer.step()
        return dict(model.state_dict())

    def job():
        dtf.init()
        assert_same([train(dtf.DistributedModel(CheckpointingNet(), "tensor"))], train(CheckpointingNet()))

    on_ranks(2, job)


class WithPositions(nn.Embedding):
    def forward(self, tokens):
        return super().forward(tokens) + torch.arange(tokens.shape[1])[:, None]


@pytest.mark.slow
@pytest.mark.parametrize("make", [WithPositions, *long(partial(nn.Embedding, scale_grad_by_freq=True))])
def test_an_embedding_that_depends_on_the_other_tokens_gets_them_all(make):
    def job(parallelism):
        net, tokens = in_float64(language_model("llama")), torch.arange(16).view(2, 8) % 3
        net.set_input_embeddings(make(*net.lm_head.weight.shape))
        model = dtf.DistributedModel(net, parallelism)
        dtf.CausalLMLoss()(model, tokens).backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        return model.state_dict()

    assert_same(on_ranks(2, job, "context"), alone(job, "data"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "is_chunked"),
    [
        ([dtf.Context(), dtf.Sharded(1, activation_checkpointing=True)], True),
        *long(("context", False), ({"context": 2, "sharded": 2}, True)),
    ],
    ids=str,
)
def test_the_load_balancing_loss_covers_all_positions(layout, is_chunked):
    tokens, mask = torch.arange(22).view(2, 11), torch.arange(11) < torch.tensor([[11], [7]])
    batch = {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(~mask, -100)}

    def train(model, loss_of):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(2):
            loss_of(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
        return dict(model.state_dict())

    def own_loss(model, batch):
        return model(**batch, use_cache=False).loss

    def job():
        dtf.init()
        plain, net = (in_float64(language_model("mixtral")) for _ in range(2))
        found = train(dtf.DistributedModel(net, layout), dtf.CausalLMLoss() if is_chunked else own_loss)
        assert_same([found], train(plain, own_loss), 1e-6)  # Its router and its own loss compute in float32.

    on_ranks(4 if isinstance(layout, dict) else 2, job)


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

"""Plans for models as people write them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dtf
from tests.lab import layouts
from tests.lab.language import in_float64, language_model
from tests.lab.marks import long
from tests.lab.models import assert_same
from tests.lab.ranks import on_ranks, run_ranks


class Attention(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.style, self.n_head, self.n_embd = style, 4, 16
        self.qkv, self.proj = nn.Linear(16, 32 if style == "grouped" else 48), nn.Linear(16, 16)
        nn.init.zeros_(self.proj.weight)

    def forward(self, x):
        (batch, length, width), fused = x.shape, self.qkv(x)
        if self.style == "by head":
            q, k, v = fused.view(batch, length, self.n_head, 3, -1).unbind(3)
        elif self.style == "grouped":
            q, k, v = fused.view(batch, length, -1, 4).split([self.n_head, self.n_head // 2, self.n_head // 2], 2)
        else:
            each = (width if self.style == "width from input" else self.n_embd) // self.n_head
            q, k, v = (part.view(batch, length, self.n_head, each) for part in fused.split(self.n_embd, 2))
        if self.style == "norm across heads":
            q = F.normalize(q.flatten(2), dim=-1).view_as(q)
        heads = F.scaled_dot_product_attention(
            *(part.transpose(1, 2) for part in (q, k, v)), is_causal=True, enable_gqa=True
        )
        return x + self.proj(heads.transpose(1, 2).flatten(2))


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.w2, self.w3 = nn.Linear(16, 24), nn.Linear(24, 16), nn.Linear(16, 24)
        self.gain = nn.Parameter(torch.ones(1))

    def forward(self, x):
        return x + self.w2(F.silu(self.gain * self.w1(x)) * self.w3(x))


def net(*blocks):
    return nn.Sequential(nn.Embedding(layouts.WORDS, 16), *blocks, nn.Linear(16, layouts.WORDS))


def two_steps(make, parallelism, call=lambda model, tokens: model(tokens)):
    """Asserts that they are those of plain PyTorch. Returns what was logged, and the share of the weights held."""

    def steps(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        for rows in (layouts.texts()[:3], layouts.texts()[3:6]):
            batch = layouts.collate(rows)
            layouts.loss_of(call(model, batch["tokens"]), batch).backward()
            optimizer.step()
            optimizer.zero_grad()
        return dict(model.state_dict()), sum(parameter.numel() for parameter in model.parameters())

    def job():
        dtf.init()
        models = [(torch.manual_seed(1), make())[1] for _ in range(2)]
        (expected, whole), (found, held) = steps(models[0]), steps(dtf.DistributedModel(models[1], parallelism))
        assert_same([found], expected)
        return held / whole

    end = run_ranks(2, job)[0]
    assert end.error is None, end.stderr
    return end.stderr, end.value


@pytest.mark.parametrize(
    ("style", "is_gathered"),
    [("plain", False), ("grouped", False), ("width from input", True), ("by head", True), ("norm across heads", True)],
)
def test_attention_stays_split_only_where_that_is_the_same_function(style, is_gathered):
    log, share = two_steps(lambda: net(Attention(style), Gated(), Attention(style), Gated()), "tensor")
    assert log.count("gathered on every rank") == is_gathered and share < 0.65


def test_a_users_plan_wins():
    plan = {"1.qkv": (48,), "2": "replicate"}
    log, share = two_steps(lambda: net(Attention("by head"), Gated()), dtf.Tensor(plan=plan))
    assert "gathered" not in log and 0.8 < share < 0.9


@pytest.mark.parametrize("batch_first", [True, False])
def test_torchs_own_transformer(batch_first):
    def make():
        layer = nn.TransformerEncoderLayer(16, 4, 32, dropout=0.0, batch_first=batch_first)
        return nn.ModuleList(
            [nn.Embedding(37, 16), nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), nn.Linear(16, 37)]
        )

    def call(model, tokens):
        turn = (lambda x: x) if batch_first else (lambda x: x.transpose(0, 1))
        future = torch.ones(tokens.shape[1], tokens.shape[1], dtype=torch.bool).triu(1)
        return model[2](turn(model[1](turn(model[0](tokens)), future, tokens == 0)))

    log, share = two_steps(make, "tensor", call)
    assert "gathered" not in log and share < 0.65


class Looped(nn.Module):
    """Its blocks run twice, and its loss has a penalty on a parameter that every rank holds."""

    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(layouts.WORDS, 16), nn.Linear(16, layouts.WORDS)
        self.blocks = nn.ModuleList([Gated(), Gated()])

    def forward(self, tokens):
        x = self.tokens(tokens)
        for block in [*self.blocks] * 2:
            x = block(x)
        return self.head(x) * (1 + self.blocks[0].w2.bias.square().sum())


@pytest.mark.parametrize("parallelism", ["context", dtf.Tensor(sequence=True)], ids=["context", "sequence"])
def test_blocks_that_run_twice_on_a_split_sequence(parallelism):
    two_steps(Looped, parallelism)


def test_a_checkpoint_inside_a_block_under_context():
    class Recomputed(nn.Sequential):
        def forward(self, x):
            return torch.utils.checkpoint.checkpoint(self[0], x, use_reentrant=False)

    two_steps(lambda: net(Recomputed(Attention("plain")), Recomputed(Attention("plain"))), "context")


def test_dropout_is_the_same_on_ranks_that_split_one_model():
    def job():
        model = dtf.DistributedModel(net(Gated(), nn.Dropout(0.5), Gated()), {"data": 2, "tensor": 2})
        return model(torch.tensor([[1, 2, 3]])).detach()

    outputs = on_ranks(4, job)
    assert outputs[0].equal(outputs[1]) and outputs[2].equal(outputs[3]) and not outputs[0].equal(outputs[2])


class Doubled(nn.Linear):
    def forward(self, x):
        return F.linear(x, 2 * self.weight, self.bias)


class Normalised(nn.Linear):
    def forward(self, x):
        return F.linear(x, F.normalize(self.weight), self.bias)


def gated_with(kind):
    block = Gated()
    block.w1, block.w2 = kind(16, 24), kind(24, 16)
    return net(block)


def test_a_subclass_of_linear_is_split_if_its_forward_works_on_slices():
    log, share = two_steps(lambda: gated_with(Doubled), "tensor")
    assert "gathered" not in log and 0.75 < share < 0.76  # The embedding and the head are whole.
    (end, _) = run_ranks(2, lambda: dtf.DistributedModel(gated_with(Normalised), "tensor"))
    assert "cannot split 1.w1, a Normalised" in end.error


@pytest.mark.parametrize("family", ["llama", "qwen2"], ids=["untied", "tied"])
def test_a_transformers_models_vocabulary_is_split_and_its_logits_are_whole(family):
    def make():
        return in_float64(language_model(family))

    assert two_steps(make, "tensor")[1] < 0.53


def test_a_model_of_ones_own_may_read_its_embeddings_weight():
    two_steps(lambda: net(Gated()), "tensor", lambda model, tokens: model(tokens) * model[0].weight[30].sum())


@pytest.mark.slow
@pytest.mark.parametrize("parallelism", ["tensor", *long(dtf.Tensor(sequence=False))])
def test_left_padding_hides_no_weight_from_the_checks(parallelism):
    def call(model, tokens):
        padded = F.pad(tokens, (30, 0))
        return model(padded, attention_mask=(padded != 0).long()).logits[:, 30:]

    two_steps(lambda: in_float64(language_model("qwen3")), parallelism, call)

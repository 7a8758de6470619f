"""step.contrastive_backward, against one plain process that keeps every graph and computes one loss."""

import random
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dtf
from dtf.seeds import derive
from tests.lab.models import assert_same, in_order, metrics, mlp, noisy_net, points
from tests.lab.ranks import alone, on_ranks, run_ranks
from tests.train.test_no_host_sync import Collectives

slow, long = pytest.mark.slow, pytest.mark.long
#: The last step has two samples, so that some ranks have none.
SAMPLES, BATCH, CLIP = 30, 14, 0.5


class Towers(nn.Module):
    def __init__(self, tower=noisy_net):
        super().__init__()
        self.left, self.right, self.unused = tower(), mlp(2), nn.Linear(6, 2)
        self.log_scale = nn.Parameter(torch.tensor([0.5]))

    def forward(self, x):
        scale = self.log_scale.squeeze()  # A view of the gathered parameter.
        return {"left": self.left(x), "right": self.right(x.flip(1)), "unused": self.unused(x), "scale": scale}


def towers(models, batch):
    return {**models[0](batch[0].mul_(2)), "labels": batch[1]}


def two_models(models, batch):
    return {"left": models[0](batch[0]), "right": models[1](batch[0].flip(1)), "labels": batch[1]}


def one_encoder(models, batch):
    return two_models(models * 2, batch)


def similarities(features, log_scale):
    """Other samples of the same class are no negatives."""
    labels, logits = features["labels"], features["left"] @ features["right"].T * log_scale.exp()
    return logits.masked_fill((labels[:, None] == labels) & ~torch.eye(len(labels), dtype=torch.bool), -1e4)


def symmetric(models, features, rows):
    logits = similarities(features, features.get("scale", torch.zeros(())))
    return F.cross_entropy(logits[rows], rows) + F.cross_entropy(logits.T[rows], rows)


def reads_the_parameter(models, features, rows):
    return F.cross_entropy(similarities(features, models[0].log_scale)[rows], rows)


def ignores_rows(models, features, rows):
    return (features["left"].T @ features["right"] - torch.eye(3)).square().mean()


def with_frozen_scale():
    model = Towers()
    model.log_scale.requires_grad_(False)
    return [model]


def bert():
    from transformers import BertConfig, BertModel

    torch.manual_seed(1)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    return [BertModel(BertConfig(vocab_size=9, **sizes))]


def first_tokens(models, batch):
    tokens = (batch[0].abs() * 4).long() % 9
    left, right = (models[0](input_ids=side).last_hidden_state[:, 0] for side in (tokens, tokens[:, 2:]))
    return {"left": left, "right": right, "labels": batch[1]}


CASES = {
    "a frozen scale": (with_frozen_scale, towers, symmetric),
    "bert": (bert, first_tokens, symmetric),
    "towers": (lambda: [Towers()], towers, symmetric),
    "smooth towers": (lambda: [Towers(mlp)], towers, symmetric),
    "two models": (lambda: [noisy_net(), mlp()], two_models, symmetric),
    "a frozen model": (lambda: [noisy_net(), mlp().requires_grad_(False)], two_models, symmetric),
    "one encoder": (lambda: [noisy_net()], one_encoder, symmetric),
    "a parameter in the loss": (lambda: [Towers()], towers, reads_the_parameter),
    "no mean over rows": (lambda: [Towers()], towers, ignores_rows),
}


def sgd(models):
    """Unlike Adam it shows a gradient's scale, and its decay shows a zero in place of no gradient."""
    return torch.optim.SGD([p for model in models for p in model.parameters()], lr=0.1, weight_decay=0.1)


def plainly(case, micro, clip=CLIP, samples=SAMPLES, batch_size=BATCH):
    build, encode, loss_fn = CASES[case]
    optimizer, losses = sgd(models := build()), []
    for number, (x, y) in enumerate(in_order(points(samples), batch_size)):
        parts = []
        for place in range(0, len(x), micro or batch_size):
            torch.manual_seed(derive(0, "step", number, 0, place))
            part = slice(place, place + (micro or batch_size))
            parts.append(encode(models, [x[part].clone(), y[part]]))
        features = {key: torch.cat([p[key] for p in parts]) if one.dim() else one for key, one in parts[0].items()}
        (loss := loss_fn(models, features, torch.arange(len(x)))).backward()
        if clip:
            nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], clip)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return [model.state_dict() for model in models], losses


def with_dtf(case, micro, layout, clip=CLIP, samples=SAMPLES, batch_size=BATCH, precision=None, around=nullcontext):
    build, encode, loss_fn = CASES[case]
    nets, (x, y) = build(), points(samples).tensors
    if precision:
        nets, x = [net.float() for net in nets], x.float()
    models = [dtf.DistributedModel(net, layout, precision=precision) for net in nets]
    optimizer, data = sgd(models), torch.utils.data.TensorDataset(x, y)

    def logging_loss(features, rows):
        step.log(row=rows.double().mean())
        return loss_fn(models, features, rows)

    options = {"batch_size": batch_size, "micro_batch_size": micro, "clip_norm": clip, "shuffle": False}
    run = dtf.Run(data, models, optimizer, epochs=1, directory="run", **options)
    if precision == "fp16":  # From the usual start, the first steps would overflow and be skipped.
        models[0]._grad_sync.loss_scale.value.fill_(256)
    for step in run:
        with around():
            step.contrastive_backward(partial(encode, models), logging_loss)
        optimizer.step()
        optimizer.zero_grad()
    return [model.state_dict() for model in models]


def compare(ranks, case, micro, layout, *options):
    expected, losses = alone(plainly, case, micro, *options)
    assert_same(on_ranks(ranks, with_dtf, case, micro, layout, *options), expected)
    records = metrics("run")
    assert [record["loss"] for record in records] == pytest.approx(losses, rel=1e-6)
    assert [record["row"] for record in records] == pytest.approx([(record["samples"] - 1) / 2 for record in records])


@pytest.mark.parametrize(
    ("ranks", "case", "micro", "layout"),
    [
        (3, "towers", 4, "data"),
        (3, "towers", 4, "sharded"),
        pytest.param(2, "a parameter in the loss", 4, dtf.Data(bucket_mb=0.0002), marks=slow),
        pytest.param(1, "towers", 4, "data", marks=slow),
        pytest.param(3, "smooth towers", None, "sharded", marks=slow),
        pytest.param(3, "towers", 6, "sharded", marks=long),
        pytest.param(3, "two models", 4, "data", marks=long),
        pytest.param(3, "two models", 4, "sharded", marks=slow),
        pytest.param(2, "one encoder", 4, "sharded", marks=slow),
        pytest.param(2, "a frozen model", 4, "sharded", marks=long),
        pytest.param(2, "no mean over rows", 4, "data", marks=slow),
        pytest.param(2, "a frozen scale", 4, "sharded", marks=slow),
        pytest.param(3, "bert", 4, "sharded", marks=long),
        pytest.param(4, "towers", 4, {"data": 2, "sharded": 2}, marks=long),
        pytest.param(4, "smooth towers", 2, {"data": 2, "sharded": 2}, marks=long),
        pytest.param(2, "smooth towers", 3, dtf.Sharded(activation_checkpointing=True), marks=long),
        pytest.param(2, "towers", 4, dtf.Sharded(activation_checkpointing=True), marks=long),
        pytest.param(2, "towers", 4, dtf.Sharded(reshard_after_forward=False), marks=long),
    ],
    ids=str,
)
@pytest.mark.slow
def test_it_trains_as_one_process_does_on_the_whole_batch(ranks, case, micro, layout):
    compare(ranks, case, micro, layout)


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=slow if seed < 1 else long) for seed in range(8)])
def test_drawn_sizes_without_clipping(seed):
    draw = random.Random(seed).choice
    sizes = draw(range(10, 30)), draw(range(3, 12))
    compare(draw([2, 3, 4]), "smooth towers", draw([None, 1, 2, 5]), ["data", "sharded"][seed % 2], None, *sizes)


@slow
@pytest.mark.parametrize(
    ("layout", "precision", "around", "tolerance"),
    [
        ("sharded", "bf16", nullcontext, 0.05),
        ("data", "fp16", nullcontext, 0.01),
        pytest.param("sharded", "fp16", nullcontext, 0.01, marks=long),
        pytest.param(dtf.Sharded(mixed_precision=True), "bf16", nullcontext, 0.05, marks=long),
        ("data", "fp32", partial(torch.autocast, "cpu", torch.bfloat16), 0.05),
    ],
)
def test_mixed_precision_changes_each_weight_as_float64_does(layout, precision, around, tolerance):
    (expected,), _ = alone(plainly, "smooth towers", 4, CLIP, 28)
    start = alone(lambda: Towers(mlp).state_dict())
    (found,), _ = on_ranks(2, with_dtf, "smooth towers", 4, layout, CLIP, 28, BATCH, precision, around)
    for name in (name for name in expected if "unused" not in name):
        assert (found[name] - expected[name]).norm() < tolerance * (expected[name] - start[name]).norm(), name


def one_step(encode, loss_fn, layout="data", build=mlp):
    model = dtf.DistributedModel(build(), layout)
    for step in dtf.Run(points(), model, sgd([model]), steps=1, batch_size=7, micro_batch_size=2):
        step.contrastive_backward(lambda batch: encode(model, batch[0]), partial(loss_fn, model=model))


def plain_loss(features, rows, model):
    return features[rows].sum()


def with_own_generator(generator, model, x):
    return model(x) * generator.uniform(-1, 1)


@slow
@pytest.mark.parametrize(
    ("encode", "loss_fn", "message"),
    [
        (lambda model, x: model(x).repeat(2, 1), plain_loss, "a row for each"),
        (lambda model, x: model(x)[:, : len(x)], plain_loss, "the same tensors for every micro-batch"),
        (lambda model, x: (model(x), "text"), plain_loss, "value[1] is a str"),
        (lambda model, x: model(x), lambda features, rows, model: features[rows], "one value"),
        (partial(with_own_generator, random.Random(0)), plain_loss, "when it ran again"),
    ],
)
def test_mistakes_are_named(encode, loss_fn, message):
    assert message in run_ranks(1, one_step, encode, loss_fn)[0].error


@slow
@pytest.mark.parametrize(
    ("encode", "loss_fn"),
    [
        (lambda model, x: model(x)["left"], lambda features, rows, model: (features * model.log_scale).sum()),
        (lambda model, x: (model.log_scale.exp(), model(x)["left"]), plain_loss),
    ],
)
def test_a_sharded_parameter_outside_forward_is_refused(encode, loss_fn):
    ends = run_ranks(2, one_step, encode, loss_fn, "sharded", partial(Towers, mlp))
    assert all("whole only inside its forward" in end.error for end in ends), ends


@slow
@pytest.mark.parametrize("layout", ["tensor", "pipeline"])
def test_other_layouts_are_refused(layout):
    assert "works only under" in run_ranks(2, one_step, lambda model, x: model(x), plain_loss, layout)[0].error


def test_a_single_micro_batch_is_encoded_once_and_the_host_reads_nothing():
    def job():
        torch.set_default_dtype(torch.float32)
        dtf.init(device="meta")
        calls = []
        with Collectives():
            model = dtf.DistributedModel(noisy_net())
            for step in dtf.Run(points(), model, sgd([model]), steps=1, batch_size=12, micro_batch_size=4):
                step.contrastive_backward(
                    lambda batch: calls.append(1) or model(batch[0]),
                    lambda features, rows: F.cross_entropy(features[rows] @ features.T, rows),
                )
        return len(calls)

    assert on_ranks(2, job) == [4, 1]

"""With no `weight=`, a mean over labels is that of the global batch, and any other loss is a mean over samples."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import dtf
from dtf.parallel.loss_weight import count_of
from tests.lab import layouts
from tests.lab.marks import long
from tests.lab.models import assert_same
from tests.lab.ranks import alone, on_ranks, run_ranks

CLASS_WEIGHTS = torch.linspace(0.5, 2, layouts.WORDS, dtype=torch.float64)


def collate(rows):
    tokens = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    tokens = F.pad(tokens, (0, -tokens.shape[1] % 4))
    labels = tokens.masked_fill(tokens == 0, -100)
    labels[tokens[:, 0] % 5 == 0] = -100  # Some samples, and so some micro-batches, have no label at all.
    return {"input_ids": tokens, "labels": labels}


def cross_entropy(output, batch, **options):
    return F.cross_entropy(output.logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:], **options)


def per_sample(output, batch):
    """As DPO has it."""
    return F.softplus(cross_entropy(output, batch, reduction="none").sum(1) / 10).mean()


def sample_by_sample(output, batch):
    rows = zip(output.logits, batch["input_ids"], strict=True)
    losses = [F.cross_entropy(logits[:-1], tokens[1:], ignore_index=0) for logits, tokens in rows]
    return sum(losses) / len(losses)


def masked_mean(output, batch):
    return cross_entropy(output, batch, reduction="none").sum() / (batch["labels"][:, 1:] >= 0).sum()


def guarded(output, batch):
    return cross_entropy(output, batch) if (batch["labels"][:, 1:] >= 0).any() else output.logits.sum() * 0


LOSSES = {
    "masked mean": masked_mean,
    "guarded": guarded,
    "own": lambda output, _: output.loss,
    "scaled": lambda output, _: 0.5 * output.loss.mean(),
    "script's": cross_entropy,
    "class weights and smoothing": functools.partial(cross_entropy, weight=CLASS_WEIGHTS, label_smoothing=0.1),
    "per sample": per_sample,
    "sample by sample": sample_by_sample,
}


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.3)


def in_a_plain_loop(model, batches, loss):
    optimizer = sgd(model)
    for batch in batches:
        LOSSES[loss](model(**batch), batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def loader():
    return DataLoader(layouts.texts(14), batch_size=7, collate_fn=collate)


@functools.cache
def reference(loss):
    def job():
        model, held_out = layouts.build("gpt2", 2), collate(layouts.texts(7))
        return in_a_plain_loop(model, loader(), loss), LOSSES[loss](model(**held_out), held_out).item()

    return alone(job)


def in_a_run(loss_fn, parallelism="data", wrap=lambda module: module, **options):
    model = dtf.DistributedModel(wrap(layouts.build("gpt2", 2)), parallelism, **options)
    optimizer = sgd(model)
    settings = {"batch_size": 7, "micro_batch_size": 2, "shuffle": False, "collate_fn": collate}
    run = dtf.Run(layouts.texts(14), model, optimizer, epochs=1, **settings)
    for step in run:
        step.forward_backward(loss_fn)
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict(), run.evaluate(layouts.texts(7), lambda *given: loss_fn(*given).item())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "parallelism"),
    [
        *((loss, "data") for loss in LOSSES),
        ("own", "pipeline"),
        *long(("own", "sharded"), ("own", "context"), ("own", "tensor"), ("own", dtf.Tensor(loss=True))),
    ],
    ids=str,
)
def test_a_run_and_its_evaluation(loss, parallelism):
    states, held_out = zip(*on_ranks(2, in_a_run, LOSSES[loss], parallelism), strict=True)
    tolerance = 1e-6 if loss in ("own", "scaled") else 1e-10  # Transformers computes its loss in float32.
    assert_same(states, reference(loss)[0], tolerance)
    if loss not in ("masked mean", "guarded"):  # An evaluation has no graph to show those.
        assert held_out[0] == pytest.approx(reference(loss)[1], abs=10 * tolerance)


@pytest.mark.parametrize("loss", ["own", "guarded", *long("script's", "per sample", "sample by sample")])
def test_a_plain_loop(loss):
    def job():
        model = dtf.DistributedModel(layouts.build("gpt2", 2))
        return in_a_plain_loop(model, model.shard(loader()), loss)

    assert_same(on_ranks(3, job), reference(loss)[0], 1e-6)


@pytest.mark.long
def test_a_compiled_transformers_model():
    wrap = functools.partial(torch.compile, backend="aot_eager")
    state, held_out = alone(in_a_run, LOSSES["own"], "data", wrap)
    assert_same([state], reference("own")[0], 1e-6)
    assert held_out == pytest.approx(reference("own")[1], abs=1e-5)


@pytest.mark.slow
def test_another_compiled_loss_with_ignored_labels_is_refused():
    class Own(nn.Embedding):
        def forward(self, input_ids, labels):
            return F.cross_entropy(super().forward(input_ids).transpose(1, 2), labels)

    def wrap(_):
        return torch.compile(Own(layouts.WORDS, layouts.WORDS), backend="aot_eager")

    assert "Give weight=" in run_ranks(1, in_a_run, lambda loss, _: loss, "data", wrap)[0].error


@pytest.mark.slow
def test_every_stage_of_an_fp16_pipeline_gets_the_weight():
    def job():
        torch.set_default_dtype(torch.float32)
        return in_a_run(LOSSES["own"], "pipeline", precision="fp16")[0]

    def plainly():
        torch.set_default_dtype(torch.float32)
        return in_a_plain_loop(layouts.build("gpt2", 2), loader(), "own")

    assert_same(on_ranks(2, job), alone(plainly), 2e-3)


def test_a_factor_that_differs_between_micro_batches_is_refused():
    def loss_fn(output, batch):
        return output.loss * int(batch["input_ids"][0, 0])

    assert all("not all the same kind of mean" in end.error for end in run_ranks(2, in_a_run, loss_fn))


def test_a_mean_over_labels_beside_a_mean_over_samples_is_refused():
    ends = run_ranks(1, in_a_run, lambda output, batch: per_sample(output, batch) + 0.01 * output.loss)
    assert "Give weight=" in ends[0].error


def test_what_a_loss_is_a_mean_of():
    logits, labels = torch.randn(4, 5, requires_grad=True), torch.tensor([1, 2, -100, 3])
    mean, other = F.cross_entropy(logits, labels), logits.square().mean()
    summed, second_head = F.cross_entropy(logits, labels, reduction="sum"), F.cross_entropy(-logits, labels)
    smoothed = F.cross_entropy(logits, labels, label_smoothing=0.1)
    for loss in (mean, mean.double() / 4, (0 + mean) / 4, mean + second_head, mean + 0 * other, smoothed):
        assert count_of(loss, 2)[:2] == ("labels", 3)
    assert count_of(summed / (labels >= 0).sum(), 2)[:2] == ("divisor", 3)
    assert count_of(mean, 4).kind == "classes" and count_of(other * 0, 2).kind == "zero"
    for loss in (other, summed, summed / 2, mean.exp(), sum([mean]) / 1, mean * torch.tensor(2), mean[None].mean()):
        assert count_of(loss, 1).kind == "samples"
    for loss in (mean + other, mean + F.cross_entropy(logits, labels.flip(0))):
        assert count_of(loss, 2).kind == "unclear"


def test_another_models_own_loss_counts_by_its_labels_in_every_batch():
    class Own(nn.Embedding):
        def forward(self, input_ids, labels):
            return F.cross_entropy(super().forward(input_ids).transpose(1, 2), labels, ignore_index=-1)

    def job():
        tokens = torch.arange(24).view(6, 4)
        labels = torch.where(tokens % 7 < 4, tokens % 5, -1)
        rows, model = [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)], Own(24, 5)
        run = dtf.Run(rows, model, sgd(model), steps=0, batch_size=2)
        assert run.evaluate(rows, lambda loss, _: loss) == pytest.approx(model(tokens, labels).item())

    alone(job)


def test_a_plain_loop_gets_plain_outputs_and_may_accumulate_unevenly():
    def job():
        model = dtf.DistributedModel(layouts.build("gpt2", 1))
        for batch in model.shard(loader()):
            output = model(**batch, output_hidden_states=True)
            assert torch.autograd.grad(output.loss, output.hidden_states[0], retain_graph=True)[0].any()
            for _ in range(dtf.init().rank):
                with model.no_sync():
                    model(**batch).loss.backward()
            output.loss.backward()
            torch.save(batch, file := f"{model.data_rank}.pt")
            assert torch.load(file).keys() == batch.keys()

    on_ranks(2, job)


def test_a_closure_in_a_plain_loop_gives_the_mean_over_labels():
    def job():
        model, plain, batch = (
            dtf.DistributedModel(layouts.build("gpt2", 1)),
            layouts.build("gpt2", 1),
            next(iter(loader())),
        )
        for part in model.shard([batch]):

            def closure(part=part):
                (loss := cross_entropy(model(part["input_ids"]), part)).backward()
                return loss

            expected = cross_entropy(plain(batch["input_ids"]), batch).item()
            assert sgd(model).step(closure).item() == pytest.approx(expected)

    on_ranks(2, job)
